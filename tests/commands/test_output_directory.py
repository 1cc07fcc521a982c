"""A build never loses the previous site or the user's files."""

import os
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
from helpers import read_files, read_study, require_program, run_cli_process, start_cli_process
from site_helpers import find_broken_links

REPORT = ("report", "model.keras", "images")


def read_build(output_directory="atlas"):
    return {
        k: v for k, v in read_files(output_directory).items() if not k.startswith(".convatlas/")
    }


@pytest.fixture
def previous_build(project, cli):
    cli(*REPORT)
    return read_build()


@pytest.mark.parametrize("output_directory", [".", "images"])
def test_preserves_user_files_in_output_directory(output_directory, project, cli):
    user_files = read_files(project)
    for _ in range(2):
        cli(*REPORT, "--out", output_directory)
    assert user_files.items() <= read_files(project).items()
    assert len(read_study(output_directory)["images"]) == 24


@pytest.mark.parametrize(
    "name", ["mkdocs.yml", "report.json", "site/a.html", "site_src/a.md", "site.zip"]
)
def test_rejects_output_directory_with_conflicting_files(name, project, cli):
    (project / name).parent.mkdir(exist_ok=True)
    (project / name).write_text("mine")
    user_files = read_files(project)
    assert "not written by convatlas" in cli(*REPORT, "--out", ".", "--zip", fails=True).message
    assert read_files(project) == user_files


def test_rebuild_removes_only_generated_files(previous_build, cli):
    added = ["site/CNAME", "site_src/model/mine.md", "plans.txt"]
    for name in added:
        Path("atlas", name).write_text("mine")
    cli(*REPORT, "--layers", "second")
    assert all(read_build()[name] == b"mine" for name in added)
    assert "site/model/layer-first.html" in previous_build.keys() - read_build().keys()


@pytest.mark.parametrize(
    "name", ["mkdocs.yml", "site_src/index.md", "site/index.html", "site/assets/core.js"]
)
def test_edited_file_is_backed_up(name, previous_build, cli):
    Path("atlas", name).write_bytes(edited := previous_build[name] + b"\n# An afternoon's work\n")
    assert "Your edits" in cli(*REPORT).err
    assert list(read_files("atlas/edited").values()) == [edited]
    assert previous_build.items() < read_build().items()


def test_preserves_git_repository_in_site(previous_build, cli):
    git = [require_program("git"), "-C", "atlas/site"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    cli(*REPORT, "--title", "New")
    assert Path("atlas/site/.git/refs/heads").is_dir()
    subprocess.run([*git, "fsck"], check=True)


@pytest.mark.parametrize("name", ["templates", "assets", "search"])
def test_study_may_use_reserved_directory_name(name, project, cli):
    cli(*REPORT, "--name", name)
    assert len(list(Path("atlas/site").glob("*/learns.html"))) == 1
    assert find_broken_links(project / "atlas/site") == []


def test_removes_stale_zip_but_preserves_user_zip(previous_build, cli):
    cli(*REPORT, "--zip")
    cli(*REPORT)
    assert read_build() == previous_build
    Path("atlas/site.zip").write_text("mine")
    cli(*REPORT)
    assert read_build() == previous_build | {"site.zip": b"mine"}


def test_killed_build_preserves_previous_output(previous_build, cli):
    kill_script = (
        "import os, convatlas.commands.building as b\n"
        "b.build_html = lambda _: os.kill(os.getpid(), 9)"
    )
    assert (
        run_cli_process(*REPORT, "--title", "New", before=kill_script).returncode == -signal.SIGKILL
    )
    assert read_build() == previous_build
    cli(*REPORT)
    assert read_build() == previous_build and not Path("atlas/.convatlas/draft").exists()


@pytest.mark.parametrize("rename_count", range(1, 9))
def test_recovers_from_kill_during_final_renames(rename_count, previous_build, cli):
    kill_script = f"""
import os, sys
remaining = [{rename_count}]
def count_renames(event, paths):
    if event == "os.rename" and "atlas/.convatlas" in f"{{paths[0]}} {{paths[1]}}":
        remaining[0] -= 1
        remaining[0] or os.kill(os.getpid(), 9)
sys.addaudithook(count_renames)
"""
    assert (
        run_cli_process(*REPORT, "--title", "New", before=kill_script).returncode == -signal.SIGKILL
    )
    cli(*REPORT)
    assert read_build() == previous_build


@pytest.mark.parametrize("max_bytes", [100, 20_000, 200_000])
def test_full_disk_preserves_previous_output(max_bytes, previous_build):
    limit = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))"
    )
    result = run_cli_process(*REPORT, "--title", "New", before=limit)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: File too large")
    assert read_build() == previous_build


@pytest.mark.slow
def test_concurrent_builds_leave_consistent_output(project, tmp_path):
    environment = os.environ | {"CONVATLAS_CACHE": str(tmp_path / "cache")}
    builds = [
        start_cli_process(*REPORT, "--zip", "--title", t, env=environment) for t in ("Eins", "Zwei")
    ]
    for build in builds:
        stderr = build.communicate()[1]
        assert build.returncode == 0, stderr
    pages = read_files("atlas/site", "*.html")
    assert len({b"Eins" in page for page in pages.values()}) == 1 < len(pages)
    with zipfile.ZipFile("atlas/site.zip") as archive:
        assert all(archive.read(name) == page for name, page in pages.items())
