"""Says what a node launches: by its op's own rule, by its traits, or by its decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npulab.hw_model.memo import Memo, signature
from npulab.hw_model.workloads import cube, movement, vector
from npulab.hw_model.workloads.launch import DESCRIBERS, Launch, describes
from npulab.ir import Node, Trait
from npulab.ir.core.definition import has_trait, is_opaque

# In this order, for the ops that have two of these traits.
describes(Trait.MATMUL)(cube.matmul)
describes(Trait.CONVOLUTION)(cube.convolution)
describes(Trait.ELEMENTWISE)(vector.elementwise)
describes(Trait.NORMALIZATION)(vector.normalization)
describes(Trait.REDUCTION)(vector.reduction)
describes(Trait.POOLING)(vector.pooling)
describes(Trait.FILL)(movement.fill)
describes(Trait.MOVEMENT)(movement.copy)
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
    only_copies = has_trait(node, Trait.MOVEMENT) and node.op not in DESCRIBERS.by_op
    if node.operands and not node.operands[0].type.size and not (only_copies or node.decomposition or is_opaque(node)):
        return movement.fill(node)  # as a sum over nothing does
    return (DESCRIBERS.get(node) or vector.unknown)(node)
