"""The order of a check without weights: align by structure, decide each distinct region, grow it, confirm."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from npulab.equiv import tuning
from npulab.equiv.align.regions import Alignment, Region
from npulab.equiv.align.signature import at_the_same_sizes, opened
from npulab.equiv.decide.comparison import Progress, compare
from npulab.equiv.decide.verdicts import OUT_OF_REACH
from npulab.equiv.inputs.settings import Settings
from npulab.equiv.inputs.sizes import symbols_of
from npulab.equiv.inputs.task import Task
from npulab.equiv.levels.holders import in_holders
from npulab.equiv.levels.memory import by_addresses
from npulab.equiv.numeric.band import FAINT
from npulab.equiv.numeric.deadline import OutOfTimeError
from npulab.equiv.numeric.judge import Rules
from npulab.equiv.numeric.terms import Side, Terms
from npulab.equiv.verdict import Coverage, Verdict
from npulab.equiv.weightless.draws import with_draws
from npulab.equiv.weightless.filling import filled, largest_tensor, unfactored
from npulab.equiv.weightless.guessing import Guesses
from npulab.equiv.weightless.outliers import with_outliers
from npulab.equiv.weightless.parts import Part, feeding_weights, in_context, part_of
from npulab.equiv.weightless.sources import dequantized, from_sources, numbered, unknown_weight
from npulab.equiv.weightless.whole import Whole, first_evidence, given_sizes, samples_with
from npulab.interp.step.nodes import require_implemented
from npulab.ir import Array, Graph
from npulab.support.errors import LimitError

_SAME = "both have the very same structure, so no made-up weights were needed"


class WeightlessCheck:
    """One comparison. Use it inside `running()`."""

    def __init__(
        self, before: Graph, after: Graph, settings: Settings, rules: Rules, deadline: float, progress: Progress | None
    ) -> None:
        self.given = before, after
        self.settings, self.rules, self.deadline, self.progress = settings, rules, deadline, progress
        graphs = [from_sources(opened(graph, before)) for graph in (at_the_same_sizes(before, after), after)]
        for graph in graphs:
            require_implemented(graph)
        self.unknown = unknown_weight(*graphs)
        drawn = with_draws(*dequantized(*numbered(*graphs)))
        self.whole = Whole(*drawn, settings.for_graph(drawn[0]), rules, deadline)
        self._verdicts: dict[object, Verdict] = {}

    @property
    def graphs(self) -> tuple[Graph, Graph]:
        return self.whole.before, self.whole.after

    def verdict(self, end_to_end: bool) -> Verdict:
        if self.unknown:
            return by_addresses(*self.given, Verdict("inconclusive", self.unknown))
        verdict = self._of_input_shapes()
        if verdict.status == "equivalent":
            verdict = self._of_regions()
        if verdict.status != "different" and not verdict.proved:
            verdict = self._on_outliers(verdict)
        if verdict.status == "equivalent" and end_to_end and verdict.coverage.regions:
            ends = self.ends()
            if ends.status != "equivalent":
                return ends
            verdict = replace(verdict, error=max(verdict.error, ends.error), notes=verdict.notes + ends.notes)
        return by_addresses(*self.given, self._located(verdict))

    def ends(self) -> Verdict:
        """The unmerged run, for errors that later ops amplify. Every changed region has been decided before it."""
        if self.unknown:
            return Verdict("inconclusive", self.unknown)
        terms = Terms()
        if Side(self.graphs[0], terms).outputs == Side(self.graphs[1], terms).outputs:
            return Verdict("equivalent", _SAME)
        try:
            return self._located(self.whole.side_by_side())
        except LimitError as error:
            reason = f"the whole graphs were not run side by side: {error}"
        if self.rules.max_error not in (None, float("inf")):
            return Verdict("inconclusive", f"the error at the outputs is not known, since {reason}")
        return Verdict(
            "equivalent", "no changed region differs on made-up weights", notes=(reason,), made_up_weights=True
        )

    def _on_outliers(self, usual: Verdict) -> Verdict:
        """They get a round of their own, since they would drown a small fault. Other regions keep their verdicts."""
        if not (graphs := with_outliers(*self.graphs)):
            return usual
        again = copy.copy(self)
        again.whole = replace(self.whole, before=graphs[0], after=graphs[1])
        verdict = again._of_regions()
        return verdict if verdict.status == "different" or (usual and not verdict) else usual

    def _located(self, verdict: Verdict) -> Verdict:
        return replace(verdict, location=in_holders(verdict.location, self.graphs, *self.given))

    def _of_input_shapes(self) -> Verdict:
        """Regions take their types from the first graph, and so cannot show that the second refuses some."""
        names = [value.name for value in self.graphs[0].inputs]
        before, after = (Graph(g.name, g.inputs, (), tuple(g.values[name] for name in names)) for g in self.graphs)
        return compare(Task.apart(before, after, self.whole.settings, self.rules), deadline=self.deadline)

    def _of_regions(self) -> Verdict:
        terms = Terms()
        before, after = (Side(graph, terms) for graph in self.graphs)
        guesses = Guesses(before, after)
        alignment = Alignment(before, after, terms, guesses.match)
        # What first differed, and how often it has grown since. A guess may be wrong, or later ops may undo a change.
        cause: tuple[Region, Part, Verdict] | None = None
        growths = 0
        while True:
            cleared: list[tuple[Part, Verdict]] = []
            for region in alignment.regions:
                is_grown = bool(cause and _overlap(region, cause[0]))
                part, verdict = self._decided(region, alignment, guesses, is_grown)
                if verdict.status != "equivalent":
                    break
                cleared.append((part, verdict))
            else:
                return _of_cleared(cleared)
            if cause is None or not is_grown:
                cause, growths = (region, part, verdict), 0
            if not verdict.difference:
                return _in_a_region(cause[2])
            if region.is_output or growths == tuning.WIDENINGS:
                return self._confirmed(*cause[1:], feeding_weights(cause[0], guesses.weights))
            alignment, growths = alignment.widened(self._like(region, alignment)), growths + 1

    def _like(self, region: Region, alignment: Alignment) -> Iterator[Region]:
        """The region, and those of its form, which will need to grow as it does."""
        form = self._part(region, alignment).form
        for other in alignment.regions:
            if len(other.pair.steps) == len(region.pair.steps) and self._part(other, alignment).form == form:
                yield other

    def _part(self, region: Region, alignment: Alignment) -> Part:
        return part_of(region.pair, alignment, self.settings.ranges or {})

    def _decided(self, region: Region, alignment: Alignment, guesses: Guesses, is_grown: bool) -> tuple[Part, Verdict]:
        """On any values of its leaves; or else on those that the ops before it can give."""
        known = [each.counterexample for each in self._verdicts.values() if is_grown and each.counterexample]
        verdict = self._verdict_on(part := self._part(region, alignment), known)
        if verdict.status == "equivalent" and verdict.accuracy_loss < tuning.LARGE_ACCURACY_LOSS:
            return part, verdict
        deeper = in_context(region, alignment, guesses.weights)
        if deeper.leaves == region.pair.leaves:
            return part, verdict
        placed = self._verdict_on(grown := part_of(deeper, alignment, self.settings.ranges or {}), known)
        is_better = placed.status == "equivalent" or (placed.status, verdict.status) == ("different", "inconclusive")
        return (grown, placed) if is_better else (part, verdict)

    def _verdict_on(self, part: Part, known: Sequence[Mapping[str, Array]]) -> Verdict:
        if time.monotonic() > self.deadline:
            done = f"after {len(self._verdicts)} distinct regions"
            return Verdict("inconclusive", f"the budget of {self.settings.budget or 0:g} s ran out {done}")
        if part.form not in self._verdicts:
            try:
                self._verdicts[part.form] = self._compared(part, known)
            except LimitError as error:
                at = next(iter((*part.after.nodes[::-1], *part.before.nodes[::-1])), None)
                self._verdicts[part.form] = Verdict("inconclusive", f"{at or 'it'} is too large to run: {error}")
        return self._verdicts[part.form]

    def _compared(self, part: Part, known: Sequence[Mapping[str, Array]]) -> Verdict:
        """`known` holds values on which it differed before it grew. They come first: a large part gets few probes."""
        graphs = filled(part.before, part.after, self.settings.seed, probed=True)
        both, symbols = (graphs.before, graphs.after), symbols_of(part.before.inputs)
        if (largest := max(largest_tensor(graph, {}) for graph in both)) > tuning.LARGEST_TENSOR:
            raise LimitError(f"a tensor has {largest:,} elements; check it at smaller shapes")
        main = next(filter(None, given_sizes(self.graphs[0], self.whole.settings)), {})
        is_too_large = max(largest_tensor(graph, main) for graph in both) > tuning.LARGEST_TENSOR
        shapes = {name: size for name, size in main.items() if name in part.before.symbols and not is_too_large}
        limits = {name: ends for name, ends in (self.whole.settings.sizes or {}).items() if name in symbols}
        settings = Settings(
            shapes, None, {**part.ranges, **graphs.ranges}, self.settings.seed, self.settings.budget, limits
        )
        task = Task.apart(*both, settings, self.rules)
        names = {value.name for value in part.before.inputs}
        again = (sample for found in known[::-1] if names & found.keys() for sample in samples_with(task, found))
        if evidence := first_evidence(task, again, FAINT):
            return Verdict("inconclusive", "it still differs", difference=evidence.finding.difference)
        verdict = compare(task, deadline=self.deadline, progress=self.progress)
        if OUT_OF_REACH in verdict.notes and part.has_weights:
            reason = "it differs on values that made-up weights do not lead to, though the real ones may"
            verdict = Verdict("inconclusive", reason)
        return replace(verdict, location=unfactored(verdict.location, graphs))

    def _confirmed(self, part: Part, suspect: Verdict, feeding: Collection[str]) -> Verdict:
        try:
            verdict = self.whole.showing(suspect, part.before, feeding)
            why = "no graph inputs and made-up weights were found that take it to the outputs"
        except OutOfTimeError:
            verdict, why = None, f"the budget of {self.settings.budget or 0:g} s ran out before the outputs showed it"
        except LimitError as error:
            verdict, why = None, f"the whole graphs cannot be run to confirm it: {error}"
        if verdict is not None:
            return verdict
        reason = f"a changed region differs{f' on {suspect.input_kind}' if suspect.input_kind else ''}, but {why}"
        difference = suspect.location.difference if suspect.location else None
        return Verdict("inconclusive", reason, location=suspect.location, difference=difference, made_up_weights=True)


def _overlap(region: Region, other: Region) -> bool:
    return not set(other.pair.changed_steps).isdisjoint(region.pair.steps)


def _in_a_region(verdict: Verdict) -> Verdict:
    reason = f"in a changed region, {verdict.reason}"
    return Verdict("inconclusive", reason, location=verdict.location, made_up_weights=True)


def _of_cleared(cleared: Sequence[tuple[Part, Verdict]]) -> Verdict:
    if not cleared:
        return Verdict("equivalent", _SAME, proved=True)
    verdicts = list({part.form: verdict for part, verdict in cleared}.values())
    covered = [verdict.coverage for verdict in verdicts]
    spans = [(name, ends) for each in covered for name, ends in each.sizes.items()]
    proofs = sum(verdict.proved and not part.has_weights for part, verdict in cleared)

    def gathered(field: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(item for each in covered for item in getattr(each, field)))

    coverage = Coverage(
        inputs=sum(each.inputs for each in covered),
        sizes={
            name: (min(e[0] for n, e in spans if n == name), max(e[1] for n, e in spans if n == name))
            for name, _ in spans
        },
        branches=gathered("branches"),
        untried=gathered("untried"),
        regions=len(cleared),
        proved_regions=proofs,
        unreachable=gathered("unreachable"),
        distinct_regions=len(verdicts),
    )
    counts = f"{len(cleared)} changed region{'s' * (len(cleared) > 1)}, decided as {len(verdicts)} distinct"
    return Verdict(
        "equivalent",
        f"proved equal in {counts}, so no made-up weights were needed"
        if proofs == len(cleared)
        else f"on made-up weights, no difference in {counts} (a test, not a proof)",
        error=max(verdict.error for verdict in verdicts),
        accuracy_loss=max(verdict.accuracy_loss for verdict in verdicts),
        notes=tuple(dict.fromkeys(note for verdict in verdicts for note in verdict.notes)),
        proved=proofs == len(cleared),
        coverage=coverage,
        made_up_weights=proofs < len(cleared),
    )
