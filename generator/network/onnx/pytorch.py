"""Exports a PyTorch module to ONNX, with the PyTorch that the user has installed."""

import copy
import io
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from ...errors import AtlasError, format_option, format_root_cause
from ...inputs.models.onnx_files import OnnxModel
from ...inputs.models.timm_models import import_torch_extra


def export_to_onnx(
    module: Any, size: tuple[int, int]
) -> tuple[OnnxModel, Callable[[np.ndarray], Any]]:
    """Returns the ONNX model, and a function that runs `module` and lists its output tensors."""
    torch = import_torch_extra("torch")
    import_torch_extra("onnxscript")
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    module = module.module if "DataParallel" in type(module).__name__ else module
    module = copy.deepcopy(module).cpu().float().eval()
    conv = next((layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)), None)
    example = torch.zeros(1, conv.in_channels if conv and conv.in_channels == 1 else 3, *size)

    def run_module(inputs: np.ndarray) -> Any:
        with torch.no_grad():
            outputs = torch.utils._pytree.tree_leaves(module(torch.from_numpy(inputs.copy())))
        return [output.numpy() for output in outputs if torch.is_tensor(output)]

    try:
        run_module(example.numpy())
    except Exception as error:  # the user's code may raise anything
        raise AtlasError(
            f"The module fails on an input of shape {tuple(example.shape)}: "
            f"{format_root_cause(error).rstrip('.')}. If it expects another input size, pass "
            f"{format_option('size')}."
        ) from error
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(sink := io.StringIO()),
            redirect_stderr(sink),
        ):
            program = torch.onnx.export(module, (example,), dynamo=True, verbose=False)
    except Exception as error:
        raise AtlasError(
            f"PyTorch cannot export the module to ONNX: {format_root_cause(error)} Try "
            "torch.onnx.export yourself, perhaps with dynamo=False, and pass the file."
        ) from error
    return OnnxModel(program.model_proto), run_module
