"""Names graph nodes after the PyTorch module or Keras layer that they were exported from."""

import re
from collections import Counter
from typing import Any

from ...structure.graph import Node

SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# Name scopes that TensorFlow nests inside a layer's scope. Group 1 is the layer name.
INNER_SCOPE = re.compile(r"([^/]+)/(convolution|Conv2D|depthwise|separable_conv2d|batchnorm)\b")


def get_node_name(node: Any) -> str:
    # A Conv with a folded batch norm has the norm's scope, but keeps its weight's name.
    weight_name = node.input[1] if node.op_type == "Conv" else ""
    if weight_name.endswith(".weight"):
        return weight_name.removesuffix(".weight")
    if scopes := next((prop.value for prop in node.metadata_props if prop.key == SCOPES_KEY), None):
        path = re.findall(r"'([^']*)'", scopes)[-2:-1]
    elif node.name.startswith("/"):  # TorchScript exporter: /layer1/layer1.0/conv1/Conv
        parts = node.name.split("/")[1:-1]
        modules = [
            a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}.")
        ]
        path = [".".join(modules)]
    elif match := INNER_SCOPE.search(weight_name) or INNER_SCOPE.search(node.name):
        path = [match[1]]
    else:  # a TensorFlow name ends with the op: model/conv2d/BiasAdd
        path = node.name.split("/")[-2:][:1]
    return "".join(path) or node.op_type.lower()


def assign_unique_names(nodes: list[Node]) -> list[str]:
    """Returns a unique name per node; a module's convolution or last merge keeps its name."""
    modules: dict[str, list[Node]] = {}
    for node in nodes:
        modules.setdefault(node.name.partition("#")[0], []).append(node)
    names, name_counts = {}, Counter[str]()
    for module, module_nodes in modules.items():
        primary = max(
            module_nodes[::-1],
            key=lambda n: (n.role == "conv" or n.kind == "Dense", len(n.inputs) > 1),
        )
        for node in module_nodes:
            is_reused = node.kind == primary.kind and len(node.inputs) < 2
            name = module if node is primary or is_reused else f"{module}.{node.kind.lower()}"
            name_counts[name] += 1
            names[id(node)] = name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"
    return [names[id(node)] for node in nodes]
