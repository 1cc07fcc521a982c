"""Converts a torchvision transform to settings, and rejects one that they cannot express."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import AtlasError

INTERPOLATIONS = {"bilinear": "bilinear-antialias", "bicubic": "bicubic-antialias"}
RESCALE_STEPS = ("ToTensor", "MaybeToTensor", "ConvertImageDtype")
NO_OP_STEPS = ("ToImage", "PILToTensor", "ToPureTensor")


def parse_transform(transform: Any) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """Return the resize settings and a normalisation function."""
    flat = _flatten_compose(transform)
    steps = {type(step).__name__: step for step in flat}
    invalid = [name for name, step in steps.items() if sum(type(p) is type(step) for p in flat) > 1]
    if getattr(steps.get("Grayscale"), "num_output_channels", None) == 1:
        del steps["Grayscale"]  # inputs of a one-channel model are already greyscale
    resize, crop = steps.pop("Resize", None), steps.pop("CenterCrop", None)
    normalization = steps.pop("Normalize", None)
    resize_to = np.ravel(resize.size).tolist() if resize else []
    size, mode = crop.size if crop else resize_to, resize and resize.interpolation
    if preset := steps.pop("ImageClassification", None):  # from `weights.transforms()`
        resize_to, size, mode = preset.resize_size, preset.crop_size, preset.interpolation
        normalization = preset
    mode = getattr(mode, "value", mode)
    is_rescaled = getattr(steps.pop("ToDtype", None), "scale", False) or preset
    divisor = 255 if is_rescaled or steps.keys() & RESCALE_STEPS else 1
    invalid += [name for name in steps if name not in (*RESCALE_STEPS, *NO_OP_STEPS)]
    invalid += ["Resize"] * bool(resize and (mode not in INTERPOLATIONS or len(size) < 2))
    invalid += ["CenterCrop"] * bool(crop and (len(resize_to) != 1 or max(size) > resize_to[0]))
    if invalid:
        raise AtlasError(
            f"The dataset's {invalid[0]} transform cannot be reproduced. Use your "
            "evaluation transform (Resize, CenterCrop, ToTensor and Normalize), or pass the "
            "dataset's directory with `crop_pct`, `interpolation` and `preprocess`."
        )
    mean, std = (
        np.float32(getattr(normalization, key, 0.0 + (key == "std"))) for key in ("mean", "std")
    )

    def normalize(pixels: Any) -> Any:
        return (pixels / divisor - mean) / std

    settings: dict[str, Any] = {"channels": "rgb"}
    if resize_to:
        settings |= {"size": (size[0], size[-1]), "interpolation": INTERPOLATIONS[str(mode)]}
        settings |= (
            {"resize": "stretch"} if resize_to[1:] else {"crop_pct": min(size) / resize_to[0]}
        )
    return settings, normalize


def _flatten_compose(transform: Any) -> list[Any]:
    if type(transform).__name__ != "Compose":
        return [transform]
    return [step for child in transform.transforms for step in _flatten_compose(child)]
