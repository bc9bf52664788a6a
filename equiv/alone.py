"""Probes a changed region on its own, since a model's inputs rarely steer it to its edges."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from npulab.equiv.aims import size_bounds
from npulab.equiv.feeding import Case, Feeder
from npulab.equiv.judge import Finding
from npulab.equiv.pair import RejectedError
from npulab.equiv.probes import ORDINARY, SPECIAL, Domain, Probe, aimed_probes
from npulab.equiv.regions import Region
from npulab.equiv.sizes import RUNS_A_TRIAL, Sizes, Work, distinct, other_choices, shape_at
from npulab.equiv.terms import Side, Term
from npulab.equiv.trials import Trials
from npulab.ir import SymDim
from npulab.support.errors import LimitError

_FEWEST_PROBES = 2
_FOR_LARGE_SIZES = 0.5


@dataclass
class Probing:
    findings: list[tuple[Case, Finding]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    special_values_differ: bool = False


def probe_alone(region: Region, trials: Trials, seconds: float, domains: Mapping[Term, Domain]) -> Probing:
    """Try as many probes and sizes as fit into about `seconds` of work, on leaves within their domains."""
    before, sample = trials.before, trials.stock.small
    pair, base = region.pair, sample.case.sizes
    real = {term: array.shape for term, array in sample.values(pair.leaves).items()}
    is_symbolic = all(shape_at(before.values[term], base) == shape for term, shape in real.items())
    feeder = Feeder(pair, pair.leaves, before.values, trials.settings.seed, domains, None if is_symbolic else real)
    work = Work(pair.steps, before.values)
    probing = Probing()

    def attempt(probe: Probe, sizes: Sizes) -> None:
        for case in feeder.cases(probe, sizes):
            with suppress(RejectedError, LimitError):
                outcome = trials.judge(pair, case, trials.rules_for(pair))
                probing.findings += [(case, outcome.finding)] if outcome.finding else []
                probing.losses += [outcome.accuracy_loss] if case.generic and outcome.accuracy_loss else []
                probing.special_values_differ |= outcome.special_values_differ
                return

    count = max(int(seconds / 2 / (RUNS_A_TRIAL * work(base))), _FEWEST_PROBES)
    probes = list(feeder.distinct(aimed_probes(feeder.slots(base) or ())))[:count]
    if feeder.has_floats:
        probes += SPECIAL if trials.rules.special_values else SPECIAL[: count > 8]
    for probe in probes:
        attempt(probe, base)
    if is_symbolic and probes:
        for sizes in _sizes_within(seconds / 2, region, before, base, work):
            attempt(ORDINARY, sizes)
    return probing


def _sizes_within(seconds: float, region: Region, before: Side, base: Sizes, work: Work) -> list[Sizes]:
    shapes = [before.values[term].shape or () for term in region.pair.leaves]
    used = {name for shape in shapes for size in shape if isinstance(size, SymDim) for name in size.symbols}
    names = [name for name in base if name in used]
    bounds = size_bounds(region.pair.changed_steps)
    # Graph inputs try the everyday sizes too, so the rare ones come first here.
    rare = [{**base, name: size} for size in (0, *(bound + 1 for bound in reversed(bounds))) for name in names]
    choices = list(work.affordable(distinct([*rare, *other_choices(names, base, bounds)]), base, _FOR_LARGE_SIZES))
    return choices[: max(int(seconds / (RUNS_A_TRIAL * work(base))), len(rare))]
