"""Finds the layer that each node belongs to, from the names that the exporter gave."""

from __future__ import annotations

import re

from npulab.ir.core.graph import Graph, Node

Path = tuple[str, ...]


def layer_paths(graph: Graph) -> list[Path]:
    """Each node's layer: from its own name or, where that tells none, from those of its weights."""
    found = [_of_name(node.name) or _of_weights(node) for node in graph.nodes]
    # A node that names no layer counts with the one before it.
    for at in range(1, len(found)):
        found[at] = found[at] or found[at - 1]
    return found


def _of_name(name: str) -> Path:
    """A node may be named within its module, as `mlp/Add` is, or after it, as `layers.3.mlp.up` is."""
    return split_path(name.rpartition("/")[0] or (name if re.search(r"\.[0-9]+\.", name) else ""))


def split_path(name: str) -> Path:
    """`layers.3/mlp.up` is ("layers.3", "mlp", "up"): a number stays with the name before it."""
    return tuple(part for part in re.split(r"/|\.(?![0-9]+(?:[./]|$))", re.sub(r"/(?=[0-9]+(/|$))", ".", name)) if part)


def _of_weights(node: Node) -> Path:
    return max((split_path(value.name)[:-1] for value in node.operands if value.is_constant), key=len, default=())
