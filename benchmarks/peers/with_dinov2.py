"""DINOv2 embeddings: a similarity measure independent of the model that defines the concepts."""

from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModel

PACKAGES = ("transformers", "torch")
INPUT_SIZE = 112


def prepare_embeddings(patches: np.ndarray) -> Callable[[], np.ndarray]:
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    inputs = (patches / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    tensor = torch.from_numpy(inputs).float().permute(0, 3, 1, 2)

    @torch.inference_mode()
    def run() -> np.ndarray:
        batches = (
            torch.nn.functional.interpolate(batch, INPUT_SIZE, mode="bilinear")
            for batch in tensor.split(64)
        )
        return torch.cat([model(batch).pooler_output for batch in batches]).numpy()

    return run
