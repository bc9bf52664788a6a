"""What the trials covered. A changed node that none of them executed was not compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from npulab.equiv.align.bodies import Body
from npulab.equiv.align.bounds import Bound
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.means import Decisions, Proved
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ORDINARY
from npulab.equiv.inputs.task import Trial
from npulab.equiv.numeric.runs import Executed
from npulab.equiv.numeric.terms import Operation, Term
from npulab.equiv.proof.conditions import Unreachable
from npulab.equiv.verdict import Coverage, Location
from npulab.ir import Node, SymDim, dims


@dataclass(frozen=True)
class Gap:
    """Something that changed and was not compared."""

    reason: str
    node: Node | None = None

    @property
    def location(self) -> Location | None:
        return self.node and Location(self.node.name, self.node.op, self.node.output.name)


def coverage_of(plan: Plan, decisions: Decisions, trials: Sequence[Trial]) -> Coverage:
    samples = {trial.sample.number: trial.case for trial in trials if trial.sample}
    tried = {name: [case.sizes[name] for case in samples.values() if name in case.sizes] for name in plan.base}
    sizes = {name: (min(each), max(each)) for name, each in tried.items() if each}
    proved = sum(isinstance(decisions.get(region), Proved) for region in plan.regions)
    untried: list[str] = []
    if proved < len(plan.regions):
        # Layers repeat their bounds, so the first stands for all.
        bounds = {(each.size, each.sources): each for each in reversed(_unpassed(plan, decisions, trials))}
        untried += reversed([str(bound) for bound in bounds.values()])
        limits = plan.pool.limits.items()
        untried += [f"{name} up to {high:,}" for name, (_, high) in limits if high > sizes.get(name, (0, 0))[1]]
    executed = _executed(trials)
    branches = dict.fromkeys(str(body) for body in plan.bodies if _key(body) in executed)
    unreachable = dict.fromkeys(str(body) for body, entry in plan.bodies.items() if isinstance(entry, Unreachable))
    return Coverage(len(samples), sizes, tuple(branches), tuple(untried), len(plan.regions), proved, tuple(unreachable))


def gaps(plan: Plan, decisions: Decisions, trials: Sequence[Trial]) -> Iterator[Gap]:
    for trial in trials:
        if trial.sample and trial.outcome.endless:
            yield Gap(f"on {trial.case}, the first graph ended, but the second's {trial.outcome.endless}")
    executed = _executed(trials)
    for body, entry in plan.bodies.items():
        if _key(body) not in executed and not isinstance(entry, Unreachable):
            yield Gap(f"{body} never ran", body.path[0].step.node)
    unproved = [region for region in plan.regions if not isinstance(decisions.get(region), Proved)]
    for step in (step for region in unproved for step in (*region.pair.new_steps, *region.pair.old_steps)):
        if (step.node, None) not in executed and _can_give_elements(step, plan):
            yield Gap(f"{step.node.name} gave an empty tensor on every input tried", step.node)
    for bound in (each for each in _unpassed(plan, decisions, trials) if each.is_changed):
        yield Gap(f"no trial could reach {bound}; bound it, or give a sample of that size", bound.step.node)
    for name in _never_grown(plan, unproved, trials):
        size = f"{name} above {plan.base[name]}"
        yield Gap(f"no integers were found that the first graph accepts with {size}; bound it, or give such a sample")
    for region in _never_compared(plan, decisions, trials):
        yield Gap(f"{plan.task.after.values[region.end].name} was NaN, or lost in noise, on every input tried")


def _executed(trials: Sequence[Trial]) -> set[Executed]:
    return set().union(*(trial.outcome.executed for trial in trials))


def _key(body: Body) -> Executed:
    return body.path[0].step.node, body.graph.digest


def _can_give_elements(step: Operation, plan: Plan) -> bool:
    largest = {name: high for name, (_, high) in plan.pool.limits.items()}
    values = [plan.task.before.values.get(term, term.value) for term in step.results]
    return any(0 not in (dims.substitute(size, largest) for size in value.shape or ()) for value in values)


def _unpassed(plan: Plan, decisions: Decisions, trials: Sequence[Trial]) -> list[Bound]:
    proved = {step for each, how in decisions.items() if isinstance(how, Proved) for step in each.pair.changed_steps}
    cases = [trial.case for trial in trials if trial.sample and not trial.outcome.endless]

    @cache
    def is_tied(source: str | Term) -> bool:
        return isinstance(source, str) and _is_tied(plan, source, trials)

    def passes(source: str | Term, size: int) -> bool:
        if plan.past_bounds.get((source, size), True) is None and not is_tied(source):
            return True  # the first graph accepts nothing just past it
        if isinstance(source, str):
            return any(case.sizes.get(source, 0) > size for case in cases)
        return any(case.feeds[source].max(initial=0) > size for case in cases)

    unproved = [bound for bound in plan.bounds if bound.step not in proved]
    return [bound for bound in unproved if not any(passes(source, bound.size) for source in bound.sources)]


def _is_tied(plan: Plan, name: str, trials: Sequence[Trial]) -> bool:
    """Whether the shapes leave a symbol free to grow, but it must agree with some input's elements, as a length."""
    pool, size = plan.pool, plan.base[name]
    generated = (trial.case for trial in trials if trial.sample and not trial.case.own)
    if not pool.feeder.has_integers or any(case.sizes.get(name, 0) > size for case in generated):
        return False
    grown = Recipe(ORDINARY, pool.clamped({**plan.base, name: size + 1}))
    return grown.sizes != plan.base and pool.infers_at(grown.sizes) and pool.refuses(grown) and not pool.make(grown)


def _never_grown(plan: Plan, regions: Sequence[Region], trials: Sequence[Trial]) -> Iterator[str]:
    values, tried = plan.task.before.values, [trial.case.sizes for trial in trials if trial.sample]
    shapes = (values[leaf].shape or () for region in regions for leaf in region.pair.leaves if leaf in values)
    used = {name for shape in shapes for size in shape if isinstance(size, SymDim) for name in size.symbols}
    for name, size in plan.base.items():
        if name in used and all(sizes.get(name, 0) <= size for sizes in tried) and _is_tied(plan, name, trials):
            yield name


def _never_compared(plan: Plan, decisions: Decisions, trials: Sequence[Trial]) -> list[Region]:
    whole, everyday = plan.task.whole, plan.pool.everyday
    counted = [trial for trial in trials if trial.sample and (trial.sample in everyday or not trial.case.is_empty)]
    outputs = set().union(*(trial.outcome.compared for trial in counted if trial.pair is whole))
    if all(a is b or at in outputs for at, (a, b) in enumerate(zip(whole.before, whole.after))):
        return []
    compared = {trial.pair for trial in counted if trial.outcome.compared and trial.pair is not whole}
    return [each for each in plan.regions if each.pair not in compared and decisions.get(each) != Proved(exact=True)]
