"""Follows constants that the dtype cannot hold. Where they only hide scores from a softmax, a smaller one will do.

This goes by the graph, since the samples may have no padding, and so never show a mask. All that they must show is
that a factor of a mask holds nothing but flags.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import Dataflow, Site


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
        """The dtype holds it exactly, so that kept and narrowed nodes agree on it."""
        return float(np.array(tuning.MASKS_SHARE * float(dtypes.info(dtype).max) / self.count, dtype))


class _Masked(NamedTuple):
    """What the masked elements of one value are: sums of up to `terms` constants, and at least so large."""

    terms: int
    least: float
    # The one size that they all have, where they are copies of a constant, and no input has a way into the value.
    size: float | None = None


class Masks:
    def __init__(self, flow: Dataflow, holds_flags: Callable[[Value], bool]) -> None:
        self.flow, self.holds_flags = flow, holds_flags
        self.masked: dict[Value, _Masked] = {}
        self.of: dict[Value, Mask] = {}
        # The flags by which a mask is multiplied, as in (1 - attention_mask) * -1e9.
        self.switches: set[Value] = set()
        for source, value, data in flow.constants():
            self._start(source, value, data)
        for node in flow.reads:
            self._follow(node)
        for value in self.of.keys() & {*flow.graph.outputs, *flow.needed_wide}:
            self.of[value].must_stay = True
        self.all = list(dict.fromkeys(self.of.values()))
        # From this size on, an element of the value is a masked one.
        self.masked_from = {value: masked.least / 2 for value, masked in self.masked.items()}

    def either(self, values: list[Value]) -> _Masked:
        """What a choice among the values gives. At least one of them holds a mask."""
        terms, leasts, sizes = zip(*(self.masked[value] for value in values if value in self.masked))
        is_copy = len(set(sizes)) == 1 and all(value in self.masked or value.is_constant for value in values)
        return _Masked(max(terms), min(leasts), sizes[0] if is_copy else None)

    def _start(self, source: Site, value: Value, data: Array) -> None:
        limit = float(dtypes.info(self.flow.dtype).max) / tuning.HEADROOM
        if -limit <= data.min(initial=0) <= data.max(initial=0) <= limit:
            return
        sizes = np.abs(data[np.isfinite(data)])
        if (huge := sizes[sizes > limit]).size:
            least, largest = float(huge.min()), float(huge.max())
            self.of[value] = Mask([source], largest, [source] if isinstance(source, Node) else [], [value])
            self.masked[value] = _Masked(1, least, least if least == largest else None)

    def _follow(self, node: Node) -> None:
        operands = self.flow.floats_read(node)
        if not (read := [value for value in operands if value in self.of]):
            return
        mask, rule = self._joined(read), _RULES.get(node)
        mask.nodes.append(node)
        results = rule(self, node, operands) if rule else None
        mask.must_stay |= results is None
        for value, masked in (results or {}).items():
            self.masked[value], self.of[value] = masked, mask
            mask.values.append(value)
            mask.count = max(mask.count, masked.terms)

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


# Given a node's float operands, the results that hold a mask. None where the size of the mask matters to the node.
_Results = dict[Value, _Masked] | None
_RULES: RuleTable[Callable[[Masks, Node, list[Value]], _Results]] = RuleTable()


@_RULES.of("Softmax", "Exp", "Sigmoid")
def _absorbs(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    return {}


@_RULES.of(Trait.DECOMPOSED)
def _attends(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    assert node.decomposition is not None
    inner = (each for each in node.decomposition.walk() if has_trait(each, Trait.NORMALIZATION))
    return {} if _absorbs in map(_RULES.get, inner) else None


@_RULES.of("Where", "Cast", "Neg", "ReduceMax", "ReduceMin", Trait.MOVEMENT, Trait.VIEW)
def _chooses(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    return dict.fromkeys(masks.flow.gives[node], masks.either(operands))


@_RULES.of("LogSoftmax")
def _shifts(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    return {node.output: masks.either(operands)._replace(size=None)}


@_RULES.of("Max", "Min", "Clip")
def _bounds(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    return None if _are_scalars(masks, operands) else _chooses(masks, node, operands)


@_RULES.of("Add", "Sub", "Sum")
def _sums(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    terms = sum(masks.masked[value].terms for value in operands if value in masks.masked)
    return None if _are_scalars(masks, operands) else {node.output: _Masked(terms, masks.either(operands).least)}


@_RULES.of("Mul")
def _multiplies(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    mask, factor = operands if operands[0] in masks.masked else operands[::-1]
    if factor not in masks.masked and masks.holds_flags(factor):
        masks.switches.add(factor)
        return {node.output: masks.masked[mask]}
    return _scaled(masks, node, mask, factor, 1)


@_RULES.of("Div")
def _divides(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    return _scaled(masks, node, operands[0], operands[1], -1)


@_RULES.of("Equal")
def _compares(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    """A mask may be looked for in what was made of it. A number that is looked for elsewhere is a sentinel."""
    is_plain = any(value.is_constant and value not in masks.masked for value in operands)
    return {} if is_plain or masks.either(operands).size else None


@_RULES.of("If")
def _branches(masks: Masks, node: Node, operands: list[Value]) -> _Results:
    ways = zip(node.outputs, *(map(masks.flow.source, body.outputs) for body in node.subgraphs.values()))
    return {result: masks.either(given) for result, *given in ways if not masks.masked.keys().isdisjoint(given)}


def _scaled(masks: Masks, node: Node, mask: Value, factor: Value, power: int) -> _Results:
    if factor in masks.masked or factor.data is None or factor.data.size != 1 or not factor.data.any():
        return None
    scale, (terms, least, _) = abs(factor.data.item()) ** power, masks.masked[mask]
    return {node.output: _Masked(terms, least * scale)} if tuning.LEAST_MASK_SCALE <= scale <= 1 else None


def _are_scalars(masks: Masks, operands: list[Value]) -> bool:
    """One number that is added to every element, or that bounds them, hides none."""
    return all(value.data is not None and value.data.size == 1 for value in operands if value in masks.masked)
