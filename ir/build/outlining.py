"""Makes one node of several, with them as its decomposition: the reverse of inlining."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npulab.ir.core.dtypes import INDICES
from npulab.ir.core.graph import DECOMPOSITION, Graph, Node, Value

# The domain of such nodes' ops, so that a fused Softmax is not taken for ONNX's own.
FUSED_DOMAIN = "fused."


def outlined(name: str, what: str, nodes: Sequence[Node], results: Sequence[Value], level: str) -> Node:
    """The nodes, which are in running order and have no control edges, as one whose op says `what` it does."""
    made = {value.name for node in nodes for value in node.outputs}
    read = {value.name: value for node in nodes for value in node.operands if value.name not in made}
    operands = [value for value in read.values() if not _is_setting(value)]
    formal = {value.name: Value(value.name, value.type) for value in operands}
    inner = [replace(node, inputs=tuple(v and formal.get(v.name, v) for v in node.inputs)) for node in nodes]
    body = Graph(what, tuple(formal.values()), tuple(inner), tuple(results), level)
    return Node(name, FUSED_DOMAIN + what, tuple(operands), tuple(results), {DECOMPOSITION: body})


def _is_setting(value: Value) -> bool:
    """A single number, or a list of axes or sizes, is part of the kernel and no tensor that it reads."""
    is_small = value.data is not None and value.elements is not None and value.type.origin is None
    return is_small and (value.type.size == 1 or value.dtype in INDICES)
