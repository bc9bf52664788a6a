"""The pass manager: precheck, rewrite, verifier and postcheck, then the numeric comparison."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from npulab.equiv import Verdict
from npulab.equiv.checker import Checker
from npulab.equiv.inputs.settings import Inputs, Ranges, Settings, SizeBounds
from npulab.equiv.numeric.judge import Rules
from npulab.equiv.tuning import LARGE_ACCURACY_LOSS
from npulab.hw_model import load_chip
from npulab.ir import LEVELS, Graph, Shapes, input_shapes, verify
from npulab.ir.analysis.order import lost_control_edge
from npulab.ir.core.limits import check_tensor_bytes
from npulab.ir.formats.opset import allowing_opset
from npulab.passes.allowance import Allowance
from npulab.passes.base import (
    Context,
    Engine,
    EquivalenceError,
    InconclusiveError,
    Pass,
    PassError,
    PostcheckError,
    PrecheckError,
    PrecisionError,
)
from npulab.passes.half_rewrites import Attempt, vetted
from npulab.passes.pipeline import PassLike, default_pipeline, graph_level_count, resolve
from npulab.passes.precision.explanation import report_on, shortfall
from npulab.passes.precision.search import Search
from npulab.passes.precision.target import Target
from npulab.passes.result import Result, Snapshot, Step
from npulab.support.errors import GraphError, InputError, NpulabError

_UNCHANGED = Verdict("equivalent", "the graph is unchanged")
_CONVERSION = "precision"
_CURED = "results change where {} has removed a 16-bit step that overflowed or lost its digits"


def optimize(
    graph: Graph,
    passes: Iterable[PassLike] | PassLike | None = None,
    check: bool = True,
    to: str = "graph",
    chip: Any = "910b2",
    shapes: Shapes | None = None,
    *,
    opset: int | None = None,
    regroup: bool = False,
    precision: Any = None,
    max_error: float | None = None,
    engines: Sequence[Engine] = (),
    strict: bool = False,
    special_values: bool = False,
    inputs: Inputs | None = None,
    ranges: Ranges | None = None,
    sizes: SizeBounds | None = None,
    seed: int = 0,
    budget: float | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Result:
    """Run passes on a graph, and check each against the graph before it.

    Without `passes` the built-in engines, and your `engines`, lower the graph `to` a level. A pass that changes
    results raises EquivalenceError. One whose check is inconclusive is rolled back, or with `strict` raises
    InconclusiveError, as it does where the level cannot be reached without it. The built-in passes keep to the source's
    ONNX opset, unless `opset` allows a later one, and leave alone the floats that feed a discontinuous op, unless
    `regroup` is set. The checker's options are those of `check`; `budget` is for each pass.
    `precision` converts to "float16" or "bfloat16" after the graph's own passes, but for the nodes that must stay
    float32 to keep the relative L2 error on `inputs` within `max_error`. Where none does, it raises PrecisionError.
    `progress` is called before each pass with its name, its number from 0, and the count.
    """
    if not isinstance(graph, Graph):
        verify(graph)
    if to not in LEVELS:
        raise InputError(f"the level must be one of {', '.join(LEVELS)}, not {to!r}")
    graph = allowing_opset(graph, opset)
    settings = Settings(shapes, inputs, ranges, seed, budget, sizes)
    settings.validate(graph)
    chosen = resolve("default" if passes is None else passes, lambda: default_pipeline(graph, to, engines))
    if check:
        _require_runnable_sizes(graph)
    if to != "graph":
        input_shapes(graph, shapes)
    start, checker = Snapshot(graph, load_chip(chip), shapes), Checker(settings) if check else None
    run = _Run(start, to, Allowance(graph, stays_onnx=to == "graph", regroup=regroup), checker, strict, special_values)
    work = [(each.name, partial(run.apply, each)) for each in chosen]
    if precision is not None:
        target = Target(graph, precision, max_error, settings, run.allowance.opsets)
        work.insert(graph_level_count(chosen), (_CONVERSION, partial(run.convert, target)))
    elif max_error is not None:
        raise InputError("the error to allow is that of a conversion, so it needs a precision, such as float16")
    for number, (name, step) in enumerate(work):
        if progress:
            progress(name, number, len(work))
        step()
    return run.finish()


def _require_runnable_sizes(graph: Graph) -> None:
    """Passes leave such a tensor alone, so a model that cannot be run would otherwise end as a success."""
    for node in graph.walk():
        for value in node.outputs:
            if value.type.is_static:
                check_tensor_bytes(value.type.nbytes, f"the result of {node!r}")


class _Run:
    def __init__(
        self,
        start: Snapshot,
        level: str,
        allowance: Allowance,
        checker: Checker | None,
        strict: bool,
        special_values: bool,
    ) -> None:
        self.start = self.current = start
        self.checker, self.strict, self.special_values = checker, strict, special_values
        self.level, self.allowance = level, allowance
        self.steps: list[Step] = []
        # So many steps have been compared end to end already.
        self._settled = 0
        # The steps that regrouped 16-bit arithmetic. Each was compared end to end, and may have cured an overflow.
        self._regrouped: set[int] = set()
        self._cured: list[str] = []
        # Infinite once a pass that declares a loss of accuracy has changed the graph.
        self._max_error: float | None = None

    def apply(self, each: Pass) -> None:
        began, before = time.perf_counter(), self.current.graph
        if self.special_values and each.changes_special_values:
            self.steps.append(Step(each.name, None, (), 0, self.current, self.current, skipped=True))
            return
        context = Context(
            self.current.chip, self.current.shapes, allowance=self.allowance, special_values=self.special_values
        )
        with self._blaming(each, PrecheckError, "refuses its input"):
            each.precheck(before, context)
        verify(before)  # after the precheck, whose own account of a broken graph is the more exact
        attempt = partial(self._attempt, each, context, self.allowance.spare_bytes)
        made, verdict = attempt(frozenset() if self.checker is None else None), None
        if made.sites and self.checker:
            rules = Rules(special_values=self.special_values)
            accepted, verdict, refused = vetted(before, made, attempt, self.checker, rules)
            made = attempt(accepted) if accepted != made.sites.keys() else made
            for site, why in refused.items():
                context.note(f"left {site} as it was, since in 16 bits the rewrite is not safe: {_objection(why)}")
        if verdict is None:
            verdict = self._compare(each, before, made.graph)
        else:
            self._regrouped.add(len(self.steps))
        is_kept, after = verdict is None or verdict.status == "equivalent", made.graph
        start = self.current
        if is_kept and after is not before:
            self.current = replace(start, graph=after, shapes=_still_open(start.shapes, before, after))
        seconds, rejected = time.perf_counter() - began, None if is_kept else after
        self.steps.append(Step(each.name, verdict, tuple(context.notes), seconds, start, self.current, rejected))

    def _attempt(self, each: Pass, context: Context, spare_bytes: int, half_sites: Set[str] | None) -> Attempt:
        before, allowance = self.current.graph, self.allowance
        allowance.spare_bytes, allowance.open_half_sites, allowance.half_sites = spare_bytes, half_sites, {}
        with self._blaming(each, PassError, "failed"):
            after = each.run(before, context)
        with self._blaming(each, PostcheckError, "gave a bad graph"):
            if not isinstance(after, Graph):
                raise GraphError(f"it returned {type(after).__name__}, not a graph")
            verify(after, verified=before)
            if edge := lost_control_edge(before, after):
                raise GraphError(f"{edge[1]!r} no longer waits for {edge[0]!r}")
            each.postcheck(after, context)
        return Attempt(after, allowance.half_sites)

    def _compare(self, each: Pass, before: Graph, after: Graph) -> Verdict | None:
        if self.checker is None or after is before:
            return self.checker and _UNCHANGED
        max_error = math.inf if each.loses_accuracy else None
        self._max_error = self._max_error or max_error
        verdict = self.checker.check(before, after, Rules(each.exact, self.special_values, max_error))
        if verdict.status == "different" and verdict.difference and verdict.difference.kind == "accuracy":
            reason = f"is far less accurate, and does not declare loses_accuracy: {_summary(verdict)}"
            self._fail(EquivalenceError, each.name, reason, verdict, after)
        if verdict.status == "different":
            self._fail(EquivalenceError, each.name, f"changed the results: {_summary(verdict)}", verdict, after)
        if verdict.accuracy_loss >= LARGE_ACCURACY_LOSS and not each.loses_accuracy:
            reason = f"is {verdict.accuracy_loss:,.0f} times less accurate, and does not declare loses_accuracy"
            self._fail(EquivalenceError, each.name, reason, verdict, after)
        if verdict.status == "inconclusive" and self.strict:
            self._fail(InconclusiveError, each.name, f"could not be checked: {_summary(verdict)}", verdict, after)
        lowers = after.level != before.level or after.has_plan > before.has_plan
        if verdict.status == "inconclusive" and lowers and self.level != "graph":
            reason = f"could not be checked, and the {self.level} level needs it: {_summary(verdict)}"
            self._fail(InconclusiveError, each.name, reason, verdict, after)
        return verdict

    def convert(self, target: Target) -> None:
        """The checker's extreme inputs overflow any narrow graph, so the measured error is this step's verdict."""
        began, start = time.perf_counter(), self.current
        if start.graph.level != "graph":
            raise InputError(f"the passes reach the {start.graph.level} level, where the precision is fixed")
        self._compare_ends()
        search = Search(start.graph, target, start.chip)
        best = search.best()
        report = report_on(search, best)
        if not search.meets(best):
            verdict = Verdict("different", report.summary, error=best.error, notes=report.notes)
            refused = verdict if best.error > target.max_error else None
            raise PrecisionError(_CONVERSION, shortfall(search, best), self._so_far(), refused, best.graph)
        if best.narrow:
            verify(best.graph)
        self.current = replace(start, graph=best.graph if best.narrow else start.graph)
        verdict = Verdict(
            "equivalent", f"within the stated error: {report.summary}", error=best.error, notes=report.notes
        )
        notes = tuple(f"{each.name} stays float32: {each.reason}" for each in report.kept)
        seconds = time.perf_counter() - began
        self.steps.append(Step(_CONVERSION, verdict, notes, seconds, start, self.current, precision=report))
        self._settled = len(self.steps)

    def finish(self) -> Result:
        first, last = self.start.graph, self.current.graph
        verify(first)
        if LEVELS.index(last.level) < LEVELS.index(self.level):
            raise InputError(f"these passes stop at the {last.level} level; add default to them to reach {self.level}")
        verdict = self._compare_ends()
        converted = next((step.verdict for step in self.steps if step.precision and step.changed), None)
        if converted is not None and verdict is not None and verdict.status == "equivalent":
            verdict = converted
        return Result(tuple(self.steps), verdict, self.start, self._advice())

    def _compare_ends(self) -> Verdict | None:
        """The current graph against the last one that was settled, with nothing shared."""
        steps = list(enumerate(self.steps))[self._settled :]
        if self.checker is None or not any(step.changed for _, step in steps):
            return self.checker and _UNCHANGED
        first = steps[0][1].before
        compare = partial(self.checker.compare_ends, max_error=self._max_error)
        verdict = compare(first, self.current.graph)
        for number, step in steps if verdict.status == "different" else ():
            if step.changed and (verdict := compare(first, step.graph)).status == "different":
                if number in self._regrouped and step.verdict is not None:
                    self._cured.append(step.name)
                    first, verdict = step.graph, replace(step.verdict, proved=False)
                    continue
                self.steps, self.current = self.steps[:number], step._start
                reason = f"made a small error that later ops amplify: {_summary(verdict)}"
                self._fail(EquivalenceError, step.name, reason, verdict, step.graph)
        return verdict

    def _advice(self) -> tuple[str, ...]:
        advice = self.allowance.advice()
        if self.checker is None and (closed := self.allowance.closed_to):
            advice.append(
                f"{', '.join(closed)} left 16-bit arithmetic alone, since only a check can clear its rewrites"
            )
        advice += [_CURED.format(name) for name in self._cured]
        if skipped := [step.name for step in self.steps if step.skipped]:
            advice.append(f"skipped, since they may change special values: {', '.join(skipped)}")
        if count := len(self.start.graph.defaults):
            inputs = f"{count} inputs have default values" if count > 1 else "1 input has a default value"
            advice.append(f"{inputs}, which nothing can be folded into; --freeze-defaults makes them constants")
        return tuple(advice)

    def _fail(self, kind: type[PassError], name: str, reason: str, verdict: Verdict, rejected: Graph) -> NoReturn:
        raise kind(name, reason, self._so_far(), verdict, rejected)

    def _so_far(self) -> Result:
        return Result(tuple(self.steps), None, self.start, stopped=True)

    @contextmanager
    def _blaming(self, each: Pass, kind: type[PassError], what: str) -> Iterator[None]:
        try:
            yield
        except NpulabError as error:
            raise kind(each.name, f"{what}: {error}", self._so_far()) from error
        except (Exception, SystemExit) as error:  # a user's pass may raise anything
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"
            raise kind(each.name, f"{what}: {cause}", self._so_far()) from error


def _still_open(shapes: Shapes | None, before: Graph, after: Graph) -> Shapes | None:
    """The sizes of symbols that a pass has fixed have been used."""
    fixed = set(before.symbols).difference(after.symbols, (value.name for value in after.inputs))
    return shapes and {name: shape for name, shape in shapes.items() if name not in fixed}


def _summary(verdict: Verdict) -> str:
    return verdict.reason + (f"; first at {verdict.location}" if verdict.location else "")


def _objection(verdict: Verdict) -> str:
    return f"it is {verdict.accuracy_loss:,.0f} times less accurate" if verdict else verdict.reason
