"""Normalises pixels in [0, 255] to model inputs, with a preset or a user-defined function."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import AtlasError, format_root_cause
from ..files import compute_digest
from ..settings import Channels
from .user_code import load_function, parse_function_spec


@dataclass(frozen=True)
class PreprocessPreset:
    description: str
    mean: tuple[float, ...] = (0,)
    divisor: tuple[float, ...] = (1,)
    reverse_channels: bool = False  # RGB to BGR, before `mean` and `divisor` apply

    def matches_channels(self, pixels: Any) -> bool:
        return len(self.mean) in (1, np.shape(pixels)[-1])

    def denormalize(self, values: np.ndarray) -> np.ndarray:
        pixels = values * np.array(self.divisor, "f") + np.array(self.mean, "f")
        return pixels[..., ::-1] if self.reverse_channels else pixels


PREPROCESS_PRESETS = {
    "none": PreprocessPreset("raw pixels, 0 to 255"),
    "0-1": PreprocessPreset("pixels / 255, as in most tutorials", (0,), (255,)),
    "-1-1": PreprocessPreset(
        "pixels / 127.5 - 1, as for MobileNet, Inception and Teachable Machine", (127.5,), (127.5,)
    ),
    "caffe": PreprocessPreset(
        "BGR minus the ImageNet mean, as for Keras' VGG and ResNet50",
        (103.939, 116.779, 123.68),
        reverse_channels=True,
    ),
    "torch": PreprocessPreset(
        "pixels standardised by ImageNet's mean and deviation, as for DenseNet and timm",
        (123.675, 116.28, 103.53),
        (58.395, 57.12, 57.375),
    ),
}
COLOR_PRESETS = [name for name, preset in PREPROCESS_PRESETS.items() if len(preset.mean) == 3]


@dataclass(frozen=True)
class Preprocessing:
    """`channels` is the channel order of the pixels that the preset or `function` receives."""

    name: str = "none"
    channels: Channels = "rgb"
    function: Callable[[Any], Any] | None = None

    def apply_function(self, pixels: np.ndarray) -> np.ndarray:
        """Call `function` on a copy of `pixels`, since Keras' `preprocess_input` works in place."""
        assert self.function
        try:
            output = np.asarray(self.function(pixels.copy()), np.float32)
        except Exception as error:
            raise AtlasError(
                f"{self.name} raised {type(error).__name__} on a batch of shape {pixels.shape}: "
                f"{format_root_cause(error)}"
            ) from error
        if output.shape != pixels.shape and (*output.shape, 1) != pixels.shape:
            raise AtlasError(
                f"{self.name} must return its input's shape {pixels.shape}, got {output.shape}."
            )
        return output.reshape(pixels.shape)

    def compute_digest(self, shape: tuple[int, ...]) -> str:
        """The preset's name, or a digest of `function`'s source file and its output on a probe.

        The output is included because `function` may call code in any other file.
        """
        if not self.function:
            return self.name
        brightness = np.array([1, 0.5, 0.1, 0.01])[:, None, None, None]
        probe = (np.random.default_rng(0).uniform(0, 255, (4, *shape)) * brightness).astype("f")
        output = self.apply_function(probe)
        if not np.allclose(
            self.apply_function(probe[2:3]), output[2:3], 1e-3, 1e-4, equal_nan=True
        ):
            raise AtlasError(
                f"{self.name} returns different values for the same image in another batch. "
                "Compute any statistics per image, and use no random operations."
            )
        code = getattr(self.function, "__code__", None)
        source = Path(code.co_filename if code else "")
        return compute_digest(output, source.read_bytes() if source.is_file() else None)


def load_preprocessing(name: str, base: Path) -> Preprocessing:
    parsed = parse_function_spec(name, base)
    if not parsed:
        return Preprocessing(name)
    path, function_name = parsed
    return Preprocessing(
        f"{path.name}:{function_name}", function=load_function(path, function_name)
    )
