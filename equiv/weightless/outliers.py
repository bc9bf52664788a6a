"""Trained weights have outliers, so made-up ones must pass each limit that a changed op puts on them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from npulab.equiv import tuning
from npulab.equiv.inputs.aims import Number, find_aims
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Side, Term, Terms
from npulab.equiv.weightless.draws import DRAW, Draw
from npulab.equiv.weightless.sources import everywhere
from npulab.ir import Graph, Value
from npulab.ir.core import dtypes


def with_outliers(before: Graph, after: Graph) -> tuple[Graph, Graph] | None:
    """Both graphs, or None where the usual weights already pass every threshold."""
    outliers = {
        weight.identity: found
        for weight, thresholds in _thresholds(before, after)
        if weight.dtype in dtypes.FLOATS and (found := _past(thresholds, weight))
    }

    def marked(value: Value) -> Value:
        found = outliers.get(value.identity)
        return replace(value, marks={DRAW: replace(value.marks[DRAW], outliers=found)}) if found else value

    return (everywhere(before, marked), everywhere(after, marked)) if outliers else None


def _thresholds(before: Graph, after: Graph) -> Iterator[tuple[Value, list[Number]]]:
    """Those of the changed ops that read a weight, or what is computed from weights alone."""
    terms = Terms()
    whole = Pair(*(Side(graph, terms).outputs for graph in (before, after)))
    weights = [term for term in whole.leaves if term.value.identity]
    derived: set[Term] = set(weights)
    for step in whole.steps:
        if all(term in derived or term.data is not None for term in step.reads):
            derived.update(step.results)
    readers = [step for step in whole.changed_steps if not derived.isdisjoint(step.reads)]
    roots = [term for step in readers for term in step.results]
    others = {term for step in readers for term in step.reads} - derived - set(roots)
    aims = find_aims(Pair(roots, roots, others))
    return ((term.value, list(aims[term].points)) for term in weights if term in aims)


def _past(thresholds: list[Number], weight: Value) -> tuple[float, ...]:
    """A number well beyond the furthest threshold on each side."""
    draw: Draw = weight.marks[DRAW]
    largest = min(tuning.LARGEST_WEIGHT, float(dtypes.info(weight.dtype).max) / 2)
    unmet = [float(point) for point in thresholds if draw.size < abs(point) <= largest]
    ends = max(unmet, default=0), 0 if draw.kind == "positive" else min(unmet, default=0)
    return tuple(2 * end for end, sign in zip(ends, (1, -1)) if end * sign > 0)
