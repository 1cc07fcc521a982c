"""The protocol that a framework backend implements. `analysis/` depends on no framework."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from .inputs.preprocessing import Preprocessing
from .settings import Precision
from .structure.model import ModelInfo

type Tensor = Any  # the framework's own type: it has arithmetic, comparisons and basic indexing
type Op = Callable[..., Tensor]

INPUT_NODE = 0


@dataclass(frozen=True)
class ArrayOps:
    """Passed as `xp`. Those without a comment are NumPy's, so `np` can stand in on the host."""

    argmax: Op
    argwhere: Op
    asarray: Op
    astype: Op
    clip: Op
    concat: Op
    max: Op
    maximum: Op
    mean: Op
    permute_dims: Op
    reshape: Op
    roll: Op
    round: Op
    sqrt: Op
    stack: Op
    sum: Op
    vecdot: Op
    where: Op
    zeros_like: Op
    gather: Op  # (x, indices) -> x[indices]
    batch_gather: Op  # (x, indices) -> x[i][indices[i]] for each i
    top_k: Op  # (x, k) -> int32 indices along the last axis; ties go to the lowest
    sigmoid: Op
    log_softmax: Op
    irfft2: Op  # (real, imaginary, (height, width))
    map: Op  # (function, x, n) -> each of the n float32 results of function(x[i]), stacked over i
    fori_loop: Op  # (count, body, state) -> state = body(i, *state) for each int32 tensor i


class ForwardPass(NamedTuple):
    output: Tensor  # float32, before any final softmax or sigmoid
    feature_maps: list[Tensor]  # float32 [batch, row, column, channel], whatever the native layout
    # Gradients of `target(output)`, summed over the batch, for each node of `wrt`. Reusable.
    compute_gradients: Callable[[Callable[[Tensor], Tensor]], list[Tensor]]


class Backend(Protocol):
    """Pixels are [batch, height, width, channel], RGB or grey, from 0 to 255."""

    xp: ArrayOps
    info: ModelInfo

    @property
    def has_input_gradient(self) -> bool:
        """False if the preprocessing is not differentiable."""

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self: ...

    def with_random_weights(self) -> Self:
        """A copy whose kernels are seeded noise of the same scale (Adebayo et al. 2018)."""

    def get_weights(self) -> list[np.ndarray]:
        """Of the user's model, for its fingerprint."""

    def compile(self, function: Op, precision: Precision = "float32") -> Callable[..., Any]:
        """Lifts a function of tensors to NumPy arrays, whose first axis may vary between calls."""

    def preprocess(self, pixels: Tensor) -> Tensor: ...

    def forward(
        self, pixels: Tensor, nodes: Sequence[int] = (), wrt: Sequence[int] = ()
    ) -> ForwardPass:
        """Returns the feature maps of `nodes`. In `wrt`, `INPUT_NODE` stands for the pixels."""

    def compute_gradients(self, function: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Of the sum of `function(*inputs)`; zero for an input that it does not depend on."""

    def validate(self, pixels: np.ndarray, output: np.ndarray | None = None) -> None:
        """Raises unless the user's own model agrees with `output`, by default `forward`'s."""

    def run_subgraph(
        self, inputs: dict[int, Tensor], node: int, *, pre_activation: bool = False
    ) -> Tensor:
        """The value of `node` from `inputs`, which may be crops. `INPUT_NODE` is preprocessed.

        Without a graph, `inputs` holds only the whole `INPUT_NODE`.
        """

    def get_kernel(self, node: int) -> np.ndarray:
        """Called only with a graph: [row, column, input channel in RGB order, filter]."""
