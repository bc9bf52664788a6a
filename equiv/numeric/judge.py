"""Judges a pair on one set of inputs, against the noise that it measures there."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import final

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.accuracy import excess_over, output_error, ruin_of
from npulab.equiv.numeric.band import CLEAR, PLAIN, VISIBLE, Results, against_band, is_close, relative_error
from npulab.equiv.numeric.control import TooManyRoundsError
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.reruns import Reruns, picked, take
from npulab.equiv.numeric.runs import Executed, Traced
from npulab.equiv.numeric.terms import Arrays, Runner, cone, declared
from npulab.equiv.verdict import Difference
from npulab.ir import Array, DType, dims
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError

# These give an infinity or a NaN at a plain finite value, without any overflow.
_POLES = ("Log", "Log1p", "Sqrt", "Atanh", "Acosh", "Asin", "Acos")


@dataclass(frozen=True)
class Rules:
    exact: bool = False
    special_values: bool = False
    # How far apart rounding may take the results, as a relative L2 error. None allows half of the output's digits.
    max_error: float | None = None
    # The second graph quantizes, which rounds in float64 too, so that `max_error` bounds any difference. It was made
    # for usual inputs, and is held to no others.
    quantizes: bool = False
    # The second graph is narrower on purpose, so it may overflow on inputs that the user does not expect.
    narrows: bool = False
    # What a runtime under test computes in, where that is narrower than the graph's dtypes.
    precision: DType | None = None
    # Spare the wide runs where the declared ones are as close as rounding leaves them. It is for dear pairs that
    # have been judged in full on other inputs, where only an error that can be seen is still of interest.
    screened: bool = False


@dataclass(frozen=True)
class Finding:
    output: int
    difference: Difference
    clarity: float


@final
@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    # Gross differences in the declared dtypes that noise could explain. They count once a region shows the cause.
    unexplained: list[Finding] = field(default_factory=list)
    # Right in theory, but rounding takes too much of it. That is looked for on everyday inputs alone.
    ruin: Finding | None = None
    flipped: bool = False
    compared: set[int] = field(default_factory=set)
    error: float = 0.0
    accuracy_loss: float | None = None
    special_values_differ: bool = False
    # Whether the declared runs gave the very same elements.
    is_identical: bool = False
    executed: frozenset[Executed] = frozenset()
    # Why the second graph did not end where the first did.
    endless: str | None = None

    @property
    def finding(self) -> Finding | None:
        return max(self.findings, key=lambda finding: finding.clarity, default=None)

    @property
    def is_calm(self) -> bool:
        """Nothing in it calls for a closer look."""
        is_lossy = (self.accuracy_loss or 1) >= tuning.FAR_WORSE
        return not (self.findings or self.unexplained or self.ruin or self.flipped or self.endless or is_lossy)


@dataclass(frozen=True)
class Provenance:
    """What is known of where a trial's inputs come from."""

    special: bool = False  # NaN or infinity was put into them on purpose
    own: bool = False  # the user gave them
    everyday: bool = False  # they are ordinary or the user's, so that lost accuracy is a fault
    recall: Runner = declared  # it may know what steps gave on these inputs before
    usual: bool = False  # they are ordinary, at whatever size, or the user's
    bounded: bool = False  # they all lie within ranges that the user gave


def judge(pair: Pair, feeds: Arrays, rules: Rules, provenance: Provenance) -> Outcome:
    """Raises RejectedError where the original refuses the inputs."""
    try:
        before, after = pair.run(feeds, traced := Traced(provenance.recall))
    except TooManyRoundsError as error:
        return Outcome(endless=str(error))
    except ExecutionError as error:
        return Outcome([Finding(0, Difference("error", f"only the second graph fails: {error}"), math.inf)])
    trial = _Trial(reruns := Reruns(pair, feeds), rules, provenance)
    outcome = trial.outcome
    for output, (a, b) in enumerate(zip(before, after)):
        trial.compare(output, a, b)
        if provenance.everyday and not (outcome.findings or outcome.ruin):
            outcome.ruin = _ruin(reruns, output, a, b, rules)
    outcome.is_identical = all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in zip(before, after))
    if trial.has_special_inputs and not rules.special_values:
        differ = outcome.special_values_differ or bool(outcome.findings)
        return Outcome(special_values_differ=differ, is_identical=outcome.is_identical)
    outcome.executed = frozenset(traced.executed)
    if outcome.findings and (undefined := set(reruns.watched.undefined).intersection(pair.old_steps)):
        # What follows from those proves nothing.
        sources = [cone([root], pair.leaves.__contains__)[0] for root in pair.before]
        outcome.findings = [each for each in outcome.findings if undefined.isdisjoint(sources[each.output])]
        outcome.unexplained = [each for each in outcome.unexplained if undefined.isdisjoint(sources[each.output])]
    return outcome


def _ruin(reruns: Reruns, output: int, a: Array, b: Array, rules: Rules) -> Finding | None:
    detail = ruin_of(reruns, output, a, b) if rules.max_error is None else excess_over(rules.max_error, a, b)
    if detail is None:
        return None
    gaps = np.nan_to_num(np.abs(a.astype(np.float64) - b.astype(np.float64)), nan=0, posinf=0)
    return Finding(output, replace(_at("accuracy", int(gaps.argmax()), a, b), detail=detail), PLAIN)


class _Trial:
    """Compares the outputs one by one, with further runs only as far as it needs them."""

    def __init__(self, reruns: Reruns, rules: Rules, provenance: Provenance) -> None:
        self.reruns, self.pair, self.rules, self.provenance = reruns, reruns.pair, rules, provenance
        self.outcome = Outcome()

    @property
    def has_special_inputs(self) -> bool:
        return self.provenance.special or (self.reruns.has_nan_or_plus_infinity and not self.provenance.own)

    def compare(self, output: int, a: Array, b: Array) -> None:
        if a.shape != b.shape and self._noise_moves_the_shape(output, a, b):
            self.outcome.flipped = True
        elif (a.shape, a.dtype) != (b.shape, b.dtype):
            types = [each.dtype.name + dims.spell(each.shape) for each in (a, b)]
            self._report(output, Difference("signature", "it is {} before and {} after".format(*types)), math.inf)
        elif self.rules.quantizes and not self.provenance.usual:
            return
        elif self._is_within_stated_error(a, b):
            self.outcome.error = max(self.outcome.error, relative_error(a, b))
            self.outcome.compared.add(output)
        elif a.dtype in dtypes.FLOATS:
            self._compare_floats(output, a, b)
        else:
            self._compare_integers(output, a, b)

    def _is_within_stated_error(self, a: Array, b: Array) -> bool:
        return self.rules.quantizes and 0 < output_error(b, a) <= (self.rules.max_error or 0)

    def _noise_moves_the_shape(self, output: int, a: Array, b: Array) -> bool:
        """A flip before NonZero changes how many elements come out."""
        if self.rules.exact or not self.pair.can_flip or a.ndim != b.ndim:
            return False
        others = chain([self.reruns.wide], map(self.reruns.perturbed, range(tuning.PERTURBED_RUNS)))
        return any(runs and [side[output].shape for side in runs] != [a.shape, b.shape] for runs in others)

    def _compare_integers(self, output: int, a: Array, b: Array) -> None:
        differs = np.flatnonzero(a != b)
        roots = self.pair.before[output], self.pair.after[output]
        if differs.size and not self.rules.exact and not self.pair.inexact.isdisjoint(roots):
            self.outcome.unexplained.append(Finding(output, _at("value", differs[0], a, b), CLEAR))
            wide_a, wide_b = picked(self.reruns.wide, output, a, differs)
            steady = wide_a != wide_b
            if not steady.all():
                self._look_for_inner_overflow(output, a, b, differs[~steady])
            for number in range(tuning.PERTURBED_RUNS):
                if steady.any():
                    moved_a, moved_b = picked(self.reruns.perturbed(number), output, a, differs)
                    steady &= (moved_a == wide_a) & (moved_b == wide_b)
            self.outcome.flipped |= not steady.all()
            if 2 * differs.size > a.size and not steady.any():
                return
            differs = differs[steady]
        self.outcome.compared.add(output)
        if differs.size:
            self._report(output, _at("value", differs[0], a, b), math.inf)

    def _compare_floats(self, output: int, a: Array, b: Array) -> None:
        if self.rules.screened and not self.rules.exact and not self.rules.special_values and is_close(a, b):
            if error := float(np.abs(a - b).max()):
                self.outcome.error = max(self.outcome.error, error / float(np.abs(a).max()))
            self.outcome.compared.add(output)
            return
        finite_a, finite_b = np.isfinite(a), np.isfinite(b)
        finite = finite_a & finite_b
        unequal = a != b
        if not finite.all():
            unequal &= ~(np.isnan(a) & np.isnan(b))
            self._compare_one_sided(output, a, b, np.flatnonzero(finite_a != finite_b))
            self._compare_unlike(output, a, b, np.flatnonzero(unequal & ~finite_a & ~finite_b))
        flipped_zeros = (a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))
        if flipped_zeros.any():
            self._report_special(output, _at("special", np.flatnonzero(flipped_zeros)[0], a, b), VISIBLE)
        if not (unequal & finite).any():
            if a.size == 0 or not np.isnan(a).all():
                self.outcome.compared.add(output)
            return
        places = np.arange(a.size) if finite.all() else np.flatnonzero(finite)
        self._compare_finite(output, a, b, places)

    def _compare_unlike(self, output: int, a: Array, b: Array, places: Array) -> None:
        """Neither is finite, and they differ. That is a fault unless an overflow or the sign of a zero may decide."""
        if places.size and not self.has_special_inputs and not self.reruns.is_emptied and not self.pair.divides:
            wide_a, wide_b = picked(self.reruns.wide, output, a, places)
            ours, theirs = (np.nan_to_num(take(each, places).astype(np.float64), nan=0) for each in (a, b))
            same = (np.nan_to_num(wide_a, nan=0) == ours) & (np.nan_to_num(wide_b, nan=0) == theirs)
            if same.any() and all(step.node.op in _POLES for step in self.reruns.watched.overflows):
                self._report(output, _at("overflow", places[same][0], a, b), CLEAR)
                return
        if places.size:
            self._report_special(output, _at("special", places[0], a, b), PLAIN)

    def _compare_one_sided(self, output: int, a: Array, b: Array, one_sided: Array) -> None:
        if not one_sided.size:
            return
        is_excused = self.has_special_inputs | (self.reruns.is_emptied & ~np.isfinite(take(a, one_sided)))
        if is_excused.any():
            self._report_special(output, _at("special", one_sided[is_excused][0], a, b), PLAIN)
        if not (one_sided := one_sided[~is_excused]).size:
            return
        first = _at("overflow", one_sided[0], a, b)
        if self.rules.exact:
            self._report(output, first, PLAIN)
            return
        self.outcome.unexplained.append(Finding(output, first, CLEAR))
        wide_a, wide_b = map(np.isfinite, picked(self.reruns.wide, output, a, one_sided))
        in_theory = wide_a != wide_b
        for number in range(tuning.PERTURBED_RUNS):
            if in_theory.any():
                moved_a, moved_b = map(np.isfinite, picked(self.reruns.perturbed(number), output, a, one_sided))
                in_theory &= (moved_a == wide_a) & (moved_b == wide_b)
        in_practice = (wide_a == wide_b) & self._persists(output, a, one_sided) if not in_theory.any() else in_theory
        if in_practice.any():
            self._report(output, _at("overflow", one_sided[in_practice][0], a, b), PLAIN)

    def _compare_finite(self, output: int, a: Array, b: Array, places: Array) -> None:
        eps = float(dtypes.info(a.dtype).eps)
        flat_a, flat_b = (take(each, places).astype(np.float64) for each in (a, b))
        visible = np.abs(flat_a - flat_b)
        largest, worst = float(max(np.abs(flat_a).max(), np.abs(flat_b).max())), int(visible.argmax())
        self.outcome.error = max(self.outcome.error, float(visible[worst]) / largest)
        if self.rules.exact:
            self._report(output, _at("inexact", places[worst], a, b), PLAIN)
            return
        if visible[worst] > 1000 * min(eps, 1e-4) * largest:
            self.outcome.unexplained.append(Finding(output, _at("value", places[worst], a, b), CLEAR))

        wide_a, wide_b = (each.astype(np.float64, copy=False) for each in picked(self.reruns.wide, output, a, places))
        results = Results(a.dtype, flat_a, flat_b, wide_a, wide_b)
        (error_a, error_b), gap = results.errors, results.gap
        self._measure_accuracy(error_a, error_b, eps * largest)
        if visible[worst] > tuning.GROSS * largest and gap[worst] < tuning.GROSS * visible[worst]:
            self._look_for_inner_overflow(
                output, a, b, places[(visible > tuning.GROSS * largest) & (gap < tuning.GROSS * visible)]
            )

        runs = (picked(self.reruns.perturbed(number), output, a, places) for number in range(self.pair.perturbations))
        judgement = against_band(results, runs, self._cancelled, self.pair.can_flip)
        if judgement.is_sharp:
            self.outcome.compared.add(output)
        if excess := judgement.excess:
            self._report(output, _at("value", places[excess.place], a, b, excess.band), excess.clarity)

    @property
    def _cancelled(self) -> float:
        """1 + tanh(-25) is 0 in float64 too, so no gap between the runs shows what that cancellation lost."""
        largest_input = (
            max(self.reruns.largest_inputs, default=0) if all(t.is_real for t in self.reruns.feeds) else math.inf
        )
        return 2.0**-48 * min(largest_input, tuning.LARGEST_ORDINARY) if self.pair.adds else 0.0

    def _measure_accuracy(self, error_a: Array, error_b: Array, unit: float) -> None:
        worst_a, worst_b = float(error_a.max()), float(error_b.max())
        if math.isfinite(worst_a + worst_b) and unit and not self.pair.can_flip:
            loss = max(worst_b, unit) / max(worst_a, unit)
            self.outcome.accuracy_loss = max(loss, self.outcome.accuracy_loss or 0)

    def _look_for_inner_overflow(self, output: int, a: Array, b: Array, places: Array) -> None:
        """An overflow inside one side, which a later op hid: x / inf is a finite 0."""
        old, new = (
            set(steps).intersection(self.reruns.watched.overflows)
            for steps in (self.pair.old_steps, self.pair.new_steps)
        )
        if bool(old) != bool(new) and (lasting := places[self._persists(output, a, places)]).size:
            side = "second" if new else "first"
            detail = f"{min(old or new, key=lambda step: step.order).node!r} overflows in the {side} graph alone"
            self._report(output, replace(_at("overflow", lasting[0], a, b), detail=detail), PLAIN)

    def _persists(self, output: int, like: Array, places: Array) -> Array:
        """Where the declared runs still part grossly on slightly other inputs. At an edge, rounding decides."""
        lasting = np.zeros(places.size, bool)
        is_expected = self.provenance.usual or self.provenance.bounded or not self.rules.narrows
        is_ordinary = self.provenance.own or (self.reruns.is_ordinary and is_expected)
        for feeds in self.reruns.nearby(lambda array, share: array * (1 + share)) if is_ordinary else ():
            if runs := self.reruns.attempt(feeds, declared):
                a, b = (each.astype(np.float64) for each in picked(runs, output, like, places))
                lasting |= (np.isfinite(a) != np.isfinite(b)) | (
                    np.abs(a - b) > tuning.GROSS * np.maximum(abs(a), abs(b))
                )
        return lasting

    def _report(self, output: int, difference: Difference, clarity: float) -> None:
        self.outcome.findings.append(Finding(output, difference, clarity))

    def _report_special(self, output: int, difference: Difference, clarity: float) -> None:
        self.outcome.special_values_differ = True
        if self.rules.special_values:
            self._report(output, difference, clarity)


def _at(kind: str, place: int, a: Array, b: Array, band: float | None = None) -> Difference:
    index = tuple(map(int, np.unravel_index(place, a.shape)))
    return Difference(kind, index=index, before=a[index].item(), after=b[index].item(), band=band)
