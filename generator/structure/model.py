"""What a backend reports about its model. It is cached, so a rebuild loads no framework."""

from dataclasses import dataclass
from typing import Literal

from .graph import Graph
from .layers import Layer
from .outputs import OutputSpec

Framework = Literal["tensorflow", "pytorch", "other"]


@dataclass(frozen=True, eq=False)
class ModelInfo:
    input_shape: tuple[int, ...]  # height, width, channels
    output: OutputSpec
    layers: list[Layer]  # in execution order
    parameter_count: int
    cost: int  # estimated FLOPs for one image
    max_tensor_size: int  # the element count of the largest activation, for one image
    scales_pixels: bool  # whether the model normalises 0-255 pixels itself
    is_size_assumed: bool
    framework: Framework  # in which the model was written
    graph: Graph | None  # serves circuits, cropped execution and the architecture diagram

    @property
    def batch_size(self) -> int:
        return self._limit_batch_size(preferred=8)

    @property
    def scan_batch_size(self) -> int:
        """Larger, since the scan backpropagates through the head alone."""
        return self._limit_batch_size(preferred=16)

    def _limit_batch_size(self, preferred: int) -> int:
        """Independent of free memory, so that results are reproducible."""
        size = self.max_tensor_size
        return max(1, min(max(2**21 // size, preferred), 64, 2**26 // size))
