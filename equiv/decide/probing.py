"""Decides regions by probing each on its own, since a model's inputs rarely steer it to its edges."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from npulab.equiv import tuning
from npulab.equiv.align.likeness import is_plain, only_moves
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.domains import likely_domains, possible_domains, rests_on_structure
from npulab.equiv.decide.means import Decisions, Trying
from npulab.equiv.decide.plan import Owed, Plan
from npulab.equiv.decide.real_values import on_all_values
from npulab.equiv.inputs.aims import size_hints
from npulab.equiv.inputs.cropping import Cut, is_one_formula, with_few_elements
from npulab.equiv.inputs.feeding import Case, Feeder
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ORDINARY, SPECIAL, Domain, aimed_probes
from npulab.equiv.inputs.sizes import Sizes, distinct, other_choices
from npulab.equiv.inputs.task import Trial
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Term, evaluate
from npulab.equiv.witness.suspect import Suspect
from npulab.ir import SymDim, Trait, has_trait
from npulab.support.errors import ExecutionError, LimitError


class _Share(NamedTuple):
    """Among how many forms the work is shared, and what a region is owed for graph inputs that it was spared."""

    forms: int
    owed: Owed


def by_probing(plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    before, spared, inputs = plan.task.before, plan.shortcuts.spared, set(plan.task.before.inputs)

    def is_probed_already(region: Region) -> bool:
        is_exposed = inputs.issuperset(region.pair.leaves) and region not in spared
        return is_exposed and plan.tries_most_probes and not region.pair.can_flip

    forms = {each: each.form(before) for each in regions if each.stands_alone and not is_probed_already(each)}
    distinct_forms, decisions, harmless = len(set(forms.values())), Decisions(), set()
    # For each rewrite that layers share, whether probing cleared it in the first, which then stands for the others.
    cleared: dict[Region, bool] = {}
    for region, form in forms.items():
        if form in harmless:
            continue
        rewrite = plan.shortcuts.firsts.get(region, region)
        share = _Share(distinct_forms, Owed() if cleared.get(rewrite) else plan.owed_to(region))
        # Probe freely first. Only where that shows something is it worth asking what the leaves can really be.
        free = _probed_freely(plan, region, share)
        if not (is_alarming := _are_alarming(plan, free)):
            yield from free
        is_clear = not is_alarming and (region not in spared or _are_conclusive(free))
        if cleared.setdefault(rewrite, is_clear) and is_clear:
            harmless.add(form)
        elif region in spared and (found := (yield from on_all_values(plan, [region]))):
            decisions |= found
        elif is_alarming and (suspect := (yield from _within_reach(plan, region, share, free))):
            decisions[region] = suspect
    return decisions


def _probed_freely(plan: Plan, region: Region, share: _Share) -> list[Trial]:
    """On small tensors where those will do. Whatever they show is looked at in full."""
    if cut := _cut_for(plan, region):
        trials = list(_probed(plan, region, share, {}, cut))
        if _are_conclusive(trials) and not _are_alarming(plan, trials):
            return trials
    return list(_probed(plan, region, share, {}))


def _cut_for(plan: Plan, region: Region) -> Cut | None:
    if crop := plan.task.crop(region.pair):
        return crop.shape
    return with_few_elements if is_one_formula(region.pair, plan.task.before.values) and is_plain(region) else None


def _are_conclusive(trials: Sequence[Trial]) -> bool:
    """Most were compared, and none left a doubt."""
    outcomes = [trial.outcome for trial in trials]
    is_in_doubt = any(each.unexplained for each in outcomes)
    return 2 * sum(bool(each.compared) for each in outcomes) > len(outcomes) and not is_in_doubt


def _are_alarming(plan: Plan, trials: Sequence[Trial]) -> bool:
    """A fault, or a loss of accuracy that nobody has accepted."""
    losses = (trial.outcome.accuracy_loss or 1 for trial in trials if trial.case.generic)
    is_lossy = plan.task.rules.max_error is None and max(losses, default=1) >= tuning.LARGE_ACCURACY_LOSS
    return is_lossy or any(trial.outcome.finding for trial in trials)


def _within_reach(plan: Plan, region: Region, share: _Share, free: list[Trial]) -> Trying[Suspect | None]:
    for _ in range(tuning.DEEPENINGS):
        if not (any(trial.outcome.finding for trial in free) and rests_on_structure(plan, region)):
            break
        free = list(_probed(plan, region := region.deepened, share, {}))
    else:
        return None
    likely = likely_domains(plan, region)
    for trial in _probed(plan, region, share, likely) if _are_alarming(plan, free) else free:
        yield trial
        if trial.outcome.finding and _may_occur(plan, trial.case.sizes):
            return Suspect(region, trial)
    if any(trial.outcome.finding for trial in free) and (possible := possible_domains(plan, region)) != likely:
        trials = (each for each in _probed(plan, region, share, possible) if each.case.sizes == plan.base)
        return next((Suspect(region, trial, stands=False) for trial in trials if trial.outcome.finding), None)
    return None


def _may_occur(plan: Plan, sizes: Sizes) -> bool:
    """False where the whole first graph is seen to reject these sizes, or both graphs to agree at them."""
    task, pool = plan.task, plan.pool
    if sizes == plan.base:
        return True
    if pool.work(sizes) > tuning.FOR_A_SUSPECT:
        return pool.infers_at(sizes)
    trial = (sample := pool.make(Recipe(ORDINARY, sizes))) and task.on(task.whole, sample)
    return bool(trial and (trial.outcome.findings or trial.outcome.unexplained))


def _probed(
    plan: Plan, region: Region, share: _Share, domains: Mapping[Term, Domain], cut: Cut | None = None
) -> Iterator[Trial]:
    """As many probes and sizes as its share of the work pays for, on leaves within their domains."""
    task, pair, base, values = plan.task, region.pair, plan.base, plan.task.before.values
    is_symbolic = plan.shortcuts.has_inferred_shapes(region)
    real = {term: array.shape for term, array in plan.pool.small.values(pair.leaves).items()}
    feeder = Feeder(pair, pair.leaves, values, task.settings.seed, domains, None if is_symbolic else real, cut=cut)
    count = _probes_afforded(plan, pair, share.forms, _share_kept(real.values(), cut))
    most = tuning.FEWEST_PROBES if only_moves(region) else max(count, share.owed.probes, tuning.FEWEST_PROBES)
    probes = list(islice(feeder.distinct(aimed_probes(feeder.slots(base) or ())), most))
    if feeder.has_floats:
        has_many = max(count, share.owed.probes) > tuning.FEW_PROBES
        probes += SPECIAL if task.rules.special_values else SPECIAL[:1] if has_many else ()
    others = _other_sizes(plan, region, max(count, share.owed.sizes)) if is_symbolic and probes else []
    for probe, sizes in (*((probe, base) for probe in probes), *((ORDINARY, sizes) for sizes in others)):
        cases = (case for case in feeder.cases(probe, sizes) if _ends_soon(plan, pair, case))
        trials = (task.alone(pair, case, task.is_dear(pair)) for case in cases)
        if trial := next(filter(None, trials), None):
            yield trial


def _probes_afforded(plan: Plan, pair: Pair, forms: int, share_of_elements: float) -> int:
    steps = tuning.A_STEP * len(pair.steps)
    a_run = max(plan.task.work(pair)(plan.base) * share_of_elements, steps, tuning.A_STEP)
    return int(tuning.FOR_REGIONS / forms / 2 / (tuning.RUNS_A_TRIAL * a_run))


def _share_kept(shapes: Iterable[tuple[int, ...]], cut: Cut | None) -> float:
    return max((math.prod(cut(shape)) / math.prod(shape) for shape in shapes if cut and all(shape)), default=1)


def _ends_soon(plan: Plan, pair: Pair, case: Case) -> bool:
    if any(has_trait(step.node, Trait.CONTROL) for step in pair.before_steps):
        try:
            with plan.pool.patience.applied():
                evaluate(pair.before_steps, dict(case.feeds), ())
        except (ExecutionError, LimitError):
            return False
    return True


def _other_sizes(plan: Plan, region: Region, count: int) -> list[Sizes]:
    shapes = [plan.task.before.values[term].shape or () for term in region.pair.leaves]
    used = {name for shape in shapes for size in shape if isinstance(size, SymDim) for name in size.symbols}
    base, names, hints = plan.base, [name for name in plan.base if name in used], size_hints(region.pair.changed_steps)
    # Graph inputs try the everyday sizes too, so the rare ones come first here.
    rare = [{**base, name: size} for size in (0, *(hint + 1 for hint in reversed(hints))) for name in names]
    choices = distinct(map(plan.pool.clamped, [*rare, *other_choices(names, base, hints)]))
    return list(plan.task.work(region.pair).affordable(choices, base, tuning.FOR_LARGE_SIZES / 2))[
        : max(count, len(rare))
    ]
