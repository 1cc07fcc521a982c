"""Reads an ONNX file and its external data."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ...errors import AtlasError, format_names, format_root_cause
from ...files import compute_digest, compute_file_digest

MAX_PROTOBUF_BYTES = 2**31 - 2**20
QUANTIZED_OP_PATTERN = re.compile(r"Quantize|^QLinear|Integer|NBits|^QGemm")


def inspect_onnx(path: Path) -> tuple[str, dict[str, str]]:
    """Return the digest of the file and its external data, and its `metadata_props`."""
    import onnx

    proto, directory = _parse_proto(path), path.parent.resolve()
    graph = proto.graph
    constants = (attribute.t for node in graph.node for attribute in node.attribute)
    external = filter(
        onnx.external_data_helper.uses_external_data, [*graph.initializer, *constants]
    )
    locations = sorted(
        {e.value for tensor in external for e in tensor.external_data if e.key == "location"}
    )
    for location in locations:
        if not (directory / location).resolve().is_relative_to(directory):
            raise AtlasError(
                f"{path.name} references external data '{location}' outside its directory."
            )
        if not (directory / location).is_file():
            raise AtlasError(
                f"{path.name} needs the external data file '{location}' in its directory."
            )
    files = [path, *(directory / location for location in locations)]
    _check_size(files)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return compute_digest(list(map(compute_file_digest, files))), metadata


def read_onnx(path: Path) -> OnnxModel:
    import onnx

    proto = _parse_proto(path)
    try:
        onnx.load_external_data_for_model(proto, str(path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise AtlasError(
            f"The weights of {path.name} cannot be read: {format_root_cause(error)}"
        ) from error
    return OnnxModel(proto)


def _check_size(files: list[Path]) -> None:
    """Reject a total size over 2 GiB. `files` is the model, then its external data."""
    if (size := sum(file.stat().st_size for file in files)) > MAX_PROTOBUF_BYTES:
        raise AtlasError(
            f"{files[0].name} and its weights take {size / 2**30:.1f} GiB, over the 2 GiB limit."
        )


def _parse_proto(path: Path) -> Any:
    _check_size([path])
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load_model(path, "protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.graph.node and proto.opset_import):
        raise AtlasError(
            f"{path.name} is not a valid ONNX model. It may be truncated, or a Git LFS pointer."
        )
    if op_types := sorted(
        {n.op_type for n in proto.graph.node if QUANTIZED_OP_PATTERN.search(n.op_type)}
    ):
        raise AtlasError(
            f"{path.name} is quantised ({format_names(op_types)}), so it has no gradients. Pass "
            "the original floating-point model."
        )
    return proto


@dataclass
class OnnxModel:
    proto: Any

    def __post_init__(self) -> None:
        if self.proto.functions:
            from onnx.inliner import inline_local_functions

            self.proto = inline_local_functions(self.proto)

    @cached_property
    def _input_info(self) -> Any:
        graph = self.proto.graph
        # tf2onnx declares unused inputs, and old exporters declare initializers as inputs.
        consumed = {name for node in graph.node for name in node.input}
        consumed -= {value.name for value in graph.initializer}
        inputs = [value for value in graph.input if value.name in consumed]
        if len(inputs) != 1:
            raise AtlasError(
                f"The model has {len(inputs)} inputs "
                f"({format_names(value.name for value in inputs)}); "
                "expected one image input. Export it with the other inputs as constants."
            )
        return inputs[0]

    @property
    def input_name(self) -> str:
        return self._input_info.name

    @property
    def _input_dims(self) -> list[int | None]:
        return [max(d.dim_value, 0) or None for d in self._input_info.type.tensor_type.shape.dim]

    @property
    def nhwc_axes(self) -> tuple[int, ...]:
        """The input's batch, height, width and channel axes."""
        dims = self._input_dims
        if len(dims) != 4 or not {dims[1], dims[3]} & {1, 3}:
            raise AtlasError(
                f"The model's input shape is {tuple(dims)}; expected a batch of images in NCHW or "
                "NHWC layout, with 1 or 3 channels."
            )
        return (0, 2, 3, 1) if dims[1] in (1, 3) else (0, 1, 2, 3)

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """(height, width, channels), with None for a dynamic dimension."""
        return tuple(self._input_dims[axis] for axis in self.nhwc_axes[1:])

    @property
    def framework(self) -> Literal["tensorflow", "pytorch", "other"]:
        """An optimiser may overwrite `producer_name`, so NHWC input also implies TensorFlow."""
        if self.proto.producer_name == "pytorch":
            return "pytorch"
        is_tensorflow = (
            self.proto.producer_name in ("tf2onnx", "keras2onnx") or self.nhwc_axes[3] == 3
        )
        return "tensorflow" if is_tensorflow else "other"

    @property
    def batch_size(self) -> int:
        return self._input_dims[0] or 1

    @property
    def output_names(self) -> list[str]:
        """Output names, excluding ArgMax and TopK indices unless there are no others."""
        index_outputs = {
            n.output[-1] for n in self.proto.graph.node if n.op_type in ("ArgMax", "TopK")
        }
        names = [output.name for output in self.proto.graph.output]
        return [name for name in names if name not in index_outputs] or names
