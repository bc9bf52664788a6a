"""Reads from a pair where its inputs should be aimed: thresholds, edges, index ranges and size bounds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Operation, Term
from npulab.ir import DType, Graph, Node, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.ops.control import static_operands

Number = int | float

_STEPS = (0, 0.5, -0.5, 1, -1, 1.5, 2.5)

# The operand values at which an op's result jumps, bends or stops being defined.
THRESHOLDS: RuleTable[Callable[[Operation], Iterable[Number]]] = RuleTable()
# The values of the operand at a position that give a result, given some of the step's constants.
PREIMAGES: RuleTable[Callable[[Operation, int, Number, Sequence[Number]], Iterable[Number]]] = RuleTable()
# For an op whose second operand holds indices: the axis that they count along, or None where they are coordinates.
INDEXED_AXES: RuleTable[Callable[[Node], int | None]] = RuleTable()
INDEXED_AXES.of("Gather", "GatherElements", "ScatterElements")(lambda node: node.attrs["axis"])
INDEXED_AXES.of("GatherND", "ScatterND")(lambda node: None)
# What the first graph asks of an operand, or hands back to it from its readers.
CONSTRAINTS: RuleTable[Callable[[Aim, Operation, int, Sequence[Aim]], None]] = RuleTable()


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
            if len(self.points) >= tuning.MOST_POINTS:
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
                aim.add(_preimages(step, position, (y for each in downstream for y in each.points)))
    return aims


def _constrain(aim: Aim, step: Operation, position: int, downstream: list[Aim]) -> None:
    node, table = step.node, step.operands[0]
    if position == 1 and table and (axis_of := INDEXED_AXES.get(node)):
        aim.indexes.append((table, axis_of(node), node.attrs.get("batch_dims", 0)))
        return
    if rule := CONSTRAINTS.get(node):
        rule(aim, step, position, downstream)
    aim.shapes |= position in static_operands(node)
    aim.shapes |= any(each.shapes for each in downstream) and not has_trait(node, Trait.DISCONTINUOUS)


@CONSTRAINTS.of(Trait.MOVEMENT, "Cast")
def _hand_back_all(aim: Aim, step: Operation, position: int, downstream: Sequence[Aim]) -> None:
    _hand_back_indexing(aim, step, position, downstream)
    aim.divides |= any(each.divides for each in downstream)


@CONSTRAINTS.of(Trait.ELEMENTWISE)
def _hand_back_indexing(aim: Aim, step: Operation, position: int, downstream: Sequence[Aim]) -> None:
    for each in downstream:
        aim.indexes += [index for index in each.indexes if index not in aim.indexes]


@CONSTRAINTS.of("Max", "Min", "Clip", "Where")
def _hand_back_nothing(aim: Aim, step: Operation, position: int, downstream: Sequence[Aim]) -> None:
    """These may bring any operand into range."""


@CONSTRAINTS.of("Mod")
def _require_divisor(aim: Aim, step: Operation, position: int, downstream: Sequence[Aim]) -> None:
    aim.divides |= position == 1 and step.reads[0].value.dtype in dtypes.INTEGERS


@CONSTRAINTS.of("Div")
def _constrain_division(aim: Aim, step: Operation, position: int, downstream: Sequence[Aim]) -> None:
    _require_divisor(aim, step, position, downstream)
    _hand_back_indexing(aim, step, position, downstream)


@CONSTRAINTS.of("Loop")
def _require_few_trips(aim: Aim, step: Operation, position: int, downstream: Sequence[Aim]) -> None:
    aim.shapes |= position == 0


def _is_index(step: Operation, position: int) -> bool:
    return position == 1 and INDEXED_AXES.get(step.node) is not None


def _own_points(step: Operation) -> Iterator[Number]:
    if rule := THRESHOLDS.get(step.node):
        yield from rule(step)
    if has_trait(step.node, Trait.ELEMENTWISE):
        yield from (sign * item for item in step.node.attrs.values() if isinstance(item, float) for sign in (1, -1))


def _bends_at(points: Sequence[Number], *ops: str) -> None:
    THRESHOLDS.of(*ops)(lambda step: points)


_bends_at(_STEPS, "Floor", "Ceil", "Round")
_bends_at((0,), "Log", "Sqrt", "Reciprocal", "Relu", "Sign", "Abs", "Div", "Pow", "LeakyRelu", "PRelu")
_bends_at((1, -1), "Asin", "Acos", "Atanh", "Acosh", "Log1p")
_bends_at((3, -3), "HardSwish")


@THRESHOLDS.of("Cast")
def _of_cast(step: Operation) -> list[Number]:
    return [*edges(step.node.attrs["to"]), *(_STEPS if step.is_discontinuous else ())]


@THRESHOLDS.of(Trait.CONTROL, Trait.DECOMPOSED)
def _of_bodies(step: Operation) -> list[Number]:
    return [number for body in step.node.subgraphs.values() for number in _constants_within(body)]


THRESHOLDS.of("Max", "Min", "Clip", "Where", Trait.DISCONTINUOUS)(lambda step: _constants(step))


def _constants(step: Operation) -> list[Number]:
    arrays = [term.data for term in step.reads if term.data is not None and term.data.dtype != dtypes.BOOL]
    return [number for array in arrays for number in array.flat[: tuning.SMALL_CONSTANT].tolist()]


def _constants_within(graph: Graph) -> Iterator[Number]:
    for node in graph.walk():
        for value in node.operands:
            if value.data is not None and value.data.size == 1 and value.dtype in dtypes.NUMBERS:
                yield value.data.item()


def _preimages(step: Operation, position: int, results: Iterable[Number]) -> Iterator[Number]:
    """Operand values that give these results. Through an op that cannot be undone, those are the best guess."""
    if (rule := PREIMAGES.get(step.node)) is None:
        yield from () if step.results[0].value.dtype == dtypes.BOOL else results
        return
    constants = _constants(step)[:4]
    for y in results:
        try:
            yield from rule(step, position, y, constants)
        except (ArithmeticError, ValueError):
            continue


def _undone_by(op: str, inverse: Callable[[float], Sequence[float]]) -> None:
    PREIMAGES.of(op)(lambda step, position, y, constants: inverse(y))


def _solved_by(op: str, solve: Callable[[Number, Number, int], Sequence[Number]]) -> None:
    """`solve(y, c, position)` is for a step whose other operand is the constant c."""
    PREIMAGES.of(op)(
        lambda step, at, y, constants: [x for c in constants for x in solve(y, c, at)] if constants else [y]
    )


_undone_by("Neg", lambda y: [-y])
_undone_by("Abs", lambda y: [y, -y])
_undone_by("Sqrt", lambda y: [y * y])
_undone_by("Exp", lambda y: [math.log(y)])
_undone_by("Log", lambda y: [math.exp(y)])
_undone_by("Reciprocal", lambda y: [1 / y])
_undone_by("Tanh", lambda y: [math.atanh(y)])
_undone_by("Sigmoid", lambda y: [math.log(y / (1 - y))])
_solved_by("Add", lambda y, c, position: [y - c])
_solved_by("Sub", lambda y, c, position: [c - y if position else y + c])
_solved_by("Div", lambda y, c, position: [c / y if position else y * c])
_solved_by("Pow", lambda y, c, position: [] if position else [math.pow(y, 1 / c), -math.pow(y, 1 / c)])


@PREIMAGES.of("Mul")
def _factors(step: Operation, position: int, y: Number, constants: Sequence[Number]) -> list[Number]:
    if step.operands[0] is step.operands[1]:
        return [math.sqrt(y), -math.sqrt(y)]
    return [round(Fraction(y, c)) if isinstance(y, int) and isinstance(c, int) else y / c for c in constants] or [y]


def largest_numbers(dtype: DType) -> list[int]:
    """The last of a float's unbroken run of whole numbers, and the largest number of any dtype."""
    limits = dtypes.info(dtype)
    return [int(limits.max)] if dtype in dtypes.INTEGERS else [2 ** (limits.nmant + 1), int(limits.max)]


def edges(dtype: DType) -> list[Number]:
    """Where a dtype stops holding numbers exactly, or at all."""
    if dtype == dtypes.BOOL:
        return [0, 1, 2]
    limits = dtypes.info(dtype)
    if dtype in dtypes.INTEGERS:
        return [int(limits.max), int(limits.max) + 1, int(limits.min), int(limits.min) - 1]
    whole, largest = largest_numbers(dtype)
    ends = [largest * (1 + tuning.PAST_AN_END), float(limits.smallest_subnormal) / 4] if dtype.itemsize < 4 else []
    return [whole + 1, -whole - 1, *ends]


def size_hints(steps: Iterable[Operation]) -> list[int]:
    """The integers that may matter to a size: those that the steps hold, and the fixed axes beside symbolic ones."""
    found: set[Number] = set()
    for step in steps:
        for term in () if has_trait(step.node, Trait.VIEW) else step.reads:
            if term.data is not None and term.data.size <= tuning.SMALL_CONSTANT and term.data.dtype in dtypes.NUMBERS:
                found.update(term.data.ravel().tolist())
            elif term.data is not None and has_trait(step.node, Trait.MOVEMENT) and term is step.operands[0]:
                found.update(term.data.shape[:2])  # a table, such as one of positions
        for term in step.reads if has_trait(step.node, Trait.SHAPE_ONLY) else ():
            found.update(size for size in term.value.shape or () if isinstance(size, int))
        for item in step.node.attrs.values():
            found.update(edges(item) if isinstance(item, np.dtype) else ())
        for item in () if has_trait(step.node, Trait.CONVOLUTION | Trait.MOVEMENT) else step.node.attrs.values():
            found.update(item if isinstance(item, tuple) and np.asarray(item).dtype.kind == "i" else ())
        for body in step.node.subgraphs.values():
            found.update(_constants_within(body))
    return sorted(
        {int(abs(number)) for number in found if 1 < abs(number) <= tuning.LARGEST_BOUND and number == int(number)}
    )
