"""Turns what a model does to its scores, between their scale and the softmax, into the mask of an Attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from npulab.ir import Array, DType, Graph, Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.passes.graph.matching import scalar
from npulab.passes.rewrite import Rewriter

# A score is lost in a sum with this, in float64 too.
ABSORBING = -1e30
# A score of a usual size has no weight left after a sum with this, though it is not lost.
HIDING = -1e3
_MOST_ELEMENTS = 2**26
_DEPTH = 24


class Masking(NamedTuple):
    """One step: `scores + value`, or with a fill `Where(value, scores, fill)`, whose arms may be swapped."""

    value: Value
    fill: Value | None = None
    is_swapped: bool = False
    rank: int = 0  # of the scores at this step


def is_additive(step: Masking, hidden: float) -> bool:
    """Whether adding the fill is as good as putting it in a score's place."""
    return step.fill is None or scalar(step.fill) <= hidden


def with_fills_in(dtype: DType, steps: Sequence[Masking], rw: Rewriter) -> list[Masking] | None:
    """The steps with their fills rounded, if each still absorbs a score and no two that differed have met."""
    lowest = float(dtypes.info(dtype).min)
    fills = {scalar(step.fill) for step in steps if step.fill}
    rounded = {fill: np.array(fill if fill == -math.inf else max(fill, lowest), dtype) for fill in fills}
    if len({float(each) for each in rounded.values() if float(each) <= ABSORBING}) < len(fills):
        return None
    return [step._replace(fill=step.fill and rw.constant(rounded[scalar(step.fill)])) for step in steps]


def mask_of(steps: Sequence[Masking], rw: Rewriter) -> Value:
    """What the steps add to the scores between them; or which scores they keep, if the others become minus infinity."""
    if all(scalar(step.fill) == -math.inf for step in steps):
        kept = (rw.op("Not", step.value) if step.is_swapped else step.value for step in steps)
        return reduce(partial(rw.op, "And"), kept)
    total: Any = None
    for value, fill, is_swapped, _ in steps:
        if fill is None:
            total = value if total is None else rw.op("Add", total, value)
        else:
            arms = total or rw.constant(0, fill.dtype), rw.constant(scalar(fill), fill.dtype)
            total = rw.op("Where", value, *(arms[::-1] if is_swapped else arms))
    return total  # type: ignore[no-any-return]


def seen_keys(step: Masking, hidden: float, rw: Rewriter) -> Array | None:
    """Which scores a step leaves as they are, if that is the same in every run, and it puts all others out of sight."""
    if (array := _known(step.value, rw)) is None:
        return None
    if step.fill:
        return array != step.is_swapped if scalar(step.fill) <= hidden else None
    return array == 0 if ((array == 0) | (array <= np.float32(hidden))).all() else None


def _sliced(node: Node, x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array | None:
    if steps is not None and (steps < 0).any():
        return None
    cuts = [slice(None)] * x.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        cuts[axis] = slice(starts[at], ends[at], None if steps is None else steps[at])
    return x[tuple(cuts)]


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *arrays: function(*arrays)


# The ops of which exporters make masks, in NumPy: costing a model must not start JAX.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Equal": _plain(np.equal),
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "Where": _plain(np.where),
    "And": _plain(np.logical_and),
    "Or": _plain(np.logical_or),
    "Not": _plain(np.logical_not),
    "Add": _plain(np.add),
    "Sub": _plain(np.subtract),
    "Mul": _plain(np.multiply),
    "Range": lambda node, *bounds: np.arange(*(each.item() for each in bounds)),
    "Cast": lambda node, x: x,
    "Expand": lambda node, x, shape: x,
    "ConstantOfShape": lambda node, shape: 0 if node.attrs["value"] is None else node.attrs["value"].reshape(()),
    "Transpose": lambda node, x: x.transpose(node.attrs["perm"]),
    "Trilu": lambda node, x, k=None: (np.triu if node.attrs["upper"] else np.tril)(x, 0 if k is None else k.item()),
    "Slice": _sliced,
}


def _memory(graph: Graph) -> dict[Value, Array | None]:
    return {}


def _known(value: Value, rw: Rewriter, depth: int = _DEPTH) -> Array | None:
    """A value that no input changes, though it was too large to fold."""
    if value.data is not None or not value.type.is_static or value.type.size > _MOST_ELEMENTS:
        return value.data
    if value.elements and all(isinstance(each, int | float) for each in value.elements):
        return np.array(value.elements, value.dtype).reshape(value.type.static_shape)
    memory, node = rw.once(_memory), rw.producer(value)
    if value not in memory and node and depth and (node.op in _FUNCTIONS or has_trait(node, Trait.VIEW)):
        memory[value] = _computed(node, [each and _known(each, rw, depth - 1) for each in node.inputs])
    return memory.get(value)


def _computed(node: Node, arrays: Sequence[Any]) -> Array | None:
    if any(value and array is None for value, array in zip(node.inputs, arrays)):
        return None
    shape = node.output.type.static_shape
    with np.errstate(all="ignore"):
        found = _FUNCTIONS[node.op](node, *arrays) if node.op in _FUNCTIONS else arrays[0].reshape(shape)
        if found is None or (node.op == "Range" and np.size(found) != math.prod(shape)):
            return None
        return np.broadcast_to(np.asarray(found).astype(node.output.dtype), shape)
