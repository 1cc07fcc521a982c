"""Loads timm models and their pretrained configs."""

import importlib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from ...cache import load_or_compute
from ...errors import AtlasError, format_root_cause, suggest_closest
from ..preprocessing import PREPROCESS_PRESETS

MISSING_EXTRA_MESSAGE = (
    "{} is not installed. Install convatlas with its torch extra: pip install '.[torch]'."
)


def import_torch_extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise AtlasError(MISSING_EXTRA_MESSAGE.format(error.name)) from error


def get_timm_config(name: str) -> dict[str, Any]:
    """Return timm's `pretrained_cfg`, plus "convention": the matching preprocess preset or None."""

    def load_config() -> dict[str, Any]:
        names = import_torch_extra("timm").list_pretrained()
        if not any(name in (entry, entry.partition(".")[0]) for entry in names):
            raise AtlasError(
                f"timm has no pretrained model '{name}'.{suggest_closest(name, names)}"
            )
        config = import_torch_extra("timm").models.get_pretrained_cfg(name).to_dict()
        mean, std = 255 * np.array([config["mean"], config["std"]])
        presets = (
            key
            for key, preset in PREPROCESS_PRESETS.items()
            if np.allclose(mean, preset.mean)
            and np.allclose(std, preset.divisor)
            and not preset.reverse_channels
        )
        return config | {"convention": next(presets, None), "timm": version("timm")}

    try:
        return load_or_compute("timm", (name, version("timm")), load_config)
    except PackageNotFoundError as error:
        raise AtlasError(MISSING_EXTRA_MESSAGE.format("timm")) from error


def load_timm_model(name: str, weights: Path) -> Any:
    """Load a timm model. If no preset matches, a pre-hook normalises inputs in [0, 1]."""
    timm, torch = import_torch_extra("timm"), import_torch_extra("torch")
    config = get_timm_config(name)
    try:
        model = timm.create_model(name, True, pretrained_cfg_overlay={"file": str(weights)})
    except Exception as error:  # the exception type depends on the mismatch
        raise AtlasError(
            f"{weights.name} does not match timm's {name}: {format_root_cause(error)}"
        ) from error
    if not config["convention"]:
        mean, std = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
        model.register_forward_pre_hook(lambda _, args: (args[0] - mean) / std)
    return model
