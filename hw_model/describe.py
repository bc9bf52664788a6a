"""Says what a node launches: by its own rule if it has one, and otherwise by its traits."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npulab.hw_model import describe_cube, describe_movement, describe_vector
from npulab.hw_model.launch import BY_OP, Describer, Launch
from npulab.hw_model.memo import Memo, signature
from npulab.ir import OPS, Node, Trait

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if _module.name.startswith("describe_"):
        importlib.import_module(f"{__package__}.{_module.name}")

_BY_TRAIT: tuple[tuple[Trait, Describer], ...] = (
    (Trait.MATMUL, describe_cube.matmul),
    (Trait.CONVOLUTION, describe_cube.convolution),
    (Trait.ELEMENTWISE, describe_vector.elementwise),
    (Trait.NORMALIZATION, describe_vector.normalization),
    (Trait.REDUCTION, describe_vector.reduction),
    (Trait.POOLING, describe_vector.pooling),
    (Trait.FILL, describe_movement.fill),
    (Trait.MOVEMENT, describe_movement.copy),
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
        return describe_vector.unknown(node)
    traits = OPS[node.op].traits
    if node.operands and not node.operands[0].type.size and (node.op in BY_OP or Trait.MOVEMENT not in traits):
        return describe_movement.fill(node)  # as a sum over nothing does
    if node.op in BY_OP:
        return BY_OP[node.op](node)
    return next((rule for trait, rule in _BY_TRAIT if trait in traits), describe_vector.unknown)(node)
