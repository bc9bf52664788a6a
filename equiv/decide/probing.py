"""Decides regions by probing each on its own, since a model's inputs rarely steer it to its edges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from npulab.equiv import tuning
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.domains import likely_domains, possible_domains, rests_on_structure
from npulab.equiv.decide.means import Decisions, Trying
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.aims import size_hints
from npulab.equiv.inputs.feeding import Case, Feeder
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ORDINARY, SPECIAL, Domain, aimed_probes
from npulab.equiv.inputs.sizes import Sizes, distinct, other_choices, shape_at
from npulab.equiv.inputs.task import Trial
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Term, evaluate
from npulab.equiv.witness.suspect import Suspect
from npulab.ir import SymDim, Trait, has_trait
from npulab.support.errors import ExecutionError, LimitError


def by_probing(plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    before, inputs = plan.task.before, set(plan.task.before.inputs)

    def is_probed_already(region: Region) -> bool:
        return inputs.issuperset(region.pair.leaves) and plan.tries_most_probes and not region.pair.can_flip

    forms = {each: each.form(before) for each in regions if each.stands_alone and not is_probed_already(each)}
    seconds, decisions, harmless = tuning.FOR_REGIONS / max(len(set(forms.values())), 1), Decisions(), set()
    for region, form in forms.items():
        if form in harmless:
            continue
        # Probe freely first. Only where that shows something is it worth asking what the leaves can really be.
        free = list(_probed(plan, region, seconds, {}))
        if not _are_alarming(plan, free):
            harmless.add(form)
            yield from free
        elif suspect := (yield from _within_reach(plan, region, seconds, free)):
            decisions[region] = suspect
    return decisions


def _are_alarming(plan: Plan, trials: Sequence[Trial]) -> bool:
    """A fault, or a loss of accuracy that nobody has accepted."""
    losses = (trial.outcome.accuracy_loss or 1 for trial in trials if trial.case.generic)
    is_lossy = plan.task.rules.max_error is None and max(losses, default=1) >= tuning.LARGE_ACCURACY_LOSS
    return is_lossy or any(trial.outcome.finding for trial in trials)


def _within_reach(plan: Plan, region: Region, seconds: float, free: list[Trial]) -> Trying[Suspect | None]:
    for _ in range(tuning.DEEPENINGS):
        if not (any(trial.outcome.finding for trial in free) and rests_on_structure(plan, region)):
            break
        free = list(_probed(plan, region := region.deepened, seconds, {}))
    else:
        return None
    likely = likely_domains(plan, region)
    for trial in _probed(plan, region, seconds, likely) if _are_alarming(plan, free) else free:
        yield trial
        if trial.outcome.finding and _may_occur(plan, trial.case.sizes):
            return Suspect(region, trial)
    if any(trial.outcome.finding for trial in free) and (possible := possible_domains(plan, region)) != likely:
        trials = (each for each in _probed(plan, region, seconds, possible) if each.case.sizes == plan.base)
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


def _probed(plan: Plan, region: Region, seconds: float, domains: Mapping[Term, Domain]) -> Iterator[Trial]:
    """As many probes and sizes as fit into about `seconds` of work, on leaves within their domains."""
    task, pair, base, values = plan.task, region.pair, plan.base, plan.task.before.values
    real = {term: array.shape for term, array in plan.pool.small.values(pair.leaves).items()}
    is_symbolic = all(shape_at(values[term], base) == shape for term, shape in real.items())
    feeder = Feeder(pair, pair.leaves, values, task.settings.seed, domains, None if is_symbolic else real)
    count = int(seconds / 2 / (tuning.RUNS_A_TRIAL * task.work(pair)(base) or tuning.A_STEP))
    probes = list(feeder.distinct(aimed_probes(feeder.slots(base) or ())))[: max(count, tuning.FEWEST_PROBES)]
    if feeder.has_floats:
        probes += SPECIAL if task.rules.special_values else SPECIAL[: count > 8]
    others = _other_sizes(plan, region, count) if is_symbolic and probes else []
    for probe, sizes in (*((probe, base) for probe in probes), *((ORDINARY, sizes) for sizes in others)):
        cases = (case for case in feeder.cases(probe, sizes) if _ends_soon(plan, pair, case))
        trials = (task.alone(pair, case, task.is_dear(pair)) for case in cases)
        if trial := next(filter(None, trials), None):
            yield trial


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
