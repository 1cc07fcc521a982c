"""zennit-crp's search for reference images, on a PyTorch copy of a sequential Keras model."""

import tempfile
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from crp.attribution import CondAttribution
from crp.concepts import ChannelConcept
from crp.helper import load_maximization
from crp.visualization import FeatureVisualization
from torch import nn

PACKAGES = ("zennit-crp", "zennit", "torch")

# A Keras layer's class name, configuration and weights.
type KerasLayer = tuple[str, dict[str, Any], list[np.ndarray]]


class _Lambda(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


def _convert_layer(class_name: str, config: dict[str, Any], weights: list[np.ndarray]) -> nn.Module:
    match class_name:
        case "Rescaling":
            return _Lambda(lambda x: x * config["scale"] + config["offset"])
        case "Flatten":
            return _Lambda(lambda x: x.permute(0, 2, 3, 1).flatten(1))
        case "ReLU":
            return nn.ReLU()
        case "MaxPooling2D":
            return nn.MaxPool2d(config["pool_size"])
        case "Conv2D":
            size, _, in_channels, filters = weights[0].shape
            module = nn.Conv2d(
                in_channels, filters, size, padding=size // 2, bias=config["use_bias"]
            )
            weights = [weights[0].transpose(3, 2, 0, 1), *weights[1:]]
        case "BatchNormalization":
            module = nn.BatchNorm2d(len(weights[0]), config["epsilon"])
        case "Dense":
            module = nn.Linear(*weights[0].shape)
            weights = [weights[0].T, *weights[1:]]
        case _:
            raise ValueError(f"Keras layer {class_name} has no PyTorch equivalent here")
    # BatchNorm2d has one extra entry, num_batches_tracked, which comes last.
    for target, values in zip(module.state_dict().values(), weights, strict=False):
        target.copy_(torch.from_numpy(values))
    return module


def prepare_top_images(
    keras_layers: list[KerasLayer],
    layers: list[str],
    inputs: np.ndarray,
    top_k: int,
    batch_size: int,
) -> Callable[[], np.ndarray]:
    modules = OrderedDict((layer[1]["name"], _convert_layer(*layer)) for layer in keras_layers)
    model = nn.Sequential(modules).eval().requires_grad_(False)
    tensor = torch.from_numpy(inputs).permute(0, 3, 1, 2).contiguous()
    # The label affects only relevance, which zennit-crp always computes and is not compared.
    dataset = [(image, 0) for image in tensor]
    concepts = {name: ChannelConcept() for name in layers}

    def run() -> np.ndarray:
        with tempfile.TemporaryDirectory() as directory:
            visualization = FeatureVisualization(
                CondAttribution(model),
                dataset,
                concepts,
                max_target="max",
                abs_norm=False,
                path=directory,
            )
            visualization.ActMax.SAMPLE_SIZE = visualization.RelMax.SAMPLE_SIZE = top_k
            # composite=None: the plain gradient is its cheapest relevance rule.
            visualization.run(None, 0, len(dataset), batch_size)
            return np.hstack(
                [load_maximization(visualization.ActMax.PATH, name)[0] for name in layers]
            ).T

    return run
