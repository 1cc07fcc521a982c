"""Fingerprints, which users store in `notes_for`. No key, value or order here may ever change."""

import numpy as np

from ..analysis.tasks.base import Task
from ..files import compute_digest
from .model import Model


def compute_model_hash(model: Model, task: Task, can_crop: bool) -> str:
    """A file's digest. For a model built in code: its graph, weights and logits on a probe."""
    if model.source.content_digest:
        return model.source.content_digest
    info, backend = model.info, model.get_backend()
    nodes = [
        {
            "name": node.name,
            "kind": node.kind,
            "role": node.role,
            "inputs": node.inputs,
            "shape": node.shape,
            "parameters": node.parameter_count,
            "window": node.window,
            "croppable": node.is_croppable if index else can_crop,
            "activation": node.activation,
        }
        for index, node in enumerate(info.graph.nodes if info.graph else ())
    ]
    outline = {
        "steps": nodes,
        "logits": info.graph and info.graph.logits_node,
        "head": task.kind,
        "parameters": info.parameter_count,
        "scales_pixels": info.scales_pixels,
        "size_assumed": info.is_size_assumed,
    }
    probe = np.random.default_rng(0).uniform(0, 255, (1, *info.input_shape))
    # Uncompiled, since a compiler may fuse operations and round differently.
    output = backend.forward(np.concatenate([probe, probe / 255]).astype(np.float32)).output
    logits = np.asarray(task.compute_logits(backend.xp, output))
    return compute_digest(outline, *backend.get_weights(), logits)


def compute_model_fingerprint(model_hash: str, model: Model, task: Task) -> str:
    graph = model.info.graph
    return compute_digest(
        model_hash, model.info.input_shape, graph and graph.logits_node, task.kind
    )


def compute_study_fingerprint(
    model_fingerprint: str, preprocess: str, resize: str, images_hash: str
) -> str:
    return compute_digest(compute_digest(model_fingerprint, preprocess, resize), images_hash)[:12]
