"""The Python API, `layers`, `export`, `serve` and `init`."""

import hashlib
import re
import urllib.request
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
from helpers import make_colour_images, make_colour_model, read_files, read_study, start_cli_process
from model_reference import open_context
from PIL import Image

import convatlas
from convatlas.inputs.preprocessing import Preprocessing
from convatlas.settings import read_atlas_settings
from convatlas.study.context import open_study

REPORT = ("report", "model.keras", "images")


def test_api_with_objects_matches_cli(project, cli):
    cli(*REPORT)
    pixels, labels = make_colour_images()
    page = convatlas.report(
        make_colour_model(), pixels / 255, "api", labels=np.eye(3)[labels], classes=["b", "g", "r"]
    )
    assert page == Path("api/site/index.html") and page.is_file()
    assert read_study("api")["layers"] == read_study()["layers"]
    assert (read_study("api")["accuracy"], read_study("api")["classes"]) == (1, ["b", "g", "r"])
    with pytest.raises(convatlas.AtlasError, match="Did you mean 'alpha'"):
        convatlas.report(make_colour_model(), "images", alhpa=1)


def test_rescans_model_after_weight_update(project):
    model, max_activations = make_colour_model(), []
    for _ in range(2):
        convatlas.report(model, "images")
        max_activations.append(read_study()["layers"][0]["top"]["value"][0][0])
        model.layers[1].kernel.assign(2 * model.layers[1].kernel)
    assert max_activations[1] == pytest.approx(2 * max_activations[0])


def test_layers_prints_shapes_and_receptive_fields(cli):
    table = cli("layers", "cifar10-cnn").out
    assert re.search(r"conv4 +Conv2D +16x16x64 +36,864 +14x14 +2x2 +scanned", table)


def test_layers_marks_the_heatmap_layer_that_a_build_uses(project, cli):
    convolutions = [keras.layers.Conv2D(count, 3, name=f"conv{count}") for count in (4, 1)]
    pooling = keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential([keras.Input((16, 16, 3)), *convolutions, pooling])
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    model.save("binary.keras")
    convatlas.report("binary.keras", make_colour_images(2)[0], preprocess="0-1")
    assert read_study()["settings"]["heatmap_layer"] == "conv1"
    assert re.search(r"conv1 .*heat maps", cli("layers", "binary.keras").out)


def test_function_named_like_a_preset_is_still_a_function():
    def caffe(pixels):
        return pixels

    context = open_context(make_colour_model(), make_colour_images(2)[0])
    preprocessing = Preprocessing("caffe", function=caffe)
    objects = {"model": context.source, "images": context.data.main.images}
    pipeline = open_study(context.settings, Path(), preprocessing=preprocessing, **objects).pipeline
    assert pipeline.has_custom_function and not context.pipeline.has_custom_function


@pytest.mark.parametrize("size", [16, 120])
def test_exports_mosaic(size, project, cli):
    model = make_colour_model((size, size))
    convatlas.report(model, make_colour_images(3, (size, size))[0], top=4)
    cli("export", "--layer", "first", "--filter", 2, "--out", "red.png")
    mosaic = np.asarray(Image.open("red.png"))
    assert min(mosaic.shape[:2]) >= 448 and mosaic[112, 112, 0] > 220 > 90 > mosaic[112, 112, 1]
    same_output = ("export", "--layer", "first", "--filter", 1, "--out", "red.png")
    assert "--force" in cli(*same_output, fails=True).message


def test_exports_raw_and_rendered_heatmaps(project, cli):
    cli(*REPORT, "--photos", "images/red")
    cli("export", "--photo", "016.png", "--out", "raw.npz")
    reported = read_study()["photos"][0]
    with np.load("raw.npz") as raw:
        np.testing.assert_array_equal(raw["second/layercam"][0], reported["maps"]["layercam"])
        assert raw["classes"].tolist() == [
            prediction["index"] for prediction in reported["predictions"]
        ]
    brightness = {}
    for name in ("red", "blue"):
        cli("export", "--photo", "016.png", "--class", name, "--out", f"{name}.png")
        brightness[name] = np.mean(Image.open(f"{name}.png"))
    assert brightness["red"] > brightness["blue"] + 30  # the classes share one scale


def test_serve_binds_to_loopback(project, cli):
    cli(*REPORT)
    with start_cli_process("serve", "--port", "0") as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert opener.open(url).read() == Path("atlas/site/index.html").read_bytes()
        finally:
            server.kill()


def test_init_writes_valid_config_without_overwriting(project, cli):
    assert "shows your images" in cli("init").err
    cli("build")
    assert read_study()["accuracy"] == 1
    config = Path("atlas.toml")
    config.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", config.read_text()))
    assert read_atlas_settings(config).study[0].patches_only
    before = read_files(project)
    assert cli("init", "--install", "elsewhere").err.count("Kept") == 2
    assert read_files(project) == before


def test_export_rejects_path_traversal_and_pickle(project, cli):
    cli(*REPORT)
    (path,) = Path("atlas/.studies").iterdir()
    export = ("export", "--layer", "first", "--filter", 0, "--out", "mosaic.png")
    with safetensors.safe_open(path, "numpy") as stored:
        index = stored.metadata()["index"]
    edited = {"index": index.replace('"folder":""', '"folder":"../../../"')}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, edited)
    assert "outside its own directory" in cli(*export, fails=True).message

    content = b"cos\nmkdir\n(Vcreated\ntR."
    path.write_bytes(hashlib.sha256(content).digest() + content)
    assert "no build in 'atlas'" in cli(*export, fails=True).message
    assert not Path("created").exists()
