"""Judges one dumped tensor, by recomputing it from the nearest dumped operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv.layers.dumps.layouts import is_encoded, layout_of
from npulab.equiv.layers.dumps.tensors import is_reshaped
from npulab.equiv.layers.measures import Distance, Fit
from npulab.equiv.layers.noise.band import against_noise
from npulab.equiv.layers.noise.simulation import Recomputed, Simulation
from npulab.equiv.layers.noise.wrong import worst_element
from npulab.equiv.layers.rows import Layer
from npulab.equiv.tuning import GROSS
from npulab.equiv.verdict import Difference
from npulab.ir import Array, DType, Graph, Node, dims
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError

_CONVERT = "convert it from the device's layout"


@dataclass(frozen=True)
class Judged:
    """One tensor on its own. It holds no array."""

    row: Layer
    # The nodes that it was recomputed through, and those of them whose results no device rounds.
    nodes: Sequence[Node] = ()
    exact_nodes: frozenset[Node] = frozenset()
    # Of a wrong tensor; and the node whose overflow explains it.
    difference: Difference | None = None
    overflowing: Node | None = None
    # Whether some of its elements may be far from the truth, and no test could tell.
    is_unverified: bool = False


def judge_tensor(graph: Graph, simulation: Simulation, name: str) -> Judged:
    """It also tells the simulation whether the tensor can serve as an operand."""
    node, stored = graph.producers.get(name), simulation.observed.dtypes[name]
    row = Layer(name, node.name if node else "", node.op if node else "", stored.name)
    if obstacle := simulation.obstacle(name):
        return _unjudged(row, obstacle)
    try:
        nearest = simulation.recompute(name)
    except (ExecutionError, LimitError) as error:
        return _unjudged(row, f"its operands are rejected: {error}")
    array, expected = simulation.observed.read(name), nearest.exact
    if is_encoded(array, expected):
        simulation.ignore(name)
        return _unjudged(row, f"it is a float, but the dump has {array.dtype}; decode it")
    if not is_reshaped(array, expected.shape):
        judged = _of_another_shape(row, nearest, array)
        simulation.use(name, array.shape, False) if judged.is_unverified else simulation.ignore(name)
        return judged

    array, whole, has_mask = array.reshape(expected.shape), simulation.from_inputs(name), nearest.rounding.masked_in
    so_far = Distance.of(whole, array, bool(has_mask)) if whole is not None and whole.shape == array.shape else None
    judged = _by_its_numbers(row.measured(None, so_far, None), nearest, array, stored)
    if judged.difference and (layout := layout_of(array, expected)):
        simulation.ignore(name)
        return _unjudged(row, f"{layout}; {_CONVERT}")
    if judged.row.verdict == "ok":
        judged = _past_unverified_operands(judged, simulation, array, stored)
    simulation.use(name, array.shape, not judged.is_unverified)
    return judged


def _unjudged(row: Layer, note: str) -> Judged:
    return Judged(replace(row, verdict="unjudged", note=note))


def _drowned(row: Layer, note: str) -> Judged:
    return Judged(replace(row, verdict="drowned", note=note), is_unverified=True)


def _past_unverified_operands(judged: Judged, simulation: Simulation, array: Array, stored: DType) -> Judged:
    """To follow from an operand that may be anything proves nothing, so it must pass as if that were not dumped."""
    lost = "rounding alone could make an operand anything, and so most of this"
    try:
        further = simulation.recompute_from_verified(judged.row.value)
    except (ExecutionError, LimitError):
        return _drowned(judged.row, lost)
    if further is None:
        return judged
    if further.exact.shape != array.shape:
        return _drowned(judged.row, lost)
    again = _by_its_numbers(judged.row, further, array, stored)
    return _drowned(replace(judged.row, band=again.row.band), lost) if again.row.verdict == "drowned" else again


def _of_another_shape(row: Layer, recomputed: Recomputed, array: Array) -> Judged:
    expected = recomputed.exact
    shapes = f"it is {dims.spell(array.shape)} in the dump, and should be {dims.spell(expected.shape)}"
    if recomputed.has_noisy_shape(expected.shape):
        return _drowned(row, f"{shapes}, but rounding decides that")
    if layout := layout_of(array, expected):
        return _unjudged(row, f"{shapes}: {layout}; {_CONVERT}")
    row = replace(row, verdict="different", note=shapes)
    return Judged(row, recomputed.nodes, recomputed.exact_nodes, Difference("signature", shapes, row.value))


def _by_its_numbers(row: Layer, recomputed: Recomputed, array: Array, stored: DType) -> Judged:
    expected, has_mask = recomputed.exact, recomputed.rounding.masked_in is not None
    if expected.dtype not in dtypes.FLOATS and stored in dtypes.REALS:  # whole numbers, stored as floats
        expected = expected.astype(stored).astype(expected.dtype)
    test = against_noise(expected, array, recomputed.rounding, recomputed.noisy_alike())
    row = row.measured(Distance.of(expected, array, has_mask), None, Fit.of(expected, array, stored, has_mask))
    row = replace(row, band=test.relative_band)
    if test.places.size and recomputed.unspecified:
        return _unjudged(row, recomputed.unspecified)
    if test.places.size:
        return _wrong(row, recomputed, worst_element("value", row.value, expected, array, test.places, test.bands))
    if test.is_drowned:
        return _drowned(row, "rounding alone could hide a gross fault in it")
    if expected.size and np.isnan(expected).all():
        return _drowned(row, "its operands make it NaN throughout")
    return Judged(replace(row, verdict="ok"), recomputed.nodes, recomputed.exact_nodes, is_unverified=test.has_strays)


def _wrong(row: Layer, recomputed: Recomputed, difference: Difference) -> Judged:
    # A kernel may be wider inside than its dump, so a large inner value explains only a gross error.
    nodes = recomputed.nodes if (row.added or 0) > GROSS else recomputed.nodes[-1:] if row.saturated else ()
    if overflow := next((each for each in recomputed.overflows if each.node in nodes), None):
        cause = f"{overflow.node.name} reaches {overflow.size:.3g}, which {overflow.dtype.name} cannot hold"
        difference = replace(difference, kind="overflow", detail=f"{difference.detail}; {cause}")
    row = replace(row, verdict="overflow" if difference.kind == "overflow" else "different", note=difference.detail)
    return Judged(row, recomputed.nodes, recomputed.exact_nodes, difference, overflow.node if overflow else None)
