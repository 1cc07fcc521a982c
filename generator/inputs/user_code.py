"""Loads user-defined functions from a `file.py:function` spec."""

import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import AtlasError, format_root_cause, suggest_closest
from ..settings import FUNCTION_SPEC_PATTERN, resolve_path


def parse_function_spec(spec: str, base: Path) -> tuple[Path, str] | None:
    if not (match := re.fullmatch(FUNCTION_SPEC_PATTERN, spec)):
        return None
    path = resolve_path(match[1], base)
    if not path.is_file():
        raise AtlasError(f"There is no file '{path}'.")
    return path, match[2]


@contextmanager
def user_code_context(path: Path) -> Iterator[None]:
    """Put the directory of `path` on `sys.path`, and wrap any exception in an AtlasError."""
    sys.path.insert(0, directory := str(path.parent.resolve()))
    try:
        yield
    except Exception as error:
        raise AtlasError(
            f"{path.name} raised {type(error).__name__}: {format_root_cause(error)}"
        ) from error
    finally:
        sys.path.remove(directory)


def load_function(path: Path, name: str) -> Callable[..., Any]:
    with user_code_context(path):
        namespace = runpy.run_path(str(path), run_name=path.stem)
    if not callable(namespace.get(name)):
        raise AtlasError(f"{path.name} has no function '{name}'.{suggest_closest(name, namespace)}")
    return namespace[name]
