"""One check from start to verdict: whole graphs, then their changed regions, then whatever is still in doubt."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from npulab.equiv.cache import Sample
from npulab.equiv.doubts import Doubt, Inquiry
from npulab.equiv.judge import CLEAR, VISIBLE, Finding
from npulab.equiv.locate import locate
from npulab.equiv.matching import Matcher, right_but_for_shape
from npulab.equiv.narrow import narrowest
from npulab.equiv.pair import Pair
from npulab.equiv.probes import ORDINARY
from npulab.equiv.regions import Alignment
from npulab.equiv.sizes import spell_sizes
from npulab.equiv.trials import Evidence, OutOfTimeError, ShownError, Trials
from npulab.equiv.verdict import Difference, Location, Verdict
from npulab.ir import bind_symbols
from npulab.support.errors import InputError


class Comparison(Trials):
    def decide(self, end_to_end: bool, deadline: float) -> Verdict:
        self.deadline, doubt, is_late = deadline, None, False
        try:
            self._compare_accepted_shapes()
            if self.whole.before == self.whole.after:
                return Verdict("equivalent", "both have the very same structure, once constants are evaluated")
            if self.stock.main is None:
                return Verdict("inconclusive", f"the first graph rejects every input tried: {self.stock.refusal}")
            for sample in self.samples() if self.is_small else ():
                self.on_whole(sample)
            if not self._evidence(VISIBLE):
                doubt = Inquiry(self).settle()
            if end_to_end and not self.is_small:
                self.on_whole(self.stock.main, replace(self.rules, screened=True))
        except ShownError:
            pass
        except OutOfTimeError:
            is_late = True
        self.deadline = math.inf  # what is left is to say where
        if evidence := self._evidence(VISIBLE):
            return self._different(evidence)
        if is_late:
            done = f"after {self.count} trials, which showed no clear difference"
            return Verdict("inconclusive", f"the budget of {self.settings.budget:g} s ran out {done}")
        return self._without_counterexample(doubt)

    def compare_ends(self) -> Verdict:
        """The one unmerged comparison that ends a pipeline, whose passes have each been checked."""
        if self.whole.before != self.whole.after and self.stock.main:
            with suppress(ShownError):
                self.on_whole(self.stock.main, replace(self.rules, screened=True))
        if evidence := self._evidence(CLEAR):
            return self._different(evidence)
        return Verdict("equivalent", "the last graph agrees with the first, run side by side", error=self.error)

    def hand_on_values(self) -> None:
        """Let the next check find the second graph's values under those of the first that they matched."""
        if self.whole.before != self.whole.after:
            for own, old in self.alignment.partners.items():
                if own is not old and own not in self.alignment.uncut and own not in self.before.values:
                    own.stand_in = old.stand_in or old

    def core(self, sample: Sample) -> tuple[Pair, Location] | None:
        """Cut the graphs on the counterexample itself, and narrow the first region that differs there."""
        alignment = Alignment(self.before, self.after, self.terms, Matcher(self.before, sample).match)

        def differs(pair: Pair, trusting: bool = False) -> Finding | None:
            outcome = self.on(pair, sample)
            return outcome and (outcome.finding or next(iter(outcome.unexplained if trusting else ()), None))

        for trusting in (False, True):
            for region in alignment.regions:
                if finding := differs(region.pair, trusting):
                    pair, finding = narrowest(alignment, region.pair, differs) or (region.pair, finding)
                    return pair, locate(alignment, region, pair, finding, right_but_for_shape(pair, sample))
        return None

    def _compare_accepted_shapes(self) -> None:
        """A second graph whose inputs are fixed, or tied to each other, refuses shapes that the first takes."""
        old, new = ({value.name: value.shape for value in side.graph.inputs} for side in (self.before, self.after))
        if all(old[name] == shape for name, shape in new.items()) or self.stock.main is None:
            return
        for sizes in (self.stock.main.case.sizes, self.stock.small.case.sizes, *self.stock.other_sizes(())):
            slots = self.stock.feeder.slots(sizes) or ()
            try:
                bind_symbols(self.after.graph, {name: slot.shape for name, slot in zip(old, slots) if name in new})
            except InputError as error:
                if sample := self.stock.accepted(self.stock.feeder.cases(ORDINARY, sizes)):
                    refusal = Difference("signature", f"only the second graph refuses these shapes: {error}")
                    self.record(sample.case, Finding(-1, refusal, math.inf))

    def _evidence(self, clarity: float) -> Evidence | None:
        return self.best if self.best and self.best.finding.clarity >= clarity else None

    def _described(self, evidence: Evidence) -> tuple[Difference, Location | None]:
        output, difference = evidence.finding.output, evidence.finding.difference
        if output < 0:
            return difference, None
        core = self.core(self.cache.sample(evidence.case))
        name = "" if difference.kind == "error" else self.before.graph.outputs[output].name
        return replace(difference, name=name), core[1] if core else None

    def _different(self, evidence: Evidence) -> Verdict:
        difference, location = self._described(evidence)
        feeds = self.before.named(evidence.case.feeds)
        return Verdict("different", str(difference), feeds, location, difference, str(evidence.case))

    def _without_counterexample(self, doubt: Doubt | None) -> Verdict:
        if doubt:
            location = locate(self.alignment, doubt.region, doubt.region.pair, doubt.finding)
            how = "the outputs do not show it" if doubt.sample else "no graph input was found that leads there"
            reason = f"a changed region differs on {doubt.case}, but {how}"
            return Verdict("inconclusive", reason, location=location, difference=location.difference)
        if self.best:
            difference, place = self._described(self.best)
            reason = f"float64 shows a difference too small for the declared dtypes to show clearly: {difference}"
            return Verdict("inconclusive", reason, None, place, difference, str(self.best.case))
        if blind := self._never_compared():
            return Verdict("inconclusive", f"{blind[0]} was NaN, or lost in noise, on every input tried")
        # Rounding is lucky now and then, so one probe alone does not count.
        loss = max((sorted(each)[-2] for each in self.losses.values() if len(each) > 1), default=1.0)
        notes = {
            "NaN, infinity or the sign of zero differ; special_values=True counts that": self.special_values_differ,
            "some integers or booleans flip, where rounding noise explains it": self.flipped,
        }
        return Verdict(
            "equivalent",
            f"no difference on {self._what_was_tried()} (a test, not a proof)",
            error=self.error,
            accuracy_loss=loss,
            notes=tuple(note for note, holds in notes.items() if holds),
        )

    def _never_compared(self) -> list[str]:
        if self.is_small:
            ends = enumerate(zip(self.before.graph.outputs, self.whole.before, self.whole.after))
            return [value.name for at, (value, a, b) in ends if a is not b and at not in self.compared[self.whole]]
        return [self.after.values[each.end].name for each in self.alignment.regions if not self.compared[each.pair]]

    def _what_was_tried(self) -> str:
        sizes, regions = {spell_sizes(sample.case.sizes) for sample in self.tried.values()}, len(self.alignment.regions)
        text = f"{len(self.tried)} inputs" + (f" at {len(sizes)} sizes" if len(sizes) > 1 else "")
        if alone := self.count - len(self.outcomes):
            text += f", and {alone} more on the " + (f"{regions} changed regions" if regions > 1 else "changed region")
        return text
