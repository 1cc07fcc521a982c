"""Accuracy under common image corruptions, each at four severity levels."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from ...inputs.images.resizing import array_to_pil, pil_to_array, to_uint8
from ...terminal import create_progress_bar
from ..network import Network

type Corruption = Callable[[Image.Image, float, np.random.Generator], Image.Image]


@dataclass
class RobustnessCurve:
    corruption: str
    levels: tuple[float, ...]
    accuracy: list[float]
    examples: np.ndarray  # one image, clean and then at each level


@dataclass
class Robustness:
    image_count: int
    has_labels: bool
    clean_accuracy: float
    curves: list[RobustnessCurve]


def _add_noise(image: Image.Image, sigma: float, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray(
        (pixels + rng.normal(0, sigma, pixels.shape)).round().clip(0, 255).astype(np.uint8)
    )


def _apply_blur(image: Image.Image, percent: float, rng: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(min(image.size) * percent / 100))


def _compress_jpeg(image: Image.Image, quality: float, rng: np.random.Generator) -> Image.Image:
    image.save(encoded := io.BytesIO(), "JPEG", quality=int(quality))
    return Image.open(encoded)


def _translate(image: Image.Image, percent: float, rng: np.random.Generator) -> Image.Image:
    offset = (np.round(np.multiply(image.size, percent / 100)) * rng.choice((-1, 1), 2)).tolist()
    return image.rotate(0, translate=tuple(offset), fillcolor="gray")


def _rotate(image: Image.Image, degrees: float, rng: np.random.Generator) -> Image.Image:
    return image.rotate(degrees * rng.choice((-1, 1)), Image.Resampling.BILINEAR, fillcolor="gray")


def _shift_hue(image: Image.Image, degrees: float, rng: np.random.Generator) -> Image.Image:
    hue, *other_channels = image.convert("HSV").split()
    shifted = hue.point(lambda value: (value + round(degrees / 360 * 256)) % 256)
    return Image.merge("HSV", (shifted, *other_channels)).convert("RGB")


def _scale_contrast(image: Image.Image, percent: float, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(percent / 100)


CORRUPTIONS: dict[str, tuple[Corruption, tuple[float, ...]]] = {
    "noise": (_add_noise, (4, 8, 16, 32)),
    "blur": (_apply_blur, (0.5, 1, 2, 4)),
    "jpeg": (_compress_jpeg, (90, 75, 40, 10)),
    "shift": (_translate, (6, 12, 19, 25)),
    "rotation": (_rotate, (10, 20, 45, 90)),
    "hue": (_shift_hue, (20, 45, 90, 180)),
    "contrast": (_scale_contrast, (70, 50, 30, 15)),
}
CONDITION_COUNT = sum(len(levels) for _, levels in CORRUPTIONS.values())


def measure_robustness(
    network: Network, pixels: np.ndarray, labels: np.ndarray | None
) -> Robustness:
    """Accuracy; or, if `labels` is None, agreement with the predictions on the clean images."""
    clean = network.predict(pixels)
    targets = clean if labels is None else labels
    corruptions = {
        name: entry for name, entry in CORRUPTIONS.items() if name != "hue" or pixels.shape[3] == 3
    }
    curves = []
    with create_progress_bar("Robustness", len(corruptions), "corruptions") as bar:
        for name, (corrupt, levels) in corruptions.items():
            accuracies, examples = [], []
            for level in levels:
                rng = np.random.default_rng(0)
                corrupted = np.stack(
                    [pil_to_array(corrupt(array_to_pil(image), level, rng)) for image in pixels]
                )
                accuracies.append(float(np.mean(network.predict(corrupted) == targets)))
                examples.append(corrupted[0])
            curves.append(
                RobustnessCurve(
                    name, levels, accuracies, np.stack([to_uint8(pixels[0]), *examples])
                )
            )
            bar.update()
    return Robustness(len(pixels), labels is not None, float(np.mean(clean == targets)), curves)
