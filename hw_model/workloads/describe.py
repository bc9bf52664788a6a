"""Says what a node launches: by its own rule if it has one, and otherwise by its traits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npulab.hw_model.memo import Memo, signature
from npulab.hw_model.workloads import cube, movement, vector
from npulab.hw_model.workloads.launch import BY_OP, Describer, Launch
from npulab.ir import OPS, Node, Trait

_BY_TRAIT: tuple[tuple[Trait, Describer], ...] = (
    (Trait.MATMUL, cube.matmul),
    (Trait.CONVOLUTION, cube.convolution),
    (Trait.ELEMENTWISE, vector.elementwise),
    (Trait.NORMALIZATION, vector.normalization),
    (Trait.REDUCTION, vector.reduction),
    (Trait.POOLING, vector.pooling),
    (Trait.FILL, movement.fill),
    (Trait.MOVEMENT, movement.copy),
)
_LAUNCHES: Memo[list[tuple[Launch, list[int]]]] = Memo()


def describe(node: Node) -> Sequence[Launch]:
    """The node's shapes must be static. Whether it launches anything at all is for the caller to decide."""
    tensors = (*node.inputs, *node.outputs)
    key = signature(node, node.inputs)
    if key is None:
        return _describe(node)
    places = {id(value): place for place, value in enumerate(tensors)}

    def by_place() -> list[tuple[Launch, list[int]]]:
        return [(replace(each, reads=()), [places[id(value)] for value in each.reads]) for each in _describe(node)]

    found = _LAUNCHES.get((key, *(places[id(value)] for value in tensors)), by_place)
    return [replace(launch, reads=[tensors[place] for place in read]) for launch, read in found]


def _describe(node: Node) -> Sequence[Launch]:
    if node.op not in OPS:
        return vector.unknown(node)
    traits = OPS[node.op].traits
    if node.operands and not node.operands[0].type.size and (node.op in BY_OP or Trait.MOVEMENT not in traits):
        return movement.fill(node)  # as a sum over nothing does
    if node.op in BY_OP:
        return BY_OP[node.op](node)
    return next((rule for trait, rule in _BY_TRAIT if trait in traits), vector.unknown)(node)
