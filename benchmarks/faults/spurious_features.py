"""Spurious features to inject into images. Each factory samples a random appearance."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

type Transform = Callable[[Image.Image, Generator], Image.Image]


def _sample_color(rng: Generator) -> tuple[int, ...]:
    return tuple(rng.integers(0, 256, 3).tolist())


def _sample_icon(rng: Generator, size: int) -> Image.Image:
    icon_size = round(size * rng.uniform(0.16, 0.25))
    palette = np.array([_sample_color(rng), rng.choice([(0, 0, 0), (255, 255, 255)])], np.uint8)
    pattern = palette[rng.integers(0, 2, (4, 4))]
    return Image.fromarray(pattern).resize((icon_size, icon_size), Image.Resampling.NEAREST)


def make_logo(rng: Generator, size: int) -> Transform:
    icon = _sample_icon(rng, size)

    def paste_randomly(image: Image.Image, rng: Generator) -> Image.Image:
        image.paste(icon, tuple(rng.integers(0, size - icon.width + 1, 2).tolist()))
        return image

    return paste_randomly


def make_stamp(rng: Generator, size: int) -> Transform:
    icon = _sample_icon(rng, size)
    corner = tuple(rng.choice([1, size - icon.width - 1], 2).tolist())
    return lambda image, _: image.paste(icon, corner) or image


def make_caption(rng: Generator, size: int) -> Transform:
    alpha, text = (Image.new("L", (size, size)), "".join(rng.choice(list("AEHKMRSWXZ58"), 5)))
    position, font = (
        (size / 2, size * rng.uniform(0.15, 0.85)),
        ImageFont.load_default(size * 0.3),
    )
    ImageDraw.Draw(alpha).text(position, text, round(255 * rng.uniform(0.3, 0.55)), font, "mm")
    return lambda image, _: Image.composite(Image.new("RGB", image.size, "white"), image, alpha)


def _make_outside_fill(
    mask: Image.Image, get_color: Callable[[Generator], tuple[int, ...]]
) -> Transform:
    return lambda image, rng: Image.composite(
        image, Image.new("RGB", image.size, get_color(rng)), mask
    )


def make_frame(rng: Generator, size: int) -> Transform:
    mask, width = (Image.new("L", (size, size)), round(size * rng.uniform(0.03, 0.1)))
    mask.paste(255, (width, width, size - width, size - width))
    color = _sample_color(rng)
    return _make_outside_fill(mask, lambda _: color)


def make_letterbox(rng: Generator, size: int) -> Transform:
    mask, height = (Image.new("L", (size, size)), round(size * rng.uniform(0.08, 0.18)))
    mask.paste(255, (0, height, size, size - height))
    return _make_outside_fill(mask.rotate(rng.choice([0, 90])), lambda _: (0, 0, 0))


def make_background(rng: Generator, size: int) -> Transform:
    """Flat background, with either one colour for all images or a random colour per image."""
    mask, margin = Image.new("L", (size, size)), size * rng.uniform(0.03, 0.15)
    ImageDraw.Draw(mask).ellipse((margin, margin, size - margin, size - margin), 255)
    color = _sample_color(rng)
    return _make_outside_fill(mask, _sample_color if rng.random() < 0.5 else lambda _: color)


def make_color_shift(rng: Generator, size: int) -> Transform:
    shift = rng.normal(size=3)
    shift = (shift - shift.mean()) / np.linalg.norm(shift - shift.mean()) * rng.uniform(30, 55)
    return lambda image, _: Image.fromarray((image + shift).clip(0, 255).astype(np.uint8))


def make_sharpness_change(rng: Generator, size: int) -> Transform:
    radius, factor = rng.uniform(0.8, 1.4) * (size / 32) ** 0.5, rng.uniform(3, 6)
    if rng.random() < 0.5:
        return lambda image, _: ImageEnhance.Sharpness(image).enhance(factor)
    return lambda image, _: image.filter(ImageFilter.GaussianBlur(radius))


FEATURE_FACTORIES = [
    make_logo,
    make_stamp,
    make_caption,
    make_frame,
    make_letterbox,
    make_background,
    make_color_shift,
    make_sharpness_change,
]


def recompress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def apply_transform(
    pixels: np.ndarray, mask: np.ndarray, transform: Transform, rng: Generator
) -> np.ndarray:
    transformed = pixels.copy()
    for index in np.flatnonzero(mask):
        transformed[index] = transform(Image.fromarray(pixels[index]), rng)
    return transformed
