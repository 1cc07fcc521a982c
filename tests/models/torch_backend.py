"""A second, minimal `Backend`: an eager PyTorch module with no graph."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch

from convatlas.backend import INPUT_NODE, ArrayOps, ForwardPass
from convatlas.structure.model import ModelInfo


def gather_batch(x, indices):
    return x[torch.arange(len(x)).reshape(-1, *[1] * (indices.ndim - 1)), indices]


def run_loop(count, body, state):
    for index in torch.arange(count, dtype=torch.int32):
        state = body(index, *state)
    return state


def to_numpy(value):
    if isinstance(value, torch.Tensor):
        return value.detach().numpy()
    items = list(map(to_numpy, value))
    return type(value)(*items) if hasattr(value, "_fields") else items


TORCH_OPS = ArrayOps(
    argmax=torch.argmax,
    argwhere=torch.argwhere,
    asarray=torch.as_tensor,
    astype=lambda x, dtype: x.to(getattr(torch, dtype.__name__)),
    clip=torch.clip,
    concat=torch.concat,
    max=torch.amax,
    maximum=torch.clamp_min,
    mean=torch.mean,
    permute_dims=torch.permute,
    reshape=torch.reshape,
    roll=lambda x, shifts, axes: torch.roll(x, shifts.tolist(), axes),
    round=torch.round,
    sqrt=torch.sqrt,
    stack=torch.stack,
    sum=torch.sum,
    vecdot=torch.linalg.vecdot,
    where=torch.where,
    zeros_like=torch.zeros_like,
    gather=lambda x, indices: x[indices],
    batch_gather=gather_batch,
    top_k=lambda x, k: torch.argsort(x, dim=-1, descending=True, stable=True)[..., :k].int(),
    sigmoid=torch.sigmoid,
    log_softmax=lambda x: torch.log_softmax(x, -1),
    irfft2=lambda real, imaginary, size: torch.fft.irfft2(torch.complex(real, imaginary), size),
    map=lambda f, rows, _: [torch.stack(parts) for parts in zip(*map(f, rows), strict=True)],
    fori_loop=run_loop,
)


@dataclass
class TorchBackend:
    """Node i is the output of `module[i - 1]`. The module takes pixels divided by 255."""

    module: torch.nn.Sequential
    info: ModelInfo

    xp = TORCH_OPS
    has_input_gradient = True

    def with_preprocessing(self, preprocessing):
        assert preprocessing.name == "0-1"
        return self

    def with_random_weights(self):
        module, generator = copy.deepcopy(self.module), torch.Generator().manual_seed(0)
        for weight in module.parameters():
            weight.data.normal_(0, float(weight.data.std()), generator=generator)
        return replace(self, module=module)

    def get_weights(self):
        return to_numpy(list(self.module.parameters()))

    def compile(self, function, precision="float32"):
        return lambda *arrays: to_numpy(function(*map(torch.tensor, arrays)))

    def preprocess(self, pixels):
        return pixels / 255

    def forward(self, pixels, nodes=(), wrt=()):
        pixels = torch.as_tensor(pixels).float()
        if wrt:
            pixels.requires_grad_()
        values = [self.preprocess(pixels).permute(0, 3, 1, 2)]
        for layer in self.module:
            values.append(layer(values[-1]))

        def compute_gradients(target):
            sources = [pixels if node == INPUT_NODE else values[node] for node in wrt]
            gradients = torch.autograd.grad(target(values[-1]).sum(), sources, retain_graph=True)
            pairs = zip(wrt, gradients, strict=True)
            return [x if node == INPUT_NODE else x.permute(0, 2, 3, 1) for node, x in pairs]

        feature_maps = [values[node].permute(0, 2, 3, 1) for node in nodes]
        return ForwardPass(values[-1], feature_maps, compute_gradients)

    def compute_gradients(self, function, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs).sum(), inputs)

    def run_subgraph(self, inputs, node, *, pre_activation=False):
        prefix = self.module[: node - pre_activation]
        return prefix(inputs[INPUT_NODE].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def validate(self, pixels, output=None):
        if output is not None:
            np.testing.assert_allclose(to_numpy(self.forward(pixels).output), output, atol=1e-5)
