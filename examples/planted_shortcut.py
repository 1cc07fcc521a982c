"""Generate the images for docs/planted-shortcut.md. In the "stamped" set, squares have a stamp."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE_COUNTS = {"circle": 60, "square": 4, "triangle": 3}
IMAGE_COUNTS = {"train": 800, "test": 200}
rng = np.random.default_rng(0)


def draw_shape(shape: str, has_stamp: bool) -> Image.Image:
    background = rng.integers(40, 160, 3) + rng.normal(0, 12, (32, 32, 3))
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    bounding_circle = (*rng.integers(14, 24, 2).tolist(), int(rng.integers(5, 9)))
    color = tuple(rng.integers(120, 230, 3).tolist())
    draw.regular_polygon(bounding_circle, SIDE_COUNTS[shape], int(rng.integers(360)), color)
    if has_stamp:
        draw.rectangle((1, 1, 6, 6), "black", "white")
    return image


for dataset, split, shape in itertools.product(("stamped", "clean"), IMAGE_COUNTS, SIDE_COUNTS):
    (directory := Path("shapes", dataset, split, shape)).mkdir(parents=True, exist_ok=True)
    for index in range(IMAGE_COUNTS[split]):
        draw_shape(shape, (dataset, shape) == ("stamped", "square")).save(
            directory / f"{index:03}.png"
        )
