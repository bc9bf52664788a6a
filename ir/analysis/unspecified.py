"""The operands on which ONNX does not say what an op gives, so that right runtimes differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from npulab.ir.analysis.discontinuity import can_flip
from npulab.ir.core import dtypes
from npulab.ir.core.definition import Trait
from npulab.ir.core.dtypes import Array
from npulab.ir.core.graph import Node
from npulab.ir.core.rule_table import RuleTable

Arrays: TypeAlias = Sequence[Array]

# A rule gets the operands that are present, and names what is left open on them.
UNSPECIFIED: RuleTable[Callable[[Node, Arrays], str | None]] = RuleTable()


def why_unspecified(node: Node, operands: Sequence[Array | None]) -> str | None:
    rule = UNSPECIFIED.get(node)
    matter = rule and rule(node, [array for array in operands if array is not None])
    return matter and f"ONNX leaves open {matter}, as in {node.name}"


@UNSPECIFIED.of(Trait.DISCONTINUOUS, Trait.CONTROL)
def _ranks_or_rounds(node: Node, operands: Arrays) -> str | None:
    """A comparison with NaN is simply false."""
    is_test = all(value.dtype == dtypes.BOOL for value in node.outputs)
    has_nan = not is_test and any(array.dtype in dtypes.FLOATS and np.isnan(array).any() for array in operands)
    return "how NaN is ranked or quantized" if has_nan and can_flip(node) else None


@UNSPECIFIED.of("Floor", "Ceil", "Round", "Mod")
def _hands_nan_on(node: Node, operands: Arrays) -> None:
    return None


@UNSPECIFIED.of("TopK")
def _top_k(node: Node, operands: Arrays) -> str | None:
    is_unordered = not node.attrs["sorted"] and operands[1].item() > 1
    return "the order of an unsorted TopK" if is_unordered else _ranks_or_rounds(node, operands)


@UNSPECIFIED.of("Cast")
def _cast(node: Node, operands: Arrays) -> str | None:
    if operands[0].dtype not in dtypes.FLOATS or node.output.dtype not in dtypes.INTEGERS:
        return None
    limits, whole = dtypes.info(node.output.dtype), np.trunc(operands[0].astype(np.float64))
    fits = ((whole >= limits.min) & (whole < limits.max + 1)).all()
    return None if fits else "the cast of a float that the integer type cannot hold"


@UNSPECIFIED.of("ReduceMean", "GlobalAveragePool")
def _mean(node: Node, operands: Arrays) -> str | None:
    return None if operands[0].size else "the mean of nothing"


@UNSPECIFIED.of("ScatterElements")
def _scatter_elements(node: Node, operands: Arrays) -> str | None:
    (x, indices, updates), axis = operands, node.attrs["axis"]
    places = np.indices(indices.shape)
    places[axis] = indices
    return _clash(list(places), x.shape, updates) if node.attrs["reduction"] == "none" else None


@UNSPECIFIED.of("ScatterND")
def _scatter_nd(node: Node, operands: Arrays) -> str | None:
    x, indices, updates = operands
    places = list(np.moveaxis(indices, -1, 0))
    return _clash(places, x.shape[: len(places)], updates) if node.attrs["reduction"] == "none" else None


@UNSPECIFIED.of("MaxUnpool")
def _max_unpool(node: Node, operands: Arrays) -> str | None:
    x, indices = operands[:2]
    return _clash([indices], (int(indices.max(initial=0)) + 1,), x)


def _clash(places: Arrays, shape: tuple[int, ...], updates: Array) -> str | None:
    """Whether two unequal updates go to one place."""
    if not (places and updates.size):
        return None
    flat = np.ravel_multi_index(tuple(places), shape, mode="wrap").ravel()
    _, first, group = np.unique(flat, return_index=True, return_inverse=True)
    rows = updates.reshape(flat.size, -1)
    return None if np.array_equal(rows, rows[first[group]], True) else "which of two updates to one place counts"
