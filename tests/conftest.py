import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import (
    MARKUP_NAMES,
    ROOT,
    make_colour_images,
    make_colour_model,
    require,
    run_cli_process,
    save_class_directories,
)

import convatlas
from convatlas.commands.building import build_atlas
from convatlas.commands.cli import main
from convatlas.inputs.models.hub import DownloadError, load_imagenet_classes
from convatlas.settings import AtlasSettings

SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"
# The hub client's HTTP library passes this to poll(), which overflows past 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["CONVATLAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def hub():
    try:
        load_imagenet_classes()
    except DownloadError:
        require(False, "the Hugging Face hub")


@pytest.fixture(scope="session")
def cifar(shared_data, tmp_path_factory):
    """cifar10.npz, cifar10-holdout.npz, cifar10-test-jpeg/ and cifar10-classes.txt."""
    directory = tmp_path_factory.mktemp("cifar")
    subprocess.run([sys.executable, shared_data / "unpack_cifar10.py", directory], check=True)
    return directory


@pytest.fixture(scope="session")
def _project_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    make_colour_model().save(directory / "model.keras")
    save_class_directories(directory / "images", *make_colour_images())
    return directory


@pytest.fixture
def project(_project_template, tmp_path, monkeypatch):
    """Change to a temporary directory that contains model.keras and images/."""
    shutil.copytree(_project_template, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the CLI in this process, and assert a nonzero exit status exactly if `fails`."""

    def run_cli(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["convatlas", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        captured = capsys.readouterr()
        return SimpleNamespace(out=captured.out, err=captured.err, message=exit_info.value.code)

    return run_cli


@pytest.fixture(scope="session")
def demo(hub, tmp_path_factory):
    """The directory, site and process result of one `convatlas demo` run."""
    directory = tmp_path_factory.mktemp("demo")
    result = run_cli_process("demo", "--zip", cwd=directory)
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(folder=directory, site=directory / "atlas" / "site", result=result)


@pytest.fixture(scope="session")
def markup_atlas(tmp_path_factory):
    """An output directory in which every user-supplied name contains markup."""
    directory = tmp_path_factory.mktemp("odd")
    make_colour_model(names=MARKUP_NAMES[:2]).save(directory / "model.keras")
    images = save_class_directories(
        directory / MARKUP_NAMES[3], *make_colour_images(20), MARKUP_NAMES[:3]
    )
    for name, file in zip(MARKUP_NAMES, sorted(images.rglob("*.png")), strict=False):
        file.rename(file.with_stem(name))
    (images / f"{MARKUP_NAMES[0]}.jpg").write_text("not an image")
    study = {
        "model": "model.keras",
        "images": MARKUP_NAMES[3],
        "classes": MARKUP_NAMES[:3],
        "budget": 0.0001,
    }
    studies = [
        study
        | {
            "name": MARKUP_NAMES[0],
            "photos": f"{MARKUP_NAMES[3]}/{MARKUP_NAMES[0]}/[!0]*",
            "extras": True,
        },
        study | {"name": MARKUP_NAMES[2], "classes": [*MARKUP_NAMES[1:3], MARKUP_NAMES[0]]},
    ]
    build_atlas(
        AtlasSettings(title=" ".join(MARKUP_NAMES), study=studies), directory, directory / "atlas"
    )
    return directory / "atlas"


@pytest.fixture(scope="session")
def vgg16_site(hub, shared_data, tmp_path_factory):
    photos, output_directory = shared_data / "imagenet-sample", tmp_path_factory.mktemp("vgg16")
    sample = sorted(photos.glob("*.jpg"))[::8]
    return convatlas.report("vgg16", sample, output_directory, labels=photos / "labels.csv").parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Group tests by expensive fixture, so that only one xdist worker builds each.
    for item in items:
        for fixture in {"demo", "markup_atlas", "vgg16_site"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))
        if "demo" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
