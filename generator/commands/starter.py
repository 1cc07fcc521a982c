"""`convatlas init`: writes a starter atlas.toml and a GitHub Pages workflow."""

import json
import shlex
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

from ..terminal import log_message

PLACEHOLDER_URL = "git+https://github.com/OWNER/convatlas"
TEMPLATES_BY_PATH = {"atlas.toml": "atlas.toml", ".github/workflows/atlas.yml": "workflow.yml"}


def write_starter_files(directory: Path, install: str | None) -> None:
    install = install or _find_install_url() or PLACEHOLDER_URL
    for name, template in TEMPLATES_BY_PATH.items():
        text = (files("convatlas.templates") / "starter" / template).read_text(encoding="utf-8")
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with (directory / name).open("x", encoding="utf-8") as file:
                file.write(text.replace("CONVATLAS_SOURCE", shlex.quote(install)))
            log_message(f"Wrote {directory / name}")
        except FileExistsError:
            log_message(f"Kept {directory / name}, which already exists")
    if install == PLACEHOLDER_URL:
        log_message(f"In the workflow, replace {PLACEHOLDER_URL} with convatlas' git URL or path.")
    log_message("A site shows your images and their file names. 'patches_only = true' omits both.")


def _find_install_url() -> str | None:
    """Return the public git URL that convatlas was installed from, or None."""
    origin = json.loads(distribution("convatlas").read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    if "vcs_info" in origin and url.startswith("https://") and "@" not in url:
        return f"git+{url}@{origin['vcs_info']['commit_id']}"
    return None
