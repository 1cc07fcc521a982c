"""pytorch-grad-cam on timm's model, with the same weights file that convatlas loads."""

from collections.abc import Callable
from functools import cache

import numpy as np
import timm
import torch
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus, ScoreCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

PACKAGES = ("grad-cam", "torch", "timm")
CAM_CLASSES = {"gradcam": GradCAM, "gradcam_plus_plus": GradCAMPlusPlus, "scorecam": ScoreCAM}


@cache
def _load_model(architecture: str, weights: str) -> torch.nn.Module:
    return timm.create_model(architecture, checkpoint_path=weights).eval()


def prepare_cams(
    architecture: str,
    weights: str,
    layer: str,
    methods: list[str],
    inputs: np.ndarray,
    classes: np.ndarray,
    batch_size: int,
) -> Callable[[], list[np.ndarray]]:
    model = _load_model(architecture, weights)
    # On a CPU, channels_last measured faster unless there is a backward pass.
    memory_format = torch.channels_last if methods == ["scorecam"] else torch.contiguous_format
    model.to(memory_format=memory_format)
    tensor = torch.from_numpy(inputs).permute(0, 3, 1, 2).contiguous(memory_format=memory_format)
    targets = [ClassifierOutputTarget(index) for index in classes.tolist()]

    def run(name: str) -> np.ndarray:
        # Each explainer hooks the model until it is closed.
        with CAM_CLASSES[name](model, [model.get_submodule(layer)]) as explainer:
            explainer.batch_size = batch_size
            starts = range(0, len(tensor), batch_size)
            return np.concatenate(
                [explainer(tensor[i : i + batch_size], targets[i : i + batch_size]) for i in starts]
            )

    return lambda: [run(name) for name in methods]
