"""Tells a mask's huge negative numbers, which each tool narrows in a way of its own, from an overflow."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from npulab.equiv.layers import tuning
from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.core import dtypes

_HANDS_ON = Trait.ELEMENTWISE | Trait.MOVEMENT | Trait.FILL | Trait.CONTROL


def masks_begin(dtype: DType) -> float:
    """A number at or below this is a mask to the dtype, also after a few sums."""
    return float(dtypes.info(dtype).min) / 2


def mask_carriers(graph: Graph, feeds: Mapping[str, Array], dtype: DType) -> set[str]:
    """The values into which a constant or an input brings, element for element, a number at or past the dtype's end."""
    end = masks_begin(dtype)

    def is_mask(array: object) -> bool:
        return isinstance(array, np.ndarray) and array.dtype in dtypes.REALS and float(array.min(initial=0)) <= end

    def holds_a_mask(node: Node) -> bool:
        inner = (value.data for body in node.subgraphs.values() for value in body.constants.values())
        return any(map(is_mask, (*node.attrs.values(), *inner)))

    def brings_a_mask(node: Node) -> bool:
        """A lower bound raises numbers, and so brings in none that was not there."""
        operands = node.operands[:1] if node.op == "Clip" else node.operands
        return (all if node.op == "Max" else any)(value.name in carriers for value in operands)

    sources = {**{name: value.data for name, value in graph.constants.items()}, **feeds}
    carriers = {name for name, array in sources.items() if is_mask(array)}
    for node in graph.nodes:
        if has_trait(node, _HANDS_ON) and (holds_a_mask(node) or brings_a_mask(node)):
            carriers.update(value.name for value in node.outputs if value.dtype in dtypes.REALS)
    return carriers


def masked_in_both(reference: Array, other: Array, dtype: DType = dtypes.FLOAT16) -> Array:
    """Where the reference has a mask that the dtype can hardly hold, and the other a number that does as well."""
    return np.asarray((reference <= masks_begin(dtype)) & (other <= tuning.MASKED))
