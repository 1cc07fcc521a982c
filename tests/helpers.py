"""Shared test helpers: small models, synthetic images and CLI subprocesses."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
MARKUP_NAMES = [
    "<img src=x onerror=alert(1)>",
    "{{ x }} a|b",
    "__init__ *é* &amp; 'q' \"d\"",
    "[a](b) `c` {: .d} --8<-- $&",
]
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def make_colour_images(per_class=8, shape=(16, 16), seed=0):
    """Return (pixels, labels): `per_class` noisy images of each of three colours."""
    labels = np.repeat(np.arange(3), per_class)
    noise = np.random.default_rng(seed).integers(-40, 41, (len(labels), *shape, 3))
    return (np.array(list(COLOURS.values()))[labels, None, None] + noise).astype(np.uint8), labels


def make_colour_model(shape=(16, 16), scaling=True, names=("first", "second"), seed=0):
    """A classifier of `COLOURS`. Each layer's first three filters copy one colour channel each."""
    import keras

    layers, rng = keras.layers, np.random.default_rng(seed)
    first, second = (layers.Conv2D(5, 3, padding="same", activation="relu", name=n) for n in names)
    body = [first, layers.MaxPooling2D(name="pool"), second, layers.GlobalAveragePooling2D()]
    model = keras.Sequential(
        [
            keras.Input((*shape, 3)),
            *[layers.Rescaling(1 / 255)] * scaling,
            *body,
            layers.Dense(3, "softmax"),
        ],
        name="colours",
    )
    kernels = [rng.normal(0, 0.3, (3, 3, inputs, 5)) for inputs in (3, 5)]
    for kernel, channel_map in zip(kernels, (np.eye(3)[::-1], np.eye(3)), strict=True):
        kernel[..., :3] = 0
        kernel[1, 1, :3, :3] = channel_map
    model.set_weights(
        [kernels[0], np.zeros(5), kernels[1], np.full(5, 0.1), 8 * np.eye(5, 3), np.zeros(3)]
    )
    return model


def save_class_directories(directory, pixels, labels, names=tuple(COLOURS)):
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (directory / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / names[label] / f"{index:03}.png")
    return directory


def start_cli_process(*arguments, before="", **options):
    """Start the CLI in a subprocess that first executes the Python source `before`."""
    script = f"{before}\nfrom convatlas.commands.cli import main\nmain()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, *arguments], **pipes, **options)


def run_cli_process(*arguments, **options):
    process = start_cli_process(*arguments, **options)
    output = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


# Python source that makes importing TensorFlow or Keras raise an error.
WITHOUT_TENSORFLOW = "import sys; sys.modules.update(tensorflow=None, keras=None)"


def read_study(output_directory="atlas", index=0):
    return json.loads(Path(output_directory, "report.json").read_bytes())["studies"][index]


def read_files(directory, pattern="*"):
    files = (file for file in Path(directory).rglob(pattern) if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def require(value, description):
    """Return `value` if truthy; else skip the test, or fail it under REQUIRE_TOOLS."""
    if not value:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"needs {description}")
    return value


def require_program(*names):
    return require(next(filter(None, map(shutil.which, names)), None), f"{names[0]} on the PATH")


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def find_documented_commands(page):
    lines = [line for block in find_code_blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines]
    return [command[1:] for command in commands if command[:1] == ["convatlas"]]


def read_mosaics(page):
    """Return a layer page's mosaics by filter index, from its no-JavaScript markup."""
    html = page.read_text(encoding="utf-8")
    files = re.findall(r'class="strip".*?src="(.*?)"', html)
    indices = [int(index) for index in re.findall(r'<b id="filter-(\d+)"', html)]
    rows = np.concatenate([Image.open(page.parent / file) for file in files])
    return rows.reshape(len(indices), -1, *rows.shape[1:])[np.argsort(indices)]
