"""Reads from a pair where its inputs should be aimed: thresholds, edges, index ranges and size bounds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from npulab.equiv.pair import Pair
from npulab.equiv.terms import Step, Term
from npulab.ir import DType, Graph, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.ops.control import static_operands

Number = int | float
_MOST_POINTS = 64
_SMALL_CONSTANT = 16
_LARGEST_BOUND = 2**20

_STEPS = (0, 0.5, -0.5, 1, -1, 1.5, 2.5)
_KINKS: dict[str, Sequence[Number]] = {
    **dict.fromkeys(("Floor", "Ceil", "Round"), _STEPS),
    **dict.fromkeys(("Log", "Sqrt", "Reciprocal", "Relu", "Sign", "Abs", "Div", "Pow", "LeakyRelu", "PRelu"), (0,)),
    **dict.fromkeys(("Asin", "Acos", "Atanh", "Acosh", "Log1p"), (1, -1)),
    "HardSwish": (3, -3),
}
_INVERSES: dict[str, Callable[[float], Sequence[float]]] = {
    "Neg": lambda y: [-y],
    "Abs": lambda y: [y, -y],
    "Sqrt": lambda y: [y * y],
    "Exp": lambda y: [math.log(y)],
    "Log": lambda y: [math.exp(y)],
    "Reciprocal": lambda y: [1 / y],
    "Tanh": lambda y: [math.atanh(y)],
    "Sigmoid": lambda y: [math.log(y / (1 - y))],
}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
_BOUNDING_OPS = ("Max", "Min", "Clip", "Mod", "Where")
_ALONG_AXIS = ("Gather", "GatherElements", "ScatterElements")


@dataclass
class Aim:
    """What is known of the values at which something happens, for one tensor."""

    points: dict[Number, None] = field(default_factory=dict)
    # The tensors that it indexes, each with the axis, or with None where its last axis lists coordinates.
    indexes: list[tuple[Term, int | None, int]] = field(default_factory=list)
    divides: bool = False  # it is an integer divisor
    shapes: bool = False  # it decides a shape or a trip count, so it must stay small

    def add(self, points: Iterable[Number]) -> None:
        for point in points:
            if len(self.points) >= _MOST_POINTS:
                return
            if math.isfinite(point):
                self.points[point] = None


def find_aims(pair: Pair) -> dict[Term, Aim]:
    """Walk back from the outputs, and pull each op's special values through the ops before it."""
    aims: dict[Term, Aim] = defaultdict(Aim)
    original = set(pair.before_steps)
    for step in reversed(pair.steps):
        if has_trait(step.node, Trait.SHAPE_ONLY):
            continue
        downstream = [aims[term] for term in step.results if term in aims]
        for position, term in enumerate(step.operands):
            if term is None or term.data is not None:
                continue
            aim = aims[term]
            if step in original:  # only what the original rejects is out of bounds
                _constrain(aim, step, position, downstream)
            if not _is_index(step, position):
                aim.add(_own_points(step))
                constants = _constants(step)[:4] if step.node.op in _ARITHMETIC else []
                later = (y for each in downstream for y in each.points)
                aim.add(x for y in later for x in _preimages(step, position, y, constants))
    return aims


def _constrain(aim: Aim, step: Step, position: int, downstream: list[Aim]) -> None:
    node, table = step.node, step.operands[0]
    if _is_index(step, position) and table:
        axis = node.attrs["axis"] if node.op in _ALONG_AXIS else None
        aim.indexes.append((table, axis, node.attrs.get("batch_dims", 0)))
        return
    is_integer = step.reads[0].value.dtype in dtypes.INTEGERS
    aim.divides |= node.op in ("Div", "Mod") and position == 1 and is_integer
    aim.shapes |= position in static_operands(node)
    aim.shapes |= node.op == "Loop" and position == 0
    if has_trait(node, Trait.MOVEMENT | Trait.ELEMENTWISE) and node.op not in _BOUNDING_OPS:
        for each in downstream:
            aim.indexes += [index for index in each.indexes if index not in aim.indexes]
            aim.divides |= each.divides and (node.op == "Cast" or has_trait(node, Trait.MOVEMENT))
    aim.shapes |= any(each.shapes for each in downstream) and not has_trait(node, Trait.DISCONTINUOUS)


def _is_index(step: Step, position: int) -> bool:
    return position == 1 and step.node.op in (*_ALONG_AXIS, "GatherND", "ScatterND")


def _own_points(step: Step) -> Iterator[Number]:
    node = step.node
    if node.op in _BOUNDING_OPS or has_trait(node, Trait.DISCONTINUOUS):
        yield from _constants(step)
    yield from _KINKS.get(node.op, ())
    if node.op == "Cast":
        yield from edges(node.attrs["to"])
        yield from _STEPS if step.is_discontinuous else ()
    if has_trait(node, Trait.ELEMENTWISE):
        yield from (sign * item for item in node.attrs.values() if isinstance(item, float) for sign in (1, -1))
    for body in node.subgraphs.values():
        yield from _constants_within(body)


def _constants(step: Step) -> list[Number]:
    arrays = [term.data for term in step.reads if term.data is not None and term.data.dtype != dtypes.BOOL]
    return [number for array in arrays for number in array.flat[:_SMALL_CONSTANT].tolist()]


def _constants_within(graph: Graph) -> Iterator[Number]:
    for node in graph.walk():
        for value in node.operands:
            if value.data is not None and value.data.size == 1 and value.dtype in dtypes.NUMBERS:
                yield value.data.item()


def _preimages(step: Step, position: int, y: Number, constants: Sequence[Number]) -> list[Number]:
    """Operand values that give y. Through an op that cannot be undone, y itself is the best guess."""
    op = step.node.op
    with suppress(ArithmeticError, ValueError):
        if op in _INVERSES:
            return list(_INVERSES[op](y))
        if constants:
            return [x for c in constants for x in _solve(op, position, y, c)]
        if op == "Mul" and step.operands[0] is step.operands[1]:
            return [math.sqrt(y), -math.sqrt(y)]
        return [] if step.results[0].value.dtype == dtypes.BOOL else [y]
    return []


def _solve(op: str, position: int, y: Number, c: Number) -> list[Number]:
    match op, position:
        case "Add", _:
            return [y - c]
        case "Sub", _:
            return [y + c if position == 0 else c - y]
        case "Mul", _:
            return [round(Fraction(y, c)) if isinstance(y, int) and isinstance(c, int) else y / c]
        case "Div", _:
            return [y * c if position == 0 else c / y]
    return [math.pow(y, 1 / c), -math.pow(y, 1 / c)] if position == 0 else []


def edges(dtype: DType) -> list[Number]:
    """Where a dtype stops holding numbers exactly, or at all."""
    if dtype == dtypes.BOOL:
        return [0, 1, 2]
    limits = dtypes.info(dtype)
    if dtype in dtypes.INTEGERS:
        return [int(limits.max), int(limits.max) + 1, int(limits.min), int(limits.min) - 1]
    first_gap = 2 ** (limits.nmant + 1) + 1
    ends = [float(limits.max) * 1.1, float(limits.smallest_subnormal) / 4] if dtype.itemsize < 4 else []
    return [first_gap, -first_gap, *ends]


def size_bounds(steps: Iterable[Step]) -> list[int]:
    """The integers against which the steps may measure a size, in rising order."""
    found: set[Number] = set()
    for step in steps:
        for term in () if has_trait(step.node, Trait.VIEW) else step.reads:
            if term.data is not None and term.data.size <= _SMALL_CONSTANT and term.data.dtype in dtypes.NUMBERS:
                found.update(term.data.ravel().tolist())
            elif term.data is not None and step.node.op in ("Slice", "Gather"):
                found.update(term.data.shape[:2])
        if step.node.op == "Cast":
            found.update(edges(step.node.attrs["to"]))
        for item in () if has_trait(step.node, Trait.CONVOLUTION | Trait.MOVEMENT) else step.node.attrs.values():
            found.update(item if isinstance(item, tuple) and np.asarray(item).dtype.kind == "i" else ())
        for body in step.node.subgraphs.values():
            found.update(_constants_within(body))
    return sorted({int(abs(number)) for number in found if 1 < abs(number) <= _LARGEST_BOUND and number == int(number)})
