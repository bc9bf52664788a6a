"""Follows constants that the dtype cannot hold. Where they only hide scores from a softmax, a smaller one will do.

This goes by the graph and not by the samples, which may have no padding, and so never show a mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import FLOAT32
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import Dataflow, Site

# These give the same for any hugely negative number.
_ABSORBING = ("Softmax", "LogSoftmax", "Exp", "Sigmoid", "Equal")
_CHOOSING = ("Where", "Cast", "Neg", "Trilu", "ReduceMax", "ReduceMin")
_BOUNDING = ("Max", "Min", "Clip")
_SUMMING = ("Add", "Sub", "Sum")


@dataclass(eq=False)
class Mask:
    """Huge constants that meet, and all that they reach."""

    # The constants, and the nodes that fill a tensor with one.
    sources: list[Site]
    largest: float
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    # The most of them that one sum holds.
    count: int = 1
    # Whether their size matters to some reader, so that none can be made smaller.
    must_stay: bool = False

    def stand_in(self, dtype: dtypes.DType) -> float:
        return tuning.MASKS_SHARE * float(dtypes.info(dtype).max) / self.count


class _Masked(NamedTuple):
    """What the masked elements of one value are: sums of up to `terms` constants, and at least so large."""

    terms: int
    least: float


class Masks:
    def __init__(self, flow: Dataflow, is_indicator: Callable[[Value], bool]) -> None:
        self._flow, self._is_indicator = flow, is_indicator
        self._limit = float(dtypes.info(flow.dtype).max) / tuning.HEADROOM
        self._masked: dict[Value, _Masked] = {}
        self.of: dict[Value, Mask] = {}
        for value in flow.readers:
            self._start(value, value, value.data)
        for node in flow.nodes:
            if node.op == "ConstantOfShape":
                self._start(node, node.output, node.attrs["value"])
            elif node in flow.reads:
                self._follow(node)
        for value in self.of.keys() & {*flow.graph.outputs, *flow.needed_wide}:
            self.of[value].must_stay = True
        self.all = list(dict.fromkeys(self.of.values()))
        # From this size on, an element of the value is a masked one.
        self.masked_from = {value: masked.least / 2 for value, masked in self._masked.items()}

    def _start(self, source: Site, value: Value, data: Array | None) -> None:
        if (
            data is None
            or data.dtype != FLOAT32
            or -self._limit <= data.min(initial=0) <= data.max(initial=0) <= self._limit
        ):
            return
        sizes = np.abs(data[np.isfinite(data)])
        if (huge := sizes[sizes > self._limit]).size:
            self.of[value] = Mask([source], float(huge.max()), [source] if isinstance(source, Node) else [], [value])
            self._masked[value] = _Masked(1, float(huge.min()))

    def _follow(self, node: Node) -> None:
        read = [value for value in self._flow.floats_read(node) if value in self.of]
        if not read:
            return
        mask = self._joined(read)
        mask.nodes.append(node)
        inner = node.decomposition.walk() if node.decomposition else ()
        if node.op in _ABSORBING or any(each.op in ("Softmax", "LogSoftmax") for each in inner):
            return
        if node.op == "If":
            ways = zip(node.outputs, *(body.outputs for body in node.subgraphs.values()))
            handed = {result: [v for v in map(self._flow.source, given) if v in self.of] for result, *given in ways}
            results = {result: self._either(given) for result, given in handed.items() if given}
        elif masked := self._through(node, read):
            results = dict.fromkeys(self._flow.gives[node], masked)
        else:
            mask.must_stay = True
            return
        for value, masked in results.items():
            self._masked[value], self.of[value] = masked, mask
            mask.values.append(value)
            mask.count = max(mask.count, masked.terms)

    def _through(self, node: Node, read: list[Value]) -> _Masked | None:
        """The masked elements of the node's result, if the node hands a mask on."""
        either = self._either(read)
        if node.op in _CHOOSING or has_trait(node, Trait.MOVEMENT | Trait.VIEW):
            return either
        if node.op in ("Mul", "Div") and len(read) == 1:
            first, second = self._flow.floats_read(node)
            other = second if first in read else first
            if node.op == "Mul" and self._is_indicator(other):
                return either
            if (
                other.data is not None
                and other.data.size == 1
                and other.data.any()
                and (node.op == "Mul" or first in read)
            ):
                scale = abs(other.data.item()) ** (1 if node.op == "Mul" else -1)
                return either._replace(least=either.least * scale) if tuning.LEAST_MASK_SCALE <= scale <= 1 else None
        # One number that is added to every element, or that bounds them, hides none.
        if all(value.data is not None and value.data.size == 1 for value in read):
            return None
        if node.op in _SUMMING:
            return either._replace(terms=sum(self._masked[value].terms for value in read))
        return either if node.op in _BOUNDING else None

    def _either(self, values: list[Value]) -> _Masked:
        counts, sizes = zip(*(self._masked[value] for value in values))
        return _Masked(max(counts), min(sizes))

    def _joined(self, values: list[Value]) -> Mask:
        mask, *others = dict.fromkeys(self.of[value] for value in values)
        for other in others:
            mask.sources += other.sources
            mask.nodes += other.nodes
            mask.values += other.values
            mask.largest, mask.count = max(mask.largest, other.largest), max(mask.count, other.count)
            mask.must_stay |= other.must_stay
            self.of |= dict.fromkeys(other.values, mask)
        return mask
