"""Finds the constants against which a graph measures a size, or an integer input that decides one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.align.bodies import bodies_of
from npulab.equiv.inputs.aims import largest_numbers
from npulab.equiv.inputs.sizes import symbols_of
from npulab.equiv.inputs.work import trips_of
from npulab.equiv.numeric.terms import Operation, Side, Term, Terms, cone
from npulab.ir import Dim, SymDim, Trait, Value, dims, has_trait
from npulab.ir.analysis.requirements import Requirement
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable

# Symbols, by their names, and integer inputs.
Sources: TypeAlias = frozenset[str | Term]


@dataclass(frozen=True)
class Count:
    """A tensor that grows with symbols or integer inputs. It reaches n by the time they are `scale * n + offset`."""

    sources: Sources
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Bound:
    """The step does something new once one of the sources is past `size`."""

    step: Operation
    number: int
    size: int
    sources: Sources
    is_changed: bool = False

    def __str__(self) -> str:
        names = sorted(each if isinstance(each, str) else each.value.name for each in self.sources)
        return f"{' or '.join(names)} past {self.size:,}, for the bound {self.number:,} of {self.step.node.name}"


# A rule gives the numbers that a step holds its counting operands against, each with the count that passes it.
LIMITS: RuleTable[Callable[[Operation], Iterable[tuple[int, int]]]] = RuleTable()
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def _integers(term: Term | None) -> list[int]:
    elements = term.value.elements or () if term else ()
    numbers = [each for each in elements[: tuning.SMALL_CONSTANT] if isinstance(each, int | float)]
    if term and term.data is not None and term.data.size <= tuning.SMALL_CONSTANT:
        numbers = term.data.ravel().tolist()
    return [int(abs(each)) for each in numbers if 1 < abs(each) < dims.LARGEST_SIZE and each == int(each)]


@LIMITS.of(*_COMPARISONS, "Min", "Max", "Clip", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _of_comparison(step: Operation) -> Iterator[tuple[int, int]]:
    return ((number, number) for term in step.reads for number in _integers(term))


@LIMITS.of("Div", "Mod")
def _of_tiling(step: Operation) -> Iterator[tuple[int, int]]:
    """A carry from tile to tile can first go wrong in the third."""
    numbers = _integers(step.operands[1]) if step.results[0].value.dtype in dtypes.INTEGERS else []
    return ((number, 2 * number) for number in numbers)


@LIMITS.of("Cast")
def _of_narrow_dtype(step: Operation) -> Iterator[tuple[int, int]]:
    """Real lengths outgrow a dtype of 16 bits or fewer: first its exact integers, then its range."""
    dtype = step.results[0].value.dtype
    ends = largest_numbers(dtype) if dtype != dtypes.BOOL and dtype.itemsize <= 2 else ()
    return ((end, end + int(end * tuning.PAST_AN_END)) for end in ends if end < dims.LARGEST_SIZE)


def find_bounds(before: Side, changed: Collection[Operation], counters: Collection[Term], terms: Terms) -> list[Bound]:
    """The bounds of the first graph and of what changed. `counters` are inputs that decide a shape or trip count."""
    counts = {term: Count(frozenset([term])) for term in counters}
    symbols, bounds = Sources(symbols_of(before.graph.inputs)), list[Bound]()

    def visit(steps: Iterable[Operation], in_changed_holder: bool) -> None:
        for step in steps:
            operands = [term and before.values.get(term, term.value) for term in step.operands]
            is_changed = in_changed_holder or step in changed
            bounds.extend(replace(each, is_changed=is_changed) for each in _bounds_of(step, operands, counts, symbols))
            for body in (each for each in bodies_of([step], terms) if each.outer is None):
                counts.update(_rounds(step, operands, body.side.inputs, counts))
                visit(body.steps, is_changed)
            result = before.values.get(step.results[0], step.results[0].value)
            if count := _counted(step, operands, result, counts, symbols):
                counts.update(dict.fromkeys(step.results, count))
            elif sources := _positions_along(step, operands, symbols):
                counts[step.results[-1]] = Count(sources)

    if symbols or counters:
        visit(cone([*before.outputs, *(step.results[0] for step in changed)], lambda term: False)[0], False)
    return list(dict.fromkeys(bounds))


def _symbols(sizes: Iterable[object]) -> Sources:
    return frozenset(name for size in sizes if isinstance(size, SymDim) for name in size.symbols)


def _behind(value: Value, axes: Iterable[int], symbols: Sources) -> Sources:
    """The symbols behind some axes. An axis that inference lost may follow any of them."""
    sizes = [value.shape[axis] for axis in axes] if value.shape else []
    return symbols if None in sizes else _symbols(sizes)


def _positions_along(step: Operation, operands: list[Value | None], symbols: Sources) -> Sources:
    """The symbols of the axes along which a step's last result gives positions."""
    if step.node.op not in ("ArgMax", "ArgMin", "TopK", "NonZero") or not (searched := operands[0]):
        return Sources()
    axes = [step.node.attrs["axis"]] if "axis" in step.node.attrs else range(searched.rank or 0)
    return _behind(searched, axes, symbols)


def _counted(
    step: Operation, operands: list[Value | None], result: Value, counts: Mapping[Term, Count], symbols: Sources
) -> Count | None:
    if result.dtype == dtypes.BOOL or (result.elements and all(isinstance(each, int) for each in result.elements)):
        return None
    if sources := _symbols(result.elements or ()):
        known = [counts[term] for term in step.reads if term in counts] or [Count(sources)]
    elif has_trait(step.node, Trait.SHAPE_ONLY) and operands[0]:
        known = [Count(_behind(operands[0], range(operands[0].rank or 0), symbols))]
    else:
        is_moved = has_trait(step.node, Trait.MOVEMENT) and step.node.op != "Concat"
        reads = step.reads[:1] if is_moved else step.reads
        # A count that meets data, as a length does in a mean, is a count no more.
        is_pure = all(term in counts or term.data is not None or not term.is_real for term in reads)
        known = [counts[term] for term in reads if term in counts and is_pure]
    factor = _float_factor(step)
    keeps_numbers = factor or step.node.op in ("Cast", "Range") or has_trait(step.node, Trait.MOVEMENT)
    if not known or (result.dtype in dtypes.FLOATS and not keeps_numbers):
        return None
    sources = sources or frozenset().union(*(each.sources for each in known))
    count = Count(sources, max(each.scale for each in known), max(each.offset for each in known))
    if factor:
        return replace(count, scale=count.scale * math.ceil(1 / factor))
    number = max(_integers(step.operands[-1]), default=0)
    if step.node.op == "Div" and number:
        return replace(count, scale=count.scale * number)
    if step.node.op == "Sub":
        return replace(count, offset=count.offset + count.scale * number)
    return count if sources and step.node.op != "Mod" else None


def _float_factor(step: Operation) -> float | None:
    """The constant by which a step scales a float, if that is all that it does."""
    constants = {"Mul": step.reads, "Div": step.reads[1:]}.get(step.node.op, ())
    for data in (term.data for term in constants if term.is_real):
        if data is not None and data.size == 1 and 0 < (number := abs(float(data.item()))) < math.inf:
            return number if step.node.op == "Mul" else 1 / number
    return None


def _rounds(
    step: Operation, operands: list[Value | None], inputs: Sequence[Term], counts: Mapping[Term, Count]
) -> dict[Term, Count]:
    """A loop's index, and any integer that it carries, may count its rounds."""
    first = step.operands[0]
    count = counts.get(first) if first and step.node.op == "Loop" else None
    count = count or Count(_symbols([trips_of(step.node, operands)]))
    own = [term for term in inputs if term not in step.reads and term.value.dtype in dtypes.INTEGERS]
    # A carried counter may start again at its bound, and what goes wrong then shows when it gets there once more.
    twice = replace(count, scale=2 * count.scale)
    index = inputs[0] if step.node.op == "Loop" else None
    return {term: count if term is index else twice for term in own} if count.sources else {}


def _bounds_of(
    step: Operation, operands: list[Value | None], counts: Mapping[Term, Count], symbols: Sources
) -> Iterator[Bound]:
    if rule := LIMITS.get(step.node):
        for count in (counts[term] for term in step.reads if term in counts):
            for number, passed in rule(step):
                yield Bound(step, number, count.scale * (passed + 1) - 1 + count.offset, count.sources)
    elif step.node.op == "Slice" and (sliced := operands[0]) and sliced.shape:
        listed = step.operands[3].data if len(step.operands) > 3 and step.operands[3] else None
        ends = [term.value.elements or () for term in step.reads[1:3]]
        for place, pair in enumerate(zip(*ends)):
            sources = _behind(sliced, [place if listed is None else int(listed.flat[place])], symbols)
            for end in pair:
                if sources and isinstance(end, int) and 1 < abs(end) < dims.LARGEST_SIZE:
                    yield Bound(step, abs(end), abs(end), sources)


def turning_points(changed: Iterable[Operation], values: Mapping[Term, Value]) -> Iterator[Requirement]:
    """Conditions on the sizes under which shape arithmetic takes another turn: a comparison, or an overflow."""
    for step in changed:
        operands = [values.get(term, term.value) for term in step.reads]
        if step.node.op in _COMPARISONS and all(each.elements and each.type.is_static for each in operands):
            arrays = (np.array(each.elements, object).reshape(each.type.static_shape) for each in operands)
            pairs: Iterable[tuple[Dim, Dim]] = np.broadcast(*arrays)
            for a, b in (each for each in pairs if _symbols(each) and each[0] != each[1] and -1 not in each):
                yield from (Requirement(a, relation, b) for relation in (operator.eq, operator.gt, operator.lt))
        result = values.get(step.results[0], step.results[0].value)
        if result.dtype in dtypes.INTEGERS and result.dtype.itemsize < 8:
            for element in (each for each in result.elements or () if isinstance(each, SymDim)):
                yield Requirement(element, operator.gt, int(dtypes.info(result.dtype).max))
