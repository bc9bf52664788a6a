"""Follows tiny constants, such as the 1e-10 in log(power + 1e-10), to the ops that they keep from a pole.

A guard shows only on silence, which the samples may lack. So this goes by the graph: it takes all that stands beside a
guard to be 0, and asks whether the dtype holds what the values then are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import Dataflow


class _Silent(NamedTuple):
    """A value on silence: its size, the guard that gives it that, and whether the dtype failed on the way."""

    size: float
    guard: float
    is_lost: bool


class _Effect(NamedTuple):
    """What a node makes of a guard: the size of its result if that still follows from it, and whether it matters."""

    size: float | None = None
    matters: bool = False


def guarded_nodes(flow: Dataflow) -> Iterator[tuple[Node, float]]:
    """The nodes that need a guard which the dtype cannot hold, each with that guard."""
    limits = dtypes.info(flow.dtype)
    low, high = float(limits.smallest_subnormal) * tuning.HEADROOM, float(limits.max) / tuning.HEADROOM
    silent, magnitudes = {}, _magnitudes(flow)
    for _, value, data in flow.constants():
        # A bias that happens to be tiny holds many numbers, and a guard one.
        if data.size and 0 < (size := abs(float(data.flat[0]))) < float(limits.tiny) and (data == data.flat[0]).all():
            silent[value] = _Silent(size, size, size < low)

    def small_operands(node: Node) -> list[Value]:
        """What stands beside a guard matters down to the guard's size."""
        return [value for value in flow.floats_read(node) if value in silent or value in magnitudes]

    def way_back(node: Node) -> list[Value]:
        return small_operands(node) if node.output in silent or magnitudes.get(node.output) else []

    for node in flow.reads:
        yield from ((node, guard) for guard in _lost_inside(flow, node))
        operands = [silent.get(value) for value in flow.floats_read(node)]
        if not (read := [each for each in operands if each]):
            continue
        rule = _EFFECTS.get(node)
        effect = rule(node, [each.size if each else None for each in operands]) if rule else _Effect()
        # Of two guards in one sum the larger decides.
        deciding = max(read, key=lambda each: (each.size == effect.size, each.is_lost, each.size))
        size = effect.size or deciding.size
        is_lost = deciding.is_lost or not low <= size <= high
        if (effect.matters and is_lost) or max(size, deciding.size) > high:
            way = flow.behind(small_operands(node), way_back)
            yield from ((each, deciding.guard) for each in (node, *filter(None, map(flow.makers.get, way))))
        if effect.size:
            silent |= dict.fromkeys(flow.gives[node], _Silent(size, deciding.guard, is_lost))


def _lost_inside(flow: Dataflow, node: Node) -> set[float]:
    """The guards in a fused op, unless it computes in float32 there even when it is narrowed."""
    if node.decomposition is None or node not in flow.narrowed:
        return set()
    guards = {guard for _, guard in guarded_nodes(Dataflow(node.decomposition, flow.dtype))}
    body = flow.narrowed[node].decomposition
    assert body is not None
    wide = (data for _, _, data in Dataflow(body, flow.dtype).constants()) if guards else ()
    return guards - {float(np.abs(data).max(initial=0)) for data in wide}


# Given the size on silence of each float operand, or None where no guard comes into it.
_Sizes = list[float | None]
_EFFECTS: RuleTable[Callable[[Node, _Sizes], _Effect]] = RuleTable()


@_EFFECTS.of("Log", Trait.DISCONTINUOUS, Trait.DECOMPOSED, Trait.CONTROL)
def _depends(node: Node, sizes: _Sizes) -> _Effect:
    return _Effect(matters=True)


@_EFFECTS.of(Trait.ELEMENTWISE, Trait.MOVEMENT, Trait.REDUCTION, Trait.POOLING)
def _hands_on(node: Node, sizes: _Sizes) -> _Effect:
    return _Effect(max(filter(None, sizes)))


@_EFFECTS.of("Sqrt", "Reciprocal", "Pow")
def _raises(node: Node, sizes: _Sizes) -> _Effect:
    if sizes[0] is None or (exponent := _exponent(node)) is None:
        return _Effect(matters=sizes[0] is not None)
    with np.errstate(all="ignore"):
        size = float(np.float64(sizes[0]) ** exponent)
    # A cube root of 1e-9 is far from 0.
    return _Effect(size, exponent < 0.5)


@_EFFECTS.of("Mul")
def _multiplies(node: Node, sizes: _Sizes) -> _Effect:
    first, second = (size or _scalar(value) for size, value in zip(sizes, node.operands))
    if first is not None and second is not None:
        return _Effect(abs(first * second))
    # The huge inverse of a norm has met what the norm was taken of.
    return _Effect(size if (size := max(filter(None, sizes))) < 1 else None)


@_EFFECTS.of("Div")
def _divides(node: Node, sizes: _Sizes) -> _Effect:
    first, second = (size or _scalar(value) for size, value in zip(sizes, node.operands))
    return _Effect(first and abs(first / (second or 1)), sizes[1] is not None)


def _scalar(value: Value) -> float | None:
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def _exponent(node: Node) -> float | None:
    return _scalar(node.operands[1]) if node.op == "Pow" else {"Sqrt": 0.5, "Reciprocal": -1}[node.op]


def _magnitudes(flow: Dataflow) -> dict[Value, bool]:
    """Powers, norms and probabilities, which underflow long before what they are made of does.

    Each comes with whether it is made of other such values.
    """
    found: dict[Value, bool] = {}
    for node in flow.reads:
        read = {value for value in flow.floats_read(node) if not value.is_constant}
        if (makes := _MAKES_A_MAGNITUDE.get(node)) and makes(node):
            found |= dict.fromkeys(node.outputs, False)
        elif read and read <= found.keys() and _EFFECTS.get(node) is not _depends:
            # A product with weights, as with mel filters, gives powers again. One with a bias does not.
            is_linear = has_trait(node, Trait.MATMUL | Trait.CONVOLUTION) and len(node.operands) == 2
            found |= dict.fromkeys(node.outputs if is_linear or _EFFECTS.get(node) else (), True)
    return found


_MAKES_A_MAGNITUDE: RuleTable[Callable[[Node], bool]] = RuleTable()
_MAKES_A_MAGNITUDE.of("Abs", "Exp", "Sigmoid", "Softmax", "ReduceL1", "ReduceL2", "ReduceSumSquare")(lambda node: True)
_MAKES_A_MAGNITUDE.of("Mul")(lambda node: node.operands[0] is node.operands[1])
_MAKES_A_MAGNITUDE.of("Pow")(lambda node: _scalar(node.operands[1]) == 2)
