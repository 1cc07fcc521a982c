"""The table that `convatlas layers` prints."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..analysis.tasks.registry import infer_task
from ..errors import AtlasError
from ..inputs.models.sources import resolve_model_source
from ..settings import StudySettings
from ..structure.layer_selection import select_layers
from ..study.model import open_model

COLUMN_HEADERS = ["Layer", "Type", "Output", "Parameters", "Field", "Stride", ""]


def format_layer_table(study: StudySettings) -> str:
    model = open_model(resolve_model_source(study, Path()), study).info
    if not (graph := model.graph):
        return "\n".join(layer.name for layer in model.layers)
    target_count = model.output.width
    with suppress(AtlasError):  # a softmax over one output has layers too
        target_count = infer_task(model.output).target_count
    layers = select_layers(model, target_count)
    roles = {layer.start_node: "scanned" for layer in layers.scanned}
    roles |= {node: "scanned, " * (node in roles) + "heat maps" for node in layers.heatmap.nodes}
    rows = [COLUMN_HEADERS]
    for index, node in enumerate(graph.nodes):
        field = graph.receptive_fields.get(index)
        sizes = (
            [_format_shape(field.size.round(1)), _format_shape(field.stride.round(2))]
            if field
            else ["", ""]
        )
        rows.append(
            [
                node.name,
                node.kind,
                _format_shape(node.shape),
                f"{node.parameter_count:,}",
                *sizes,
                roles.get(index, ""),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, f"{model.parameter_count:,} parameters"])


def _format_shape(shape: Iterable[float]) -> str:
    return "x".join(f"{size:.10g}" for size in shape)
