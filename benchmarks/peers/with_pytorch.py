"""PyTorch as the reference runtime: exports models to ONNX and computes the expected outputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
import timm
import torch
import torchvision

PACKAGES = ("torch", "torchvision", "timm", "onnxscript")
# Input size: long enough for the largest receptive field, and wide enough for Inception.
PROBE_SIZE = (96, 2400)


def _to_nchw(inputs: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(inputs).permute(0, 3, 1, 2).contiguous()


@lru_cache(maxsize=1)
def _build_model(name: str, weights: str | None) -> torch.nn.Module:
    library, architecture = name.split(":")
    if weights:
        return timm.create_model(architecture, checkpoint_path=weights).eval()
    torch.manual_seed(0)
    model = (timm.create_model if library == "timm" else torchvision.models.get_model)(architecture)
    # Default scales and biases are no-ops or zero out a block, which would hide conversion bugs.
    for key, weight in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(weight, 0, 0.1)
        elif weight.squeeze().ndim == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


def prepare_export(
    model: str, inputs: np.ndarray, exports: dict[str, bool], weights: str | None = None
) -> Callable[[], None]:
    """`exports` maps each output path to its `dynamo` flag for `torch.onnx.export`."""
    net, batch = _build_model(model, weights), _to_nchw(inputs)
    if not weights:
        torch.optim.swa_utils.update_bn([batch], net)

    def run() -> None:
        for path, dynamo in exports.items():
            torch.onnx.export(net.eval(), (batch[:1],), path, dynamo=dynamo)

    return run


@contextmanager
def _capture_outputs(
    model: torch.nn.Module, modules: list[str]
) -> Iterator[dict[str, torch.Tensor]]:
    outputs = {}

    def make_hook(name: str) -> Callable[..., torch.Tensor]:
        # Return a clone, which later in-place operations may modify.
        return lambda _, __, output: outputs.setdefault(name, output).clone()

    with ExitStack() as hooks:
        for name in modules:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(make_hook(name)))
        yield outputs


def prepare_reference_outputs(
    model: str, inputs: np.ndarray, modules: list[str]
) -> Callable[[], dict]:
    """Logits, Grad-CAM at `modules[-1]`, and each filter's argmax as (image, row, column)."""
    net = _build_model(model, None)

    def run() -> dict:
        with _capture_outputs(net, modules) as outputs:
            logits = net(_to_nchw(inputs))
        last_output = outputs[modules[-1]]
        (gradients,) = torch.autograd.grad(logits.max(1).values.sum(), last_output)
        gradcam = (gradients.mean((2, 3), keepdim=True) * last_output).sum(1).relu()
        by_filter = [outputs[name].detach().transpose(0, 1) for name in modules]
        maxima = [activation.flatten(1).max(1) for activation in by_filter]
        positions = [
            np.stack(np.unravel_index(maximum.indices.numpy(), activation.shape[1:]), 1)
            for maximum, activation in zip(maxima, by_filter, strict=True)
        ]
        return {
            "logits": logits.detach().numpy(),
            "gradcam": gradcam.detach().numpy(),
            "argmax_positions": np.concatenate(positions),
        }

    return run


def prepare_gradient_supports(model: str, modules: list[str]) -> Callable[[], np.ndarray]:
    """Gradient support of each module's central cell: [module, axis, (cell, start, stop)]."""
    net = _build_model(model, None).double()  # edge gradients underflow in float32

    def detach_gate(_: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        """Detach squeeze-and-excite gates: they are global, and not part of a receptive field."""
        return args[0].detach() if args[0].shape[2:] == (1, 1) else args[0]

    def iter_supports(axis: int) -> Iterator[tuple[int, int, int]]:
        size = PROBE_SIZE if axis == 3 else PROBE_SIZE[::-1]
        pixels = torch.randn(1, 3, *size, dtype=torch.double, requires_grad=True)
        with _capture_outputs(net, modules) as outputs:
            net(pixels)
        for activation in map(outputs.get, modules):
            line = activation.select(axis, cell := activation.shape[axis] // 2)
            (gradients,) = torch.autograd.grad(
                line, pixels, torch.rand_like(line), retain_graph=True
            )
            support = gradients.transpose(0, axis).flatten(1).any(1).nonzero()
            yield cell, int(support.min()), int(support.max()) + 1

    for module in net.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(detach_gate)
    return lambda: np.stack([list(iter_supports(2)), list(iter_supports(3))], 1)
