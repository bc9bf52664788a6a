"""Runs the candidate twice, from its inputs and from the reference's operands, and measures each matched value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.flattening import Flattened
from npulab.equiv.layers.graphs.reference import Handed, Match, Reference
from npulab.equiv.layers.masks import mask_carriers
from npulab.equiv.layers.measures import Distance, Fit, Grid
from npulab.equiv.layers.recompute import Operands, Plan, Recomputation
from npulab.equiv.layers.rows import Layer
from npulab.equiv.numeric.accuracy import output_error
from npulab.equiv.tuning import GROSS
from npulab.interp import run_node
from npulab.ir import Array, Node, dims
from npulab.ir.analysis.discontinuity import can_flip
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError

_INCOMPARABLE = Distance(unlike=1)


@dataclass(frozen=True)
class Measured:
    """A row, and the sums that fill it in. Those of several samples add up."""

    row: Layer
    added: Distance | None
    so_far: Distance
    fit: Fit
    # The matched values that its layer reads, and whether a last bit can decide a whole step in that layer.
    sources: frozenset[str] = frozenset()
    can_flip: bool = False
    # Of an output, the error on its worst sample.
    output_error: float | None = None

    def __add__(self, other: Measured) -> Measured:
        added = self.added + other.added if self.added and other.added else self.added or other.added
        row = self.row if self.row.note and (self.added or not other.added) else other.row
        worst = max((each for each in (self.output_error, other.output_error) if each is not None), default=None)
        sums = self.so_far + other.so_far, self.fit + other.fit
        return Measured(row, added, *sums, self.sources | other.sources, self.can_flip or other.can_flip, worst)

    def filled_row(self) -> Layer:
        row = self.row.measured(self.added, self.so_far, self.fit)
        return row if self.output_error is None else replace(row, error=self.output_error)


def measure(
    reference: Reference,
    candidate: Flattened,
    feeds: Mapping[str, Array],
    matches: Mapping[str, Match],
    progress: Callable[[str], None],
) -> Iterator[Measured]:
    """Call it inside `running()`."""
    runs = _Runs(reference, candidate, feeds, matches)
    for turn, name in enumerate(runs.plan.turns, 1):
        progress(f"measuring value {turn:,} of {len(matches):,}")
        if measured := runs.measured(name):
            yield measured


class _Runs:
    def __init__(
        self, reference: Reference, candidate: Flattened, feeds: Mapping[str, Array], matches: Mapping[str, Match]
    ) -> None:
        self.reference, self.candidate, self.graph, self.matches = reference, candidate, candidate.graph, matches
        self.outputs = {value.name for value in self.graph.outputs}
        self.masks = mask_carriers(self.graph, feeds, dtypes.FLOAT16)
        self.plan, self.handed = Plan(self.graph, matches), Handed(reference, feeds)
        self.free = Recomputation(self.plan, feeds)
        self.forced = Recomputation(self.plan, self.handed, self._watched)
        self.failure: str | None = None
        self.grids: dict[str, Grid] = {}
        # The nodes that made infinities of finite operands, and the values that cannot take the reference's numbers.
        self.overflowing: set[Node] = set()
        self.too_large: set[str] = set()

    def measured(self, name: str) -> Measured | None:
        whole, layer = self._from_inputs(name), self.plan.layer(name, lambda each, _: each in self.handed)
        if (measured := self._compared(name, whole, layer)) is None:
            return None
        sources = frozenset(value.name for node in layer for value in node.operands if value.name in self.matches)
        measured = replace(measured, sources=sources - {name}, can_flip=any(map(can_flip, layer)))
        if name not in self.outputs:
            return measured
        if whole is None or (expected := self._expected(name, whole)) is None:
            return replace(measured, output_error=math.inf)
        error, row = output_error(whole, expected), measured.row
        # The sums leave out the masks that both sides have, whatever their sizes.
        if self._has_mask(name) and error > tuning.LEAP * (rest := measured.so_far.relative):
            row = replace(row, note=row.note or f"its mask has another size, and the rest is {rest:.1e} off")
        return replace(measured, row=row, output_error=error)

    def _has_mask(self, name: str) -> bool:
        return name in self.masks or self.matches[name].name in self.reference.masks

    def _compared(self, name: str, whole: Array | None, layer: Sequence[Node]) -> Measured | None:
        """`whole` is the value as the run from the inputs gives it."""
        match, value = self.matches[name], self.graph.values[name]
        (node, inner), (theirs, _) = self.candidate.place(name), self.reference.flattened.place(match.name)
        row = Layer(name, node.name if node else "", node.op if node else "", value.dtype.name, inner=inner)
        row = replace(row, reference_value=match.name, reference_node=theirs and theirs.name)
        has_mask = self._has_mask(name)
        so_far = self._distance(name, whole, has_mask)
        try:
            own = self.forced.compute(name)
        except (ExecutionError, LimitError) as error:
            return Measured(replace(row, note=f"it fails: {error}"), _INCOMPARABLE, so_far, Fit())
        if (expected := self._expected(name, own)) is None:
            shapes = f"it is {dims.spell(own.shape)}, and should be {dims.spell(self.reference.shapes[match.name])}"
            return Measured(replace(row, note=shapes), _INCOMPARABLE, so_far, Fit()) if name in self.outputs else None
        self.handed.hand(name, match, own, name in self.masks)
        added, fit = (
            self._distance(name, own, has_mask),
            Fit.of(expected, own, value.dtype, has_mask, self.grids.pop(name, None)),
        )
        peak = _peak(expected, has_mask)
        if value.dtype in dtypes.FLOATS and peak > float(dtypes.info(value.dtype).max):
            self.too_large.add(name)
        if unfit := next((v for each in layer for v in each.operands if v.name in self.too_large - {name}), None):
            note = f"{unfit.dtype.name} cannot hold the reference's operand"
            return Measured(replace(row, note=note), None, so_far, fit)
        if name in self.too_large:
            row = replace(row, note=f"it reaches {peak:.3g}, which {value.dtype.name} cannot hold")
        elif added.relative > GROSS and (hidden := next((each for each in layer if each in self.overflowing), None)):
            row = replace(row, note=f"{hidden.name} gives infinity or NaN from finite operands")
        elif whole is None:
            row = replace(row, note=f"the run from the inputs fails: {self.failure}")
        is_dull = value.dtype not in dtypes.FLOATS and name not in self.outputs
        return None if is_dull and not (added.relative or so_far.relative) else Measured(row, added, so_far, fit)

    def _from_inputs(self, name: str) -> Array | None:
        if self.failure is None:
            try:
                return self.free.compute(name)
            except (ExecutionError, LimitError) as error:
                self.failure = str(error)
        return None

    def _expected(self, name: str, array: Array) -> Array | None:
        """An output must have its axes in the reference's order."""
        match = self.matches[name]
        ours, theirs = (
            [size for size in shape if size != 1] for shape in (array.shape, self.reference.shapes[match.name])
        )
        is_turned = name in self.outputs and len(ours) == len(theirs) and ours != theirs
        return None if is_turned else match.array(self.reference, array.shape)

    def _distance(self, name: str, array: Array | None, has_mask: bool) -> Distance:
        if array is None or (expected := self._expected(name, array)) is None:
            return _INCOMPARABLE
        if expected.dtype in dtypes.FLOATS or expected.dtype in dtypes.INTEGERS - dtypes.INDICES:
            return Distance.of(expected, array, has_mask)
        return Distance.of_labels(expected, array)

    def _watched(self, node: Node, operands: Operands) -> Sequence[Array]:
        results = run_node(node, operands)
        if node.op == "DequantizeLinear" and node.output.name in self.matches and (codes := operands[0]) is not None:
            limits = dtypes.info(codes.dtype)
            low, high = (
                run_node(node, [np.full(codes.shape, end, codes.dtype), *operands[1:]])[0].astype(np.float32)
                for end in (limits.min, limits.max)
            )
            step = np.abs(high - low) / (float(limits.max) - float(limits.min))
            self.grids[node.output.name] = Grid(np.minimum(low, high), np.maximum(low, high), step)
        unmasked = [array for value, array in zip(node.outputs, results) if value.name not in self.masks]
        if not _are_finite(unmasked) and _are_finite(operands):
            self.overflowing.add(node)
        return results


def _are_finite(arrays: Operands) -> bool:
    return all(array is None or array.dtype not in dtypes.FLOATS or np.isfinite(array).all() for array in arrays)


def _peak(array: Array, has_mask: bool) -> float:
    if array.dtype not in dtypes.REALS:
        return 0.0
    finite = np.isfinite(array)
    high, low = float(array.max(initial=0, where=finite)), float(array.min(initial=0, where=finite))
    return high if has_mask else max(high, -low)
