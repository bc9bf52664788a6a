"""Finds the constants against which a graph measures a size, or an integer input that decides one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.align.bodies import bodies_of
from npulab.equiv.inputs.requirements import Requirement
from npulab.equiv.inputs.sizes import symbols_of
from npulab.equiv.inputs.work import trips_of
from npulab.equiv.numeric.terms import Operation, Term, Terms, cone
from npulab.ir import Dim, SymDim, Trait, Value, dims, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable


@dataclass(frozen=True)
class Count:
    """A tensor that grows with symbols or integer inputs. It reaches n by the time they are `scale * n + offset`."""

    sources: frozenset[str | Term]
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Bound:
    """The step does something new once one of the sources is past `size`."""

    step: Operation
    number: int
    size: int
    sources: frozenset[str | Term]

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


@LIMITS.of(*_COMPARISONS, "Min", "Max", "Clip")
def _of_comparison(step: Operation) -> Iterator[tuple[int, int]]:
    return ((number, number) for term in step.reads for number in _integers(term))


@LIMITS.of("Div", "Mod")
def _of_tiling(step: Operation) -> Iterator[tuple[int, int]]:
    """A carry from tile to tile can first go wrong in the third."""
    numbers = _integers(step.operands[1]) if step.results[0].value.dtype in dtypes.INTEGERS else []
    return ((number, 2 * number) for number in numbers)


def find_bounds(
    changed: Sequence[Operation], values: Mapping[Term, Value], counters: Collection[Term], terms: Terms
) -> list[Bound]:
    """The bounds in the changed steps and their bodies. `counters` are the inputs that decide a shape or trip count."""
    counts = {term: Count(frozenset([term])) for term in counters}
    bounds: list[Bound] = []

    def visit(steps: Iterable[Operation], wanted: Collection[Operation]) -> None:
        for step in steps:
            operands = [term and values.get(term, term.value) for term in step.operands]
            if step in wanted:
                bounds.extend(_bounds_of(step, operands, counts))
                for body in (each for each in bodies_of([step], terms) if each.outer is None):
                    counts.update(_rounds(step, operands, body.side.inputs, counts))
                    visit(body.steps, set(body.steps))
            if count := _counted(step, operands, values.get(step.results[0], step.results[0].value), counts):
                counts.update(dict.fromkeys(step.results, count))

    visit(cone([term for step in changed for term in step.results], lambda term: False)[0], set(changed))
    return list(dict.fromkeys(bounds))


def _symbols(sizes: Iterable[object]) -> frozenset[str | Term]:
    return frozenset(name for size in sizes if isinstance(size, SymDim) for name in size.symbols)


def _axis_count(term: Term, value: Value, axes: Iterable[int]) -> frozenset[str | Term]:
    """The symbols behind some axes. For an axis that inference lost, those of the inputs behind the tensor."""
    sizes = [value.shape[axis] for axis in axes] if value.shape else []
    if None not in sizes:
        return _symbols(sizes)
    return frozenset(symbols_of([each.value for each in cone([term], lambda term: False)[1]]))


def _counted(
    step: Operation, operands: list[Value | None], result: Value, counts: Mapping[Term, Count]
) -> Count | None:
    if result.dtype == dtypes.BOOL or (result.elements and all(isinstance(each, int) for each in result.elements)):
        return None
    if sources := _symbols(result.elements or ()):
        known = [counts[term] for term in step.reads if term in counts] or [Count(sources)]
    elif has_trait(step.node, Trait.SHAPE_ONLY) and operands[0]:
        known = [Count(_axis_count(step.reads[0], operands[0], range(operands[0].rank or 0)))]
    else:
        is_moved = has_trait(step.node, Trait.MOVEMENT) and step.node.op != "Concat"
        reads = step.reads[:1] if is_moved else step.reads
        # A count that meets data, as a length does in a mean, is a count no more.
        is_pure = all(term in counts or term.data is not None or not term.is_real for term in reads)
        known = [counts[term] for term in reads if term in counts and is_pure]
    keeps_numbers = step.node.op in ("Cast", "Range") or has_trait(step.node, Trait.MOVEMENT)
    if not known or (result.dtype in dtypes.FLOATS and not keeps_numbers):
        return None
    sources = sources or frozenset().union(*(each.sources for each in known))
    count = Count(sources, max(each.scale for each in known), max(each.offset for each in known))
    number = max(_integers(step.operands[-1]), default=0)
    if step.node.op == "Div" and number:
        return replace(count, scale=count.scale * number)
    if step.node.op == "Sub":
        return replace(count, offset=count.offset + count.scale * number)
    return count if sources and step.node.op != "Mod" else None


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


def _bounds_of(step: Operation, operands: list[Value | None], counts: Mapping[Term, Count]) -> Iterator[Bound]:
    if rule := LIMITS.get(step.node):
        for count in (counts[term] for term in step.reads if term in counts):
            for number, passed in rule(step):
                yield Bound(step, number, count.scale * (passed + 1) - 1 + count.offset, count.sources)
    elif step.node.op == "Slice" and (sliced := operands[0]) and sliced.shape:
        listed = step.operands[3].data if len(step.operands) > 3 and step.operands[3] else None
        ends = [term.value.elements or () for term in step.reads[1:3]]
        for place, pair in enumerate(zip(*ends)):
            sources = _axis_count(step.reads[0], sliced, [place if listed is None else int(listed.flat[place])])
            for end in pair:
                if sources and isinstance(end, int) and 1 < abs(end) < dims.LARGEST_SIZE:
                    yield Bound(step, abs(end), abs(end), sources)


def turning_points(changed: Iterable[Operation], values: Mapping[Term, Value]) -> Iterator[Requirement]:
    """Conditions on the sizes under which shape arithmetic takes another turn: a comparison, or an overflow."""
    for step in changed:
        given = [values.get(term, term.value).elements or () for term in step.reads]
        if step.node.op in _COMPARISONS:
            pairs: Iterable[tuple[Dim, Dim]] = (
                np.broadcast(*(np.array(each, object) for each in given)) if all(given) else ()
            )
            for a, b in (each for each in pairs if _symbols(each) and each[0] != each[1] and -1 not in each):
                yield from (Requirement(a, relation, b) for relation in (operator.eq, operator.gt, operator.lt))
        result = values.get(step.results[0], step.results[0].value)
        if result.dtype in dtypes.INTEGERS and result.dtype.itemsize < 8:
            for element in (each for each in result.elements or () if isinstance(each, SymDim)):
                yield Requirement(element, operator.gt, int(dtypes.info(result.dtype).max))
