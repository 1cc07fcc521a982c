"""User-facing exceptions, printed without a traceback, and helpers for their messages."""

import difflib
import shlex
import textwrap
from collections.abc import Iterable

is_command_line = False  # true while `cli.main` runs


class AtlasError(Exception):
    """An error in the input or the environment that the user can fix."""


class InputChangedError(AtlasError):
    """An input no longer matches the digest under which its results would be cached."""

    def __init__(self, name: object) -> None:
        super().__init__(f"'{name}' changed or was removed during the build. Run it again.")


class GateError(AtlasError):
    """The site was built, but a `--fail-on` check failed or could not run."""

    def __init__(self, message: str, page: object, exit_status: int) -> None:
        super().__init__(message)
        self.page, self.exit_status = page, exit_status


def format_option(name: str, value: str | bool | None = None) -> str:
    """Format the setting `name` as a CLI option, or as a keyword argument in the Python API."""
    if not is_command_line:
        return f"{name}={'' if value is None else repr(value)}"
    flag = f"--{name.replace('_', '-')}"
    return f"{flag} {shlex.quote(value)}" if isinstance(value, str) else flag


def suggest_closest(name: str, candidates: Iterable[str]) -> str:
    """Return a " Did you mean ...?" suffix, or "" if no candidate is close to `name`."""
    matches = difflib.get_close_matches(name, list(candidates), n=1, cutoff=0.5)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def format_root_cause(error: BaseException) -> str:
    """Return the first line of the innermost chained exception, in at most 300 characters."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return textwrap.shorten(line, 300, placeholder=" ...", break_on_hyphens=False).rstrip(":,")


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:max_count]) + (", ..." if len(quoted) > max_count else "")


def find_name_index(name: str, names: list[str], kind: str) -> int:
    """Return the index of the unique match for `name`: exact, else by path suffix."""
    matches = [index for index, path in enumerate(names) if path == name]
    matches = matches or [index for index, path in enumerate(names) if path.endswith(f"/{name}")]
    if len(matches) != 1:
        raise AtlasError(
            f"'{name}' matches no unique {kind} ({format_names(names, 12)})."
            + suggest_closest(name, names)
        )
    return matches[0]
