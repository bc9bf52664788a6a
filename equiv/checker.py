"""The checker's face: `check` for two graphs, and `Checker` for a pipeline of them."""

from __future__ import annotations

import math
import time
import warnings
from dataclasses import replace

from npulab.equiv.cache import ValueCache
from npulab.equiv.comparison import Comparison, OutOfTimeError
from npulab.equiv.judge import Rules
from npulab.equiv.pair import Pair
from npulab.equiv.settings import Inputs, Ranges, Settings
from npulab.equiv.signature import at_the_same_sizes, lines_up, opened, same_opaque_nodes, signature_difference
from npulab.equiv.stock import Stock
from npulab.equiv.terms import Side, Terms
from npulab.equiv.verdict import LARGE_ACCURACY_LOSS, Difference, Location, Verdict
from npulab.interp import running
from npulab.interp.memory import MemoryFault, needs_memory_mode, run_memory
from npulab.interp.step import require_kernels
from npulab.ir import Array, Graph, Shapes, verify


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


class Checker:
    """Checks one graph against the next, and keeps their values from each check for the one after."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._terms, self._cache = Terms(), ValueCache()
        self._last: tuple[Graph, Side] | None = None

    def check(self, before: Graph, after: Graph, rules: Rules, end_to_end: bool = False) -> Verdict:
        deadline = time.monotonic() + (self.settings.budget or math.inf)
        verify(before)
        verify(after)
        if not same_opaque_nodes(before, after):
            return Verdict("inconclusive", "the graphs' opaque nodes are not the same, and those cannot run")
        with running():
            mismatch = signature_difference(before, after)
            if mismatch and not lines_up(before, after):
                return self._of_another_signature(before, mismatch)
            comparison = self._comparison(before, after, rules, deadline)
            try:
                verdict = comparison.decide(end_to_end)
            except OutOfTimeError:
                done = f"ran out after {comparison.trials} trials, which showed no clear difference"
                verdict = Verdict("inconclusive", f"the budget of {self.settings.budget:g} s {done}")
            if mismatch and verdict.status != "different":
                return self._of_another_signature(before, mismatch)
            if mismatch:
                return replace(verdict, notes=(*verdict.notes, str(mismatch)))
            if verdict.status != "different" and needs_memory_mode(after):
                verdict = _in_memory(comparison, before, after) or verdict
            if verdict.status == "equivalent":
                comparison.hand_on_values()
            return verdict

    def compare_ends(self, first: Graph, last: Graph) -> Verdict:
        """Treating matching values as one can hide a small error that later ops amplify; this run shares nothing."""
        with running():
            return self._comparison(first, last, Rules(), math.inf).compare_ends()

    def _comparison(self, before: Graph, after: Graph, rules: Rules, deadline: float) -> Comparison:
        sides = self._side(at_the_same_sizes(before, after), before), self._side(after, before)
        return Comparison(*sides, self._terms, self._cache, self.settings, rules, deadline)

    def _side(self, graph: Graph, names_from: Graph) -> Side:
        runnable = opened(graph, names_from)
        if self._last is None or self._last[0] is not runnable:
            require_kernels(runnable)
            self._last = runnable, Side(runnable, self._terms)
        return self._last[1]

    def _of_another_signature(self, before: Graph, mismatch: Difference) -> Verdict:
        side = self._side(before, before)
        sample = Stock(side, Pair(side.outputs, side.outputs), self.settings, self._cache).main
        feeds = side.named(sample.case.feeds) if sample else None
        return Verdict("different", str(mismatch), feeds, difference=mismatch, input_kind="any input")


def _in_memory(comparison: Comparison, before: Graph, after: Graph) -> Verdict | None:
    """Offsets and aliases mean nothing to step mode, so a graph that has them runs in its planned memory too."""
    sample = comparison.stock.main
    if sample is None or comparison.after.graph.inputs != after.inputs:
        return Verdict("inconclusive", "the second graph's memory plan could not be run")
    feeds = comparison.before.named(sample.case.feeds)
    fault = _memory_fault(after, feeds)
    if fault is None:
        return None
    if needs_memory_mode(before) and (earlier := _memory_fault(before, feeds)):
        return Verdict("inconclusive", f"the first graph's own memory plan is faulty: {earlier}")
    difference = Difference("memory", str(fault))
    node = fault.node or after.producers.get(next(iter(fault.buffers), ""))
    location = node and Location(node.name, node.op, node.output.name, difference=difference)
    return Verdict("different", str(difference), feeds, location, difference, f"{sample.case}, in memory mode")


def _memory_fault(graph: Graph, feeds: dict[str, Array]) -> MemoryFault | None:
    try:
        run_memory(graph, feeds, offsets={})
    except MemoryFault as fault:
        return fault
    return None
