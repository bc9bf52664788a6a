"""The checker's face: `check` for two graphs, and `Checker` for a pipeline of them."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, final

from npulab.equiv import tuning
from npulab.equiv.align.narrowing import narrows, quantizes_anew
from npulab.equiv.align.signature import at_the_same_sizes, lines_up, opened, same_opaque_nodes, signature_difference
from npulab.equiv.decide.comparison import Progress, compare, compare_ends
from npulab.equiv.inputs.pool import InputPool
from npulab.equiv.inputs.samples import ValueCache
from npulab.equiv.inputs.settings import Inputs, Ranges, Settings, SizeBounds
from npulab.equiv.inputs.task import Task
from npulab.equiv.layers.noise.precision import as_precision
from npulab.equiv.levels.holders import located_in_holders, spelled_out
from npulab.equiv.levels.memory import in_planned_memory
from npulab.equiv.levels.tiles import located_in_tiles
from npulab.equiv.numeric.judge import Rules
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Arrays, Side, Terms
from npulab.equiv.runtime.outputs import Runtime
from npulab.equiv.runtime.trials import compare_runtime
from npulab.equiv.verdict import Difference, Verdict
from npulab.equiv.weightless.checking import WeightlessCheck
from npulab.equiv.witness.locate import first_fault
from npulab.interp import running
from npulab.interp.step.nodes import require_runnable
from npulab.ir import Array, Graph, Shapes, verify
from npulab.ir.analysis.weights import lacking_data, require_weights
from npulab.ir.loop_nest.nest import FUSED
from npulab.support.errors import InputError

# Each is given the task, the user's two graphs and the verdict so far, and gives the verdict.
LEVEL_HOOKS = (located_in_holders, in_planned_memory, located_in_tiles)
Spelling = Callable[[Graph], Graph]


class AccuracyWarning(UserWarning):
    """Two graphs are equivalent, but the second rounds far worse."""


def check(
    before: Graph,
    after: Graph | Runtime,
    special_values: bool = False,
    shapes: Shapes | None = None,
    inputs: Inputs | None = None,
    seed: int = 0,
    *,
    ranges: Ranges | None = None,
    sizes: SizeBounds | None = None,
    budget: float | None = None,
    exact: bool = False,
    max_error: float | None = None,
    precision: Any = None,
    progress: Progress | None = None,
) -> Verdict:
    """Test whether two graphs compute the same. No tolerance is needed: the rounding noise is measured.

    `after` may also be a runtime to test: a function from a dict of input arrays to the outputs. `precision` is
    the dtype that it computes in, where that is narrower than the graph's.

    `special_values` makes NaN, infinity and the sign of zero count. `shapes` sets the main size that is tried.
    `inputs` is a sample of your own, or a list of them, tried beside the generated ones. `ranges` holds generated
    inputs within (low, high), and `sizes` does that for symbols. After `budget` seconds the verdict is inconclusive.
    `exact` allows no rounding. `max_error` is the relative L2 error by which rounding or quantizing may move the
    outputs. `progress` is called after each trial with a line that says how far the check is.
    """
    settings = Settings(shapes, inputs, ranges, seed, budget, sizes)
    if max_error is not None and (exact or not (isinstance(max_error, Real) and max_error > 0)):
        raise InputError(f"max_error must be a positive number, and cannot go with exact; it is {max_error!r}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function that takes a line of text, such as print, not {progress!r}")
    if precision is not None and (exact or not callable(after)):
        raise InputError("precision says what a runtime computes in; it cannot go with exact, or with a second graph")
    verify(before)
    settings.validate(before)
    checker, rules = Checker(settings, progress), Rules(exact, special_values, max_error)
    if callable(after):
        verdict = checker.check_runtime(before, after, replace(rules, precision=as_precision(precision)))
    else:
        verify(after)
        if max_error is not None:
            rules = replace(rules, quantizes=quantizes_anew(before, after), narrows=narrows(before, after))
        verdict = checker.check(before, after, rules, end_to_end=True)
    if verdict.status == "equivalent" and max_error is not None:
        return replace(verdict, notes=(*verdict.notes, _what_was_accepted(rules)), loss_accepted=True)
    if verdict.status == "equivalent" and verdict.accuracy_loss >= tuning.LARGE_ACCURACY_LOSS:
        message = f"the second graph is {verdict.accuracy_loss:,.0f} times less accurate than the first"
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return verdict


def _what_was_accepted(rules: Rules) -> str:
    accepted = f"a relative L2 error of up to {rules.max_error:g} was accepted"
    if rules.quantizes:
        return f"{accepted}; since the second graph quantizes, only ordinary inputs and your own were judged"
    return accepted + "; overflow on large inputs counts only if every input has a range" * rules.narrows


def ordinary_inputs(
    graph: Graph, shapes: Shapes | None, seed: int, ranges: Ranges | None = None, sizes: SizeBounds | None = None
) -> dict[str, Array]:
    """Random inputs that the graph accepts: indices in range, masks with holes."""
    verify(graph)
    require_runnable(graph)
    with running():
        side = Side(graph, Terms())
        pool = InputPool(
            side, Pair(side.outputs, side.outputs), Settings(shapes, None, ranges, seed, sizes=sizes), ValueCache()
        )
        if pool.refusal:
            raise InputError(f"the graph rejects every random input tried: {pool.refusal}")
        return side.named(pool.main.case.feeds)


def _lack_weights(*graphs: Graph) -> bool:
    return any(next(lacking_data(graph), None) for graph in graphs)


def _as_it_is(graph: Graph) -> Graph:
    return graph


@final
class Checker:
    """Checks one graph against the next, and keeps their values from each check for the one after."""

    def __init__(self, settings: Settings, progress: Progress | None = None) -> None:
        self.settings, self.progress = settings, progress
        self._terms, self._cache = Terms(), ValueCache()
        self._last: tuple[object, Side] | None = None

    def check(self, before: Graph, after: Graph, rules: Rules, end_to_end: bool = False) -> Verdict:
        deadline = time.monotonic() + (self.settings.budget or math.inf)
        verify(before)
        verify(after)
        if not same_opaque_nodes(before, after):
            return Verdict("inconclusive", "the graphs' opaque nodes are not the same, and those cannot run")
        with running():
            mismatch = signature_difference(before, after)
            if _lack_weights(before, after):
                if mismatch:
                    return Verdict("different", str(mismatch), difference=mismatch, input_kind="any input")
                return WeightlessCheck(before, after, self.settings, rules, deadline, self.progress).verdict(end_to_end)
            if mismatch and not lines_up(before, after):
                return self._of_another_signature(before, mismatch)
            task = self._task(before, after, rules, spelled_out)
            verdict = compare(task, end_to_end, deadline, self.progress)
            if mismatch and verdict.status != "different":
                notes = ("the numbers agree",) if verdict.status == "equivalent" else ()
                return replace(self._of_another_signature(before, mismatch), notes=notes)
            if mismatch:
                return replace(verdict, notes=(*verdict.notes, str(mismatch)))
            for hook in LEVEL_HOOKS:
                verdict = hook(task, before, after, verdict)
            if verdict.status == "equivalent" and end_to_end and any(node.op == FUSED for node in after.nodes):
                ends = self.compare_ends(before, after, deadline, rules.max_error)
                return verdict if ends.status == "equivalent" else ends
            return verdict

    def check_runtime(self, graph: Graph, runtime: Runtime, rules: Rules) -> Verdict:
        deadline = time.monotonic() + (self.settings.budget or math.inf)
        require_weights(graph, "checking a runtime")
        require_runnable(graph)
        with running():
            task = self._task(graph, graph, rules, spelled_out)
        return located_in_holders(task, graph, graph, compare_runtime(task, graph, runtime, deadline, self.progress))

    def core(self, before: Graph, after: Graph, rules: Rules) -> tuple[Pair, Arrays] | None:
        """The narrowest part that differs on the user's first sample, with the values of its leaves."""
        if not lines_up(before, after) or not same_opaque_nodes(before, after):
            return None
        task = self._task(before, after, rules, spelled_out)
        if found := first_fault(task, sample := task.pool.own[0]):
            return found[0], sample.values(found[0].leaves)
        trial = task.on(task.whole, sample)
        return (task.whole, sample.values(task.whole.leaves)) if trial and trial.outcome.ruin else None

    def compare_ends(
        self, first: Graph, last: Graph, deadline: float = math.inf, max_error: float | None = None
    ) -> Verdict:
        """Treating matching values as one can hide a small error that later ops amplify; this run shares nothing."""
        rules = Rules(max_error=max_error)
        with running():
            if _lack_weights(first, last):
                return WeightlessCheck(first, last, self.settings, rules, deadline, self.progress).ends()
            return compare_ends(self._task(first, last, rules), deadline)

    def _task(self, before: Graph, after: Graph, rules: Rules, spell: Spelling = _as_it_is) -> Task:
        sides = self._side(at_the_same_sizes(before, after), before, spell), self._side(after, before, spell)
        return Task.of(*sides, self._terms, self._cache, self.settings.for_graph(sides[0].graph), rules)

    def _side(self, graph: Graph, names_from: Graph, spell: Spelling = _as_it_is) -> Side:
        whole = opened(graph, names_from)
        if self._last is None or self._last[0] != (whole, spell):
            require_runnable(whole)
            self._last = (whole, spell), Side(spell(whole), self._terms)
        return self._last[1]

    def _of_another_signature(self, before: Graph, mismatch: Difference) -> Verdict:
        side = self._side(before, before)
        pool = InputPool(side, Pair(side.outputs, side.outputs), self.settings.for_graph(side.graph), self._cache)
        feeds = None if pool.refusal else side.named(pool.main.case.feeds)
        return Verdict("different", str(mismatch), feeds, difference=mismatch, input_kind="any input")
