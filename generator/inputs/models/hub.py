"""Built-in models on the Hugging Face hub, at pinned revisions."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from ...errors import AtlasError, format_root_cause
from ...settings import Interpolation


@dataclass(frozen=True)
class HubModel:
    title: str
    repository: str
    revision: str
    # Copied from the model's config.json, so that local weights need no download.
    crop_pct: float
    interpolation: Interpolation


HUB_MODELS = {
    "vgg16": HubModel(
        "VGG16",
        "timm/vgg16.tv_in1k",
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        0.875,
        "bilinear-antialias",
    ),
    "resnet18": HubModel(
        "ResNet-18",
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        0.95,
        "bicubic-antialias",
    ),
    "resnet50": HubModel(
        "ResNet-50",
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        0.95,
        "bicubic-antialias",
    ),
}
IMAGENET_CONFIG = ("microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "config.json")


class DownloadError(AtlasError):
    def __init__(self, subject: str, setting: str, cause: BaseException) -> None:
        super().__init__(
            f"{subject} could not be downloaded: {format_root_cause(cause).rstrip('.')}. Check the "
            f"network, or pass a local copy with the '{setting}' setting."
        )


def load_imagenet_classes() -> list[str]:
    path = download_hub_file(*IMAGENET_CONFIG, setting="classes")
    names = json.loads(path.read_bytes())["id2label"]
    return [names[str(index)].split(",")[0] for index in range(len(names))]


def download_hub_file(repository: str, revision: str, filename: str, setting: str) -> Path:
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # At a pinned revision, a cached file needs no network request.
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the hub client propagates its HTTP library's exceptions
        raise DownloadError(f"{filename} of {repository}", setting, error) from error
