"""Invalid input gives one error message, before TensorFlow is imported where possible."""

import ast
import re

import keras
import pytest
from helpers import ROOT, WITHOUT_TENSORFLOW, make_colour_model, read_study, run_cli_process

import convatlas
from convatlas.settings import StudySettings

EARLY_ERRORS = {
    "report absent.keras images": "There is no model file 'absent.keras'",
    "report resnet17 images": "Did you mean 'resnet18'?",
    "report model.keras absent": "There is no file or directory 'absent'",
    "report model.keras empty": "There are no images in 'empty'",
    "report images model.keras": "MODEL comes before IMAGES",
    "report cut.keras images": "truncated",
    "report model.keras images --classes absent.txt": "There is no file 'absent.txt'",
    "report model.keras images --preprocess 255": "'preprocess' cannot be '255'",
    "report model.keras images --top 0": "'top' cannot be 0",
    "report model.keras images --out model.keras": "is a file",
    "build": "'convatlas init' writes a starter",
    "build typo.toml": "Did you mean 'heatmap_layer'?",
    "train images --out model.keras": "--force",
    "train images --out net.h5": "must end in .keras",
    "train images/red --out net.keras": "at least 20 labelled images",
    "export --photo x --out x.png": "There is no build in 'atlas'",
    "serve": "There is no built site",
}


@pytest.mark.parametrize("command", EARLY_ERRORS)
def test_rejects_invalid_input_without_tensorflow(command, project):
    (project / "empty").mkdir()
    (project / "cut.keras").write_bytes((project / "model.keras").read_bytes()[:3000])
    (project / "typo.toml").write_text('[[study]]\nmodel = "m"\nheatmap_layr = "x"')
    result = run_cli_process(*command.split(), before=WITHOUT_TENSORFLOW)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert EARLY_ERRORS[command] in result.stderr
    assert not (project / "atlas").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--layers secnod", "Did you mean 'second'?"),
        ("--heatmap-layer poll", "Did you mean 'pool'?"),
        ("--classes two.txt", "lists 2 classes"),
        ("--size 64", "fixed at 16x16"),
        ("--notes notes.md", "must be from 0 to 4"),
    ],
)
def test_rejects_invalid_options_before_scan(options, message, project, cli):
    (project / "two.txt").write_text("blue\ngreen\n")
    (project / "notes.md").write_text("## first/5\nText")
    assert message in cli("report", "model.keras", "images", *options.split(), fails=True).message
    assert not (project / "atlas").exists()


def test_cifar10_download_error_names_setting(project, cli, monkeypatch):
    def fail_download():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.cifar10, "load_data", fail_download)
    assert "'images' setting" in cli("report", "cifar10-cnn", "cifar10", fails=True).message


@pytest.mark.parametrize("command", ["--help", "--version", "report --help", "init"])
def test_command_runs_without_tensorflow(command, project):
    result = run_cli_process(*command.split(), before=WITHOUT_TENSORFLOW)
    assert result.returncode == 0 and "atlas" in result.stdout + result.stderr


def test_unlabelled_images_require_explicit_preprocessing(project, cli):
    make_colour_model(scaling=False).save("raw.keras")
    message = cli("report", "raw.keras", "images/red", fails=True).message
    assert "no class labels" in message
    choices = re.findall(r"--preprocess (\S+) ", message)
    assert choices == ["none", "0-1", "-1-1", "caffe", "torch", "file.py:function,"]
    cli("report", "raw.keras", "images/red", "--preprocess", choices[1])
    assert read_study()["settings"]["preprocess"] == "0-1" and read_study()["accuracy"] is None


@pytest.mark.parametrize("logit_scale", [0.001, 1e4])
def test_confidence_alone_does_not_select_preprocessing(logit_scale, project, cli):
    model = make_colour_model(scaling=False)
    model.layers[-1].kernel.assign(logit_scale * model.layers[-1].kernel)
    model.save("raw.keras")
    message = cli("report", "raw.keras", "images", fails=True).message
    assert "clearly best" in message and re.search(r"--preprocess 0-1 .*rgb 100% of 24", message)


@pytest.mark.slow
def test_preprocessing_is_inferred_from_labels_unless_specified(shared_data, cifar, tmp_path, cli):
    command = (
        "report",
        shared_data / "models/cifar10-keras3/cifar10_model.keras",
        cifar / "cifar10.npz",
        "--no-circuits",
    )
    cli(*command, "--out", tmp_path)
    inferred = read_study(tmp_path)
    assert inferred["settings"]["preprocess"] == "0-1"
    assert "best of those tried" in (tmp_path / "site/cifar10-model/about.html").read_text()
    cli(*command, "--out", tmp_path, "--preprocess", "caffe")
    assert read_study(tmp_path)["settings"]["preprocess"] == "caffe"
    assert read_study(tmp_path)["accuracy"] < inferred["accuracy"] - 0.1


def test_errors_name_keywords_in_api_and_options_in_cli(project, cli):
    assert (
        "so --size cannot"
        in cli("report", "model.keras", "images", "--size", 9, fails=True).message
    )
    with pytest.raises(convatlas.AtlasError, match="so size= cannot"):
        convatlas.analyse("model.keras", "images", size=9)


def test_messages_do_not_hardcode_option_flags():
    options = "|".join(name.replace("_", "-") for name in [*StudySettings.model_fields, "out"])
    paths = (ROOT / "generator").rglob("*.py")
    literals = [
        (path.name, node.value)
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and re.search(rf"(?<!`)--({options})\b", str(node.value))
    ]
    assert {name for name, _ in literals} == {"cli.py", "settings.py"}  # help text


def test_rejects_oversized_onnx_file_without_reading_it(project):
    with (project / "large.onnx").open("wb") as file:
        file.truncate(3 * 2**30)
    memory_limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))"
    result = run_cli_process("layers", "large.onnx", before=memory_limit)
    assert (
        result.stderr == "Error: large.onnx and its weights take 3.0 GiB, over the 2 GiB limit.\n"
    )
