"""The checker's face: `check` for two graphs, and `Checker` for a pipeline of them."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import final

from npulab.equiv.cache import ValueCache
from npulab.equiv.comparison import Comparison
from npulab.equiv.inside_tiles import located_in_tiles
from npulab.equiv.judge import Rules
from npulab.equiv.pair import Pair
from npulab.equiv.settings import Inputs, Ranges, Settings
from npulab.equiv.signature import (
    at_the_same_sizes,
    lines_up,
    opaque_nodes,
    opened,
    same_opaque_nodes,
    signature_difference,
)
from npulab.equiv.stock import Stock
from npulab.equiv.terms import Arrays, Side, Terms
from npulab.equiv.verdict import LARGE_ACCURACY_LOSS, Difference, Location, Verdict
from npulab.interp import running
from npulab.interp.memory.machine import MemoryFault, check_plan, needs_memory_mode, run_memory
from npulab.interp.step.nodes import require_runnable
from npulab.ir import Array, Graph, Node, Shapes, Trait, has_trait, verify
from npulab.ir.analysis.weights import require_weights
from npulab.ir.build.inlining import inlined
from npulab.ir.loop_nest.nest import FUSED
from npulab.ir.loop_nest.unfuse import unfused
from npulab.support.errors import InputError

Spelling = Callable[[Graph], Graph]


class AccuracyWarning(UserWarning):
    """Two graphs are equivalent, but the second rounds far worse."""


def check(
    before: Graph,
    after: Graph,
    special_values: bool = False,
    shapes: Shapes | None = None,
    inputs: Inputs | None = None,
    seed: int = 0,
    *,
    ranges: Ranges | None = None,
    budget: float | None = None,
    exact: bool = False,
) -> Verdict:
    """Test whether two graphs compute the same. No tolerance is needed: the rounding noise is measured.

    `special_values` makes NaN, infinity and the sign of zero count. `shapes` sets the main size that is tried.
    `inputs` is a sample of your own, or a list of them, tried beside the generated ones. `ranges` holds generated
    inputs within (low, high). After `budget` seconds the verdict is inconclusive. `exact` allows no rounding.
    """
    checker = Checker(Settings(shapes, inputs, ranges, seed, budget))
    verdict = checker.check(before, after, Rules(exact, special_values), end_to_end=True)
    if verdict.status == "equivalent" and verdict.accuracy_loss >= LARGE_ACCURACY_LOSS:
        message = f"the second graph is {verdict.accuracy_loss:,.0f} times less accurate than the first"
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return verdict


def ordinary_inputs(graph: Graph, shapes: Shapes | None, seed: int) -> dict[str, Array]:
    """Random inputs that the graph accepts: indices in range, masks with holes."""
    verify(graph)
    require_runnable(graph)
    with running():
        side = Side(graph, Terms())
        stock = Stock(side, Pair(side.outputs, side.outputs), Settings(shapes, seed=seed), ValueCache())
        if stock.main is None:
            raise InputError(f"the graph rejects every random input tried: {stock.refusal}")
        return side.named(stock.main.case.feeds)


def _spelled_out(graph: Graph) -> Graph:
    return inlined(unfused(graph))


def _as_it_is(graph: Graph) -> Graph:
    return graph


@final
class Checker:
    """Checks one graph against the next, and keeps their values from each check for the one after."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._terms, self._cache = Terms(), ValueCache()
        self._last: tuple[object, Side] | None = None

    def check(self, before: Graph, after: Graph, rules: Rules, end_to_end: bool = False) -> Verdict:
        deadline = time.monotonic() + (self.settings.budget or math.inf)
        verify(before)
        verify(after)
        for graph in (before, after):
            require_weights(graph, "a check")
        self.settings.validate(before)
        if not same_opaque_nodes(before, after):
            return Verdict("inconclusive", "the graphs' opaque nodes are not the same, and those cannot run")
        with running():
            mismatch = signature_difference(before, after)
            if mismatch and not lines_up(before, after):
                return self._of_another_signature(before, mismatch)
            # Spelled out, a function or a fused kernel shows its thresholds, and a fault has a place inside it.
            comparison = self._comparison(before, after, rules, _spelled_out)
            verdict = comparison.decide(end_to_end, deadline)
            if mismatch and verdict.status != "different":
                notes = ("the numbers agree",) if verdict.status == "equivalent" else ()
                return replace(self._of_another_signature(before, mismatch), notes=notes)
            if mismatch:
                return replace(verdict, notes=(*verdict.notes, str(mismatch)))
            if verdict.status != "different" and needs_memory_mode(after):
                verdict = _in_memory(comparison, before, after, verdict)
            if verdict.status == "equivalent":
                comparison.hand_on_values()
            if verdict.status == "equivalent" and end_to_end and any(node.op == FUSED for node in after.nodes):
                ends = self.compare_ends(before, after)
                return verdict if ends.status == "equivalent" else ends
            return located_in_tiles(
                replace(verdict, location=_in_holders(verdict.location, comparison, before, after)), before, after
            )

    def core(self, before: Graph, after: Graph, rules: Rules) -> tuple[Pair, Arrays] | None:
        """The narrowest part that differs on the user's first sample, with the values of its leaves."""
        if not lines_up(before, after) or not same_opaque_nodes(before, after):
            return None
        comparison = self._comparison(before, after, rules, _spelled_out)
        sample = self._cache.sample(comparison.stock.own_cases[0])
        found = comparison.core(sample)
        return found and (found[0], sample.values(found[0].leaves))

    def compare_ends(self, first: Graph, last: Graph) -> Verdict:
        """Treating matching values as one can hide a small error that later ops amplify; this run shares nothing."""
        with running():
            return self._comparison(first, last, Rules()).compare_ends()

    def _comparison(self, before: Graph, after: Graph, rules: Rules, spell: Spelling = _as_it_is) -> Comparison:
        sides = self._side(at_the_same_sizes(before, after), before, spell), self._side(after, before, spell)
        return Comparison(*sides, self._terms, self._cache, self.settings, rules)

    def _side(self, graph: Graph, names_from: Graph, spell: Spelling = _as_it_is) -> Side:
        whole = opened(graph, names_from)
        if self._last is None or self._last[0] != (whole, spell):
            require_runnable(whole)
            self._last = (whole, spell), Side(spell(whole), self._terms)
        return self._last[1]

    def _of_another_signature(self, before: Graph, mismatch: Difference) -> Verdict:
        side = self._side(before, before)
        sample = Stock(side, Pair(side.outputs, side.outputs), self.settings, self._cache).main
        feeds = side.named(sample.case.feeds) if sample else None
        return Verdict("different", str(mismatch), feeds, difference=mismatch, input_kind="any input")


def _in_holders(location: Location | None, comparison: Comparison, before: Graph, after: Graph) -> Location | None:
    """A place in the spelled-out graphs as the user's own graphs have it."""
    if location and (found := _holder(location.before_node, comparison.before.graph, before)):
        location = replace(location, before_node=found[0].name, before_op=found[0].op)
    if location and (found := _holder(location.node, comparison.after.graph, after)):
        location = replace(location, node=found[0].name, op=found[0].op, value=found[0].output.name, inner=found[1])
    return location


def _holder(name: str | None, spelled: Graph, graph: Graph) -> tuple[Node, str] | None:
    origin = next((node.origin for node in spelled.nodes if node.name == name), None)
    holder = next((node for node in graph.nodes if origin and (node.name, node.op) == origin[:2]), None)
    return (holder, origin.inner) if holder and origin else None


def _in_memory(comparison: Comparison, before: Graph, after: Graph, so_far: Verdict) -> Verdict:
    """Offsets and aliases mean nothing to step mode, so a graph that has them runs in its planned memory too."""
    sample = comparison.stock.main
    if sample is None:
        return Verdict("inconclusive", "the second graph's memory plan could not be run")
    feeds = comparison.before.named(sample.case.feeds)
    fault = _memory_fault(after, feeds)
    if fault is None:
        return so_far
    if needs_memory_mode(before) and (earlier := _memory_fault(before, feeds)):
        return Verdict("inconclusive", f"the first graph's own memory plan is faulty: {earlier}")
    difference = Difference("memory", str(fault))
    node = fault.node or after.producers.get(next(iter(fault.buffers), ""))
    location = node and Location(node.name, node.op, node.output.name, difference=difference)
    return Verdict("different", str(difference), feeds, location, difference, f"{sample.case}, in memory mode")


def _memory_fault(graph: Graph, feeds: dict[str, Array]) -> MemoryFault | None:
    try:
        if not opaque_nodes(graph):
            run_memory(graph, feeds, offsets={})
        if opaque_nodes(graph) or any(has_trait(node, Trait.CONTROL) for node in graph.nodes):
            check_plan(graph)  # by addresses, for what a run cannot reach
    except MemoryFault as fault:
        return fault
    return None
