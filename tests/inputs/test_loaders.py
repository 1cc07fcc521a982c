"""Pixels and predictions match those from Keras' and TensorFlow's image loaders."""

import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    make_colour_images,
    make_colour_model,
    read_study,
    run_cli_process,
    save_class_directories,
)
from keras import layers
from PIL import Image

import convatlas
from convatlas.errors import AtlasError
from convatlas.inputs.images.resizing import ResizeConfig

HEADS = {
    "softmax": lambda n: [layers.Dense(n, "softmax")],
    "logits": lambda n: [layers.Dense(n)],
    "sigmoid": lambda n: [layers.Dense(1, "sigmoid")],
    "multi-label": lambda n: [layers.Dense(n, "sigmoid")],
    "values": lambda n: [layers.Dense(n)],
}


def write_random_images(rng, directory, class_count):
    for index in range(12):
        size, extension = rng.integers(9, 200, 2), rng.choice(["jpg", "png", "bmp", "grey.jpg"])
        pixels = rng.integers(0, 256, (*size, 4 if extension == "png" else 3), np.uint8)
        image = Image.fromarray(pixels).convert("L" if extension == "grey.jpg" else None)
        (directory / f"c{index % class_count}").mkdir(parents=True, exist_ok=True)
        image.save(directory / f"c{index % class_count}" / f"{index:02}.{extension}")
    return directory


@pytest.mark.parametrize("seed", range(20))
def test_predictions_match_model_predict_with_keras_loader(seed, tmp_path):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    head = list(HEADS)[seed % len(HEADS)]
    class_count, size = 2 if head == "sigmoid" else 3, tuple(rng.integers(8, 48, 2).tolist())
    directory = write_random_images(rng, tmp_path / "images", class_count)
    body = [layers.Rescaling(1 / 64, -2), layers.Conv2D(4, 3, activation="relu"), layers.Flatten()]
    model = keras.Sequential([keras.Input((*size, 3)), *body, *HEADS[head](class_count)])
    model.compile(loss="mse" if head == "values" else None)

    mode = ["stretch", "crop", "pad", "load_img"][seed % 4]
    files = sorted(directory.rglob("*.*"))
    if mode == "load_img":
        settings = {"interpolation": "nearest"}
        inputs = np.stack([keras.utils.load_img(file, target_size=size) for file in files])
    else:
        settings = {"resize": mode} if mode != "stretch" else {}
        options = {f"{mode}_to_aspect_ratio": True} if settings else {}
        inputs = keras.utils.image_dataset_from_directory(
            directory, image_size=size, shuffle=False, verbose=False, **options
        )
    reference = model.predict(inputs, verbose=0)
    reference = np.hstack([1 - reference, reference]) if head == "sigmoid" else reference
    reference = np.asarray(keras.ops.softmax(reference)) if head == "logits" else reference

    convatlas.report(model, directory, tmp_path, photos=directory, circuits=False, **settings)
    study = read_study(tmp_path)
    assert study["images"] == [file.relative_to(directory).as_posix() for file in files]
    for photo, expected in zip(study["photos"], reference, strict=True):
        actual = {
            entry["index"]: entry.get("value", entry["probability"])
            for entry in photo["predictions"]
        }
        np.testing.assert_allclose([actual[i] for i in range(class_count)], expected, atol=2e-4)
    labels = [int(file.parent.name[1]) for file in files]
    assert study["accuracy"] == (
        None if head == "values" else np.mean(reference.argmax(1) == labels)
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("method", ["bilinear", "area"])
def test_resize_matches_tensorflow(method, seed):
    rng = np.random.default_rng(seed)
    image_size, size = rng.integers(1, 300, 2), tuple(rng.integers(1, 80, 2).tolist())
    pixels = rng.integers(0, 256, (*image_size, 3), np.uint8)
    actual = ResizeConfig((*size, 3), interpolation=method).resize_image(pixels)
    np.testing.assert_allclose(actual, tf.image.resize(pixels, size, method), atol=0.02)


@pytest.mark.slow
def test_pretrained_predictions_match_keras_on_large_photos(shared_data, tmp_path):
    path, directory = (
        shared_data / "models/cifar10-keras3/cifar10_model.keras",
        shared_data / "imagenet-sample",
    )
    inputs = keras.utils.image_dataset_from_directory(
        directory, None, image_size=(32, 32), shuffle=False
    )
    predictions = keras.models.load_model(path).predict(inputs.map(lambda x: x / 255)).argmax(1)
    rows = [
        f"{Path(file).name},{label}"
        for file, label in zip(inputs.file_paths, predictions, strict=True)
    ]
    (tmp_path / "keras.csv").write_text("\n".join(rows))
    convatlas.report(path, directory, tmp_path, labels=tmp_path / "keras.csv", preprocess="0-1")
    assert read_study(tmp_path)["accuracy"] == 1

    # With predictions on Pillow's antialiased resize as labels, that interpolation is inferred.
    resized = [
        keras.utils.load_img(f, target_size=(32, 32), interpolation="bilinear")
        for f in inputs.file_paths
    ]
    predictions = keras.models.load_model(path).predict(np.stack(resized) / 255).argmax(1)
    rows = [
        f"{Path(file).name},{label}"
        for file, label in zip(inputs.file_paths, predictions, strict=True)
    ]
    (tmp_path / "pillow.csv").write_text("\n".join(rows))
    convatlas.report(path, directory, tmp_path, labels=tmp_path / "pillow.csv", preprocess="0-1")
    study = read_study(tmp_path)
    assert (study["settings"]["interpolation"], study["accuracy"]) == ("bilinear-antialias", 1)


@pytest.mark.parametrize("settings", [{}, {"preprocess": "0-1"}, {"channels": "bgr"}])
@pytest.mark.slow
def test_infers_bgr_for_channel_reversed_model(settings, shared_data, cifar, tmp_path):
    model = keras.models.load_model(shared_data / "models/cifar10-keras3/cifar10_model.keras")
    with np.load(cifar / "cifar10.npz") as arrays:
        pixels, labels = arrays["x_test"], arrays["y_test"]
    accuracy = np.mean(model.predict(pixels / 255, verbose=0).argmax(1) == labels.ravel())
    model.layers[0].kernel.assign(model.layers[0].kernel[:, :, ::-1])
    convatlas.report(model, pixels, tmp_path, labels=labels, circuits=False, **settings)
    study = read_study(tmp_path)
    assert [study["settings"][key] for key in ("preprocess", "channels")] == ["0-1", "bgr"]
    assert study["accuracy"] == accuracy > 0.65


PREPROCESS_SOURCE = """
import keras, numpy as np

def normalize_in_keras(pixels):
    return keras.utils.normalize(pixels, axis=1)

def scale_in_numpy(pixels):
    pixels /= np.percentile(pixels, 90, axis=(1, 2, 3), keepdims=True)
    return pixels

def scale_by_batch(pixels):
    return pixels / pixels.max()

def flatten(pixels):
    return pixels.reshape(len(pixels), -1)
"""


@pytest.mark.parametrize("name", ["normalize_in_keras", "scale_in_numpy"])
def test_applies_custom_preprocess_function(name, project, cli):
    Path("custom.py").write_text(PREPROCESS_SOURCE)
    exec(PREPROCESS_SOURCE, functions := {})
    (model := make_colour_model(scaling=False)).save("raw.keras")
    options = ("--preprocess", f"custom.py:{name}", "--photos", "images", "--label-order", "keras")
    cli("report", "raw.keras", "images", *options, "--extras", "--budget", 1e-4)
    expected = model.predict(functions[name](make_colour_images()[0].astype("float32")), verbose=0)
    study = read_study()
    actual = [photo["predictions"][0]["probability"] for photo in study["photos"]]
    np.testing.assert_allclose(actual, expected.max(1), atol=1e-5)
    has_gradient = "smoothgrad" in study["photos"][0]["maps"]
    assert has_gradient == (name == "normalize_in_keras") != bool(study["notices"])

    Path("custom.py").write_text(f"def {name}(pixels):\n    return pixels / 2550")
    cli("report", "raw.keras", "images", *options)
    assert read_study()["photos"][0]["predictions"][0]["probability"] < 0.5


@pytest.mark.parametrize(
    ("name", "message"), [("scale_by_batch", "another batch"), ("flatten", "input's shape")]
)
def test_rejects_invalid_preprocess_function(name, message, project):
    Path("custom.py").write_text(PREPROCESS_SOURCE)
    with pytest.raises(AtlasError, match=message):
        convatlas.report("model.keras", "images", preprocess=f"custom.py:{name}")


def test_reports_count_of_exif_transposed_images(project, cli):
    (exif := Image.Exif())[274] = 6
    for name in "ab":
        Image.new("RGB", (16, 20), "red").save(f"images/red/{name}.jpg", exif=exif)
    assert "EXIF tags turned 2 of" in cli("report", "model.keras", "images").err
    assert "EXIF tags turned 2 of" in Path("atlas/site/index.html").read_text()


@pytest.fixture
def project_12_bit(tmp_path, monkeypatch):
    """Dark and bright images, and a model that thresholds them at mid-grey."""
    monkeypatch.chdir(tmp_path)
    levels = np.repeat([400, 3600], 6)[:, None, None] + np.arange(256).reshape(16, 16)
    save_class_directories(
        Path("images"), levels.astype(np.uint16), np.repeat([1, 0], 6), ["bright", "dark"]
    )
    model_layers = [
        layers.Conv2D(1, 1),
        layers.GlobalAveragePooling2D(),
        layers.Dense(1, "sigmoid"),
    ]
    model = keras.Sequential([keras.Input((16, 16, 1)), layers.Rescaling(1 / 255), *model_layers])
    model.set_weights([np.ones((1, 1, 1, 1)), np.zeros(1), np.array([[-30]]), np.array([15])])
    model.save("model.keras")


def test_pixel_range_is_shared_by_photos_and_ignores_outliers(project_12_bit, cli):
    pixels = np.array(Image.open("images/dark/000.png"))
    Image.fromarray(pixels).save("elsewhere.png")
    pixels[3, 3] = 65535
    Image.fromarray(pixels).save("images/dark/000.png")
    for photo in ("images/dark/001.png", "elsewhere.png"):
        assert "4095 as white" in cli("report", "model.keras", "images", "--photos", photo).err
        study = read_study()
        assert (study["accuracy"], study["photos"][0]["predictions"][0]["label"]) == (1, "dark")
    cli("report", "model.keras", "images", "--pixel-range", 65535)
    assert (read_study()["accuracy"], read_study()["settings"]["pixel_range"]) == (0.5, [0, 65535])


@pytest.mark.slow
def test_libpng_warnings_are_suppressed(project):
    import imagecodecs

    content = imagecodecs.png_encode(np.full((16, 16, 3), 4000, np.uint16))
    bad_profile = b"\0\0\0\x03iCCPa\0\0" + zlib.crc32(b"iCCPa\0\0").to_bytes(4)
    Path("images/red/deep.png").write_bytes(content[:33] + bad_profile + content[33:])
    result = run_cli_process("report", "model.keras", "images")
    assert result.returncode == 0 and "iCCP" not in result.stderr


def test_keras_dataset_uses_tensorflow_jpeg_decoding_with_nearest(tmp_path):
    directory = write_random_images(np.random.default_rng(0), tmp_path, 3)
    options = {"image_size": (16, 16), "interpolation": "nearest", "shuffle": False}
    for path in directory.rglob("*.*"):
        Image.open(path).convert("RGB").resize((24, 20)).save(path, "JPEG")
    dataset = keras.utils.image_dataset_from_directory(directory, verbose=False, **options)
    model = make_colour_model()
    predictions = convatlas.analyse(model, dataset, label_order="keras").predictions
    expected = model.predict(dataset, verbose=0).max(1)
    np.testing.assert_allclose(predictions["probability"], expected, atol=1e-6)
