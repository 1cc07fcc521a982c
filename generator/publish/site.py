"""Builds the HTML with MkDocs, zips it, and serves it locally."""

import functools
import http.server
import logging
import os
import zipfile
from pathlib import Path

from ..errors import AtlasError, format_option
from ..terminal import log_message

GITHUB_PAGES_MAX_BYTES = 10**9


def build_html(output_directory: Path) -> None:
    os.environ.setdefault("NO_MKDOCS_2_WARNING", "1")
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    logging.getLogger("mkdocs").setLevel(logging.WARNING)
    config = load_config(str(output_directory / "mkdocs.yml"))
    config.plugins.on_startup(command="build", dirty=False)
    try:
        build(config)
    finally:
        config.plugins.on_shutdown()


def warn_if_too_large(site_directory: Path) -> None:
    size = sum(file.stat().st_size for file in site_directory.rglob("*"))
    if size > 0.9 * GITHUB_PAGES_MAX_BYTES:
        log_message(
            f"The site takes {size / 10**6:,.0f} MB, and GitHub Pages serves at most 1 GB. "
            f"Fewer {format_option('layers')}, a smaller {format_option('top')} or "
            f"{format_option('patches_only', True)} make it smaller."
        )


def write_zip(site_directory: Path, target: Path) -> None:
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(site_directory.rglob("*")):
            is_compressed = file.suffix in (".png", ".jpg")
            archive.write(
                file,
                file.relative_to(site_directory),
                zipfile.ZIP_STORED if is_compressed else None,
            )


def create_preview_server(output_directory: Path, port: int) -> http.server.ThreadingHTTPServer:
    site_directory = (
        output_directory / "site" if (output_directory / "site").is_dir() else output_directory
    )
    if not (site_directory / "index.html").is_file():
        raise AtlasError(
            f"There is no built site in '{output_directory}'. "
            "Run 'convatlas build' or 'report' first."
        )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(site_directory))
    try:
        return http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)
    except OSError as error:
        raise AtlasError(
            f"Port {port} cannot be used ({error.strerror}). Choose another with --port."
        ) from error
