"""Judges each dumped tensor by recomputing it from the nearest dumped operands."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npulab.equiv.inputs.settings import Settings
from npulab.equiv.layers.dumps.band import Judgement, against_noise
from npulab.equiv.layers.dumps.device import Device
from npulab.equiv.layers.dumps.rounding import as_precision, coarsest
from npulab.equiv.layers.dumps.tensors import Dumped, is_reshaped
from npulab.equiv.layers.dumps.verdict import FAULTS, DumpVerdict
from npulab.equiv.layers.dumps.widening import widened_from
from npulab.equiv.layers.dumps.wrong import spell_wrong, worst_element
from npulab.equiv.layers.measures import Distance, Fit, flat
from npulab.equiv.layers.rows import Layer, Layers, counted, listed
from npulab.equiv.levels.holders import spelled_out
from npulab.equiv.tuning import GROSS
from npulab.equiv.verdict import Coverage, Difference, Location
from npulab.interp import running
from npulab.ir import Array, DType, Graph, Node, dims, verify
from npulab.ir.analysis.labels import untied
from npulab.ir.analysis.weights import require_weights
from npulab.ir.core import dtypes
from npulab.ir.formats.dump import DumpFiles
from npulab.support.errors import ExecutionError, InputError, LimitError
from npulab.support.files import PathLike


def check_dump(
    graph: Graph,
    tensors: Mapping[str, Any] | PathLike,
    inputs: Mapping[str, Any] | None = None,
    *,
    precision: Any = None,
    progress: Callable[[str], None] | None = None,
) -> DumpVerdict:
    """Test whether a device computed the graph, from the tensors that it dumped. No tolerance is needed.

    `tensors` maps names of values, inputs too, to arrays; or is the path of an .npz or .safetensors file, or of a
    folder of .npy files. `inputs` gives the inputs that it lacks. `precision` is the dtype that the device computes
    in, where the dump's own dtypes do not tell. `progress` is called with a line for each tensor.
    """
    verify(graph)
    require_weights(graph, "a check")
    source = DumpFiles(tensors) if isinstance(tensors, str | os.PathLike) else tensors
    if not isinstance(source, Mapping):
        raise InputError(f"a dump is a path, or maps names of values to arrays; it is not a {type(source).__name__}")
    (feeds,) = Settings(inputs=[inputs or {}]).samples(untied(graph))
    with running():
        judge = _Judge(graph, Dumped(graph, source, feeds), as_precision(precision))
        for turn, name in enumerate(judge.device.plan.turns, 1):
            if progress:
                progress(f"tensor {turn:,} of {len(judge.device.plan.turns):,}")
            judge.rows.append(judge.row(name))
        return judge.verdict()


@dataclass(frozen=True)
class _Fault:
    location: Location
    difference: Difference
    suspects: tuple[str, ...]


class _Judge:
    def __init__(self, graph: Graph, dumped: Dumped, precision: DType | None) -> None:
        self.graph, self.dumped = graph, dumped
        self._nodes = {node.name: node for node in graph.nodes}
        spelled = spelled_out(graph)
        # A constant that only a fused kernel held is no value of the graph once that is spelled out.
        for name in dumped.keys() - spelled.values.keys():
            dumped.discard(name)
        self.widened = None if precision else widened_from(spelled, dumped)
        if rounded := (precision, dumped.keys() - dumped.inputs.keys()) if precision else self.widened:
            dumped.round_to(*rounded)
        self.device = Device(spelled, dumped)
        self.rows = Layers()
        self.faults: list[_Fault] = []
        # The nodes behind right tensors; and those behind wrong ones, each with the first that it led to.
        self.vouched: set[Node] = set()
        self.doubted: dict[Node, str] = {}

    def row(self, name: str) -> Layer:
        node, layer = self.graph.producers.get(name), self.device.layer(name)
        row = Layer(name, node.name if node else "", node.op if node else "", self.dumped.dtypes[name].name)
        if lack := self.device.lack(layer):
            return replace(row, verdict="unjudged", note=lack)
        try:
            expected = self.device.expected(name)
        except (ExecutionError, LimitError) as error:
            return replace(row, verdict="unjudged", note=f"its operands are rejected: {error}")
        array = self.dumped.stored(name)
        if _is_encoded(array, expected):
            self.dumped.discard(name)
            return replace(row, verdict="unjudged", note=f"it is a float, but the dump has {array.dtype}; decode it")
        if not is_reshaped(array, expected.shape):
            return self._of_another_shape(row, layer, expected, array)
        self.dumped.shapes[name], array = expected.shape, array.reshape(expected.shape)

        has_mask, stored = name in self.device.masks, self.dumped.dtypes[name]
        dtype = coarsest(
            [stored, self.graph.values[name].dtype, *(self.device.precisions[each] for each in layer[-1:])]
        )
        if expected.dtype not in dtypes.FLOATS and stored in dtypes.REALS:  # whole numbers, stored as floats
            expected = expected.astype(stored).astype(expected.dtype)
        others = self.device.perturbed(name, expected.shape)
        judgement = against_noise(
            expected, array, dtype, others, self.device.masked_in(name), self.device.can_flip(name)
        )

        whole, fit = self.device.from_inputs(name), Fit.of(expected, array, stored, has_mask)
        so_far = Distance.of(whole, array, has_mask) if whole is not None and whole.shape == array.shape else None
        row = row.measured(Distance.of(expected, array, has_mask), so_far, fit)
        if judgement.places.size:
            return self._wrong(row, layer, self._difference(row, layer, expected, array, judgement))
        if not judgement.is_sharp:
            return replace(row, verdict="drowned", note="rounding alone could make most of it anything")
        if expected.size and np.isnan(expected).all():
            return replace(row, verdict="drowned", note="its operands make it NaN throughout")
        self.vouched.update(layer)
        return replace(row, verdict="ok")

    def _of_another_shape(self, row: Layer, layer: Sequence[Node], expected: Array, array: Array) -> Layer:
        shapes = f"it is {dims.spell(array.shape)} in the dump, and should be {dims.spell(expected.shape)}"
        is_computed = not all(value.type.is_static for node in layer for value in node.outputs)
        if is_computed and any(other.shape != expected.shape for other in self.device.perturbed(row.value)):
            return replace(row, verdict="drowned", note=f"{shapes}, but rounding decides that")
        self.dumped.discard(row.value)
        is_channels_last = expected.ndim > 3 and array.shape == expected.transpose(0, *range(2, expected.ndim), 1).shape
        if is_channels_last or (array.ndim != expected.ndim and array.size >= expected.size):
            return replace(row, verdict="unjudged", note=f"{shapes}; convert it from the device's layout")
        return self._wrong(row, layer, Difference("signature", shapes, row.value))

    def _difference(
        self, row: Layer, layer: Sequence[Node], expected: Array, array: Array, judgement: Judgement
    ) -> Difference:
        difference = worst_element("value", row.value, expected, array, judgement.places, judgement.bands)
        if node := self._overflowing(layer, row):
            size, narrow = self.device.too_large[node], self.device.precisions[node]
            detail = f"{difference.detail}; {node.name} reaches {size:.3g}, which {narrow.name} cannot hold"
            return replace(difference, kind="overflow", detail=detail)
        return difference

    def _overflowing(self, layer: Sequence[Node], row: Layer) -> Node | None:
        """A kernel may be wider inside than its dump, so a large inner value explains only a gross error."""
        return self.device.overflowing(layer if (row.added or 0) > GROSS else layer[-1:] if row.saturated else ())

    def _wrong(self, row: Layer, layer: Sequence[Node], difference: Difference) -> Layer:
        """A tensor that shares an undumped operand with a wrong one may only be showing the same fault again."""
        computing = [node for node in layer if not self._is_plainly_right(node)]
        if first := next((self.doubted[node] for node in computing if node in self.doubted), None):
            row = replace(row, verdict="follows", note=f"it shares undumped operands with {first}")
        else:
            verdict = "overflow" if difference.kind == "overflow" else "different"
            row = replace(row, verdict=verdict, note=difference.detail)
            unvouched = [node for node in computing if node not in self.vouched]
            location = Location(row.node or row.value, row.op, row.value, difference=difference)
            if overflowing := self._overflowing(layer, row):
                unvouched, node = [], self._holder(overflowing)
                location = replace(location, node=node.name, op=node.op, value=node.output.name)
            others = dict.fromkeys(name for each in unvouched if (name := self._holder(each).name) != location.node)
            self.faults.append(_Fault(location, difference, (*others, location.node)))
        self.doubted = dict.fromkeys(computing, first or row.value) | self.doubted
        return row

    def _holder(self, node: Node) -> Node:
        """The user's own node, of which this one may be a spelled-out part."""
        names = (node.name, node.origin and node.origin.node)
        return next((self._nodes[name] for name in names if name in self._nodes), node)

    def _is_plainly_right(self, node: Node) -> bool:
        """Masks and arithmetic on shapes, which every layer shares."""
        return all(value.name in self.device.exact for value in node.outputs) and (
            node in self.vouched or all(value.elements is not None for value in node.outputs)
        )

    def verdict(self) -> DumpVerdict:
        rows, naming = self.rows, self.dumped.naming
        error = max((row.added or 0 for row in rows if row.verdict in ("ok", *FAULTS)), default=0.0)
        right = [row for row in rows if row.verdict == "ok" and row.node and row.low is not None]
        verdict = DumpVerdict("inconclusive", "", error=error, notes=self._notes(), coverage=Coverage(inputs=1))
        verdict = replace(verdict, layers=rows, unmatched=tuple(naming.unmatched))
        if self.faults:
            location, difference = self.faults[0].location, self.faults[0].difference
            verdict = replace(verdict, status="different", reason=spell_wrong(difference), difference=difference)
            feeds = {name: self.dumped[name].astype(self.graph.values[name].dtype) for name in self.dumped.inputs}
            return replace(verdict, location=location, suspects=self.faults[0].suspects, counterexample=feeds or None)
        outputs = {value.name for value in self.graph.outputs}
        doubts = [r for r in rows if r.verdict == "unjudged" or (r.verdict == "drowned" and r.value in outputs)]
        if doubts := doubts or ([] if right else [row for row in rows if row.verdict != "ok"]):
            more = f", nor could {len(doubts) - 1:,} more" * (len(doubts) > 1)
            return replace(verdict, reason=f"{doubts[0].value} could not be judged{more}: {doubts[0].note}")
        if naming.unmatched and (self._absent or not right):
            missed = f"the output {self._absent[0]} is not in the dump, and " if self._absent else ""
            return replace(verdict, reason=f"{missed}no value goes by {listed(naming.unmatched, 2)}")
        if not right:
            return replace(verdict, reason="no number in the dump is the result of one of the graph's nodes")
        kinds = " and ".join(sorted({row.dtype for row in right if "float" in row.dtype}))
        reason = f"{kinds} rounding explains" if kinds else "nothing is wrong in"
        return replace(verdict, status="equivalent", reason=f"{reason} {counted(len(right), 'tensor')}")

    def _notes(self) -> tuple[str, ...]:
        notes = []
        if self.widened:
            narrow, count = self.widened[0].name, counted(len(self.widened[1]), "wider tensor")
            notes.append(f"{count} held only {narrow} numbers, and counted as {narrow}")
        if repeated := self.dumped.naming.repeated:
            notes.append(f"only the first dump of a value is judged, and not {listed(repeated, 2)}")
        if self.rows and self._absent:
            notes.append(f"the dump does not reach the output {listed(self._absent)}")
        return tuple(notes)

    @property
    def _absent(self) -> list[str]:
        return [value.name for value in self.graph.outputs if value.name not in self.dumped.dtypes]


def _is_encoded(array: Array, expected: Array) -> bool:
    """Whether a float was dumped as codes or bits. A mask or a count may be stored as integers."""
    if expected.dtype not in dtypes.REALS or array.dtype in dtypes.REALS:
        return False
    return not np.array_equal(flat(array), flat(expected))
