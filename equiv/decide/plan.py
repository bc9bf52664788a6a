"""Plans the graph inputs of a check: those that coverage needs, then other values and other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Literal, NamedTuple

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.align.bodies import Body, changed_bodies
from npulab.equiv.align.bounds import Bound, find_bounds, turning_points
from npulab.equiv.align.regions import Region
from npulab.equiv.decide.shortcuts import Shortcuts
from npulab.equiv.inputs.aims import size_hints
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ORDINARY, SPECIAL, Probe, aimed_probes, repeated_draws
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.sizes import Sizes, distinct, other_choices, spell_sizes
from npulab.equiv.inputs.task import Task
from npulab.equiv.inputs.work import Work
from npulab.equiv.numeric.terms import Arrays, Operation, Term, cone
from npulab.equiv.proof.conditions import Entry, Unreachable, entry_to, sizes_that_flip
from npulab.ir import dims
from npulab.ir.core import dtypes


class Owed(NamedTuple):
    """The kinds of value and the sizes that a region must get directly, for the graph inputs that it is spared."""

    probes: int = 0
    sizes: int = 0


class Plan:
    """It depends on the regions alone, and each part is worked out when it is first asked for."""

    def __init__(self, task: Task, regions: Sequence[Region]) -> None:
        self.task, self.pool, self.regions = task, task.pool, regions
        self.base = task.pool.small.case.sizes
        self.shortcuts = Shortcuts(task, regions)
        self.changed = list(dict.fromkeys(step for region in regions for step in region.pair.changed_steps))

    @cached_property
    def bodies(self) -> dict[Body, Entry | Unreachable | None]:
        """Each changed branch and loop body, with the way into it."""
        pairs = {tuple(region.pair.changed_steps): region.pair for region in self.regions}.values()
        return {body: entry_to(body, self.pool) for pair in pairs for body in changed_bodies(pair, self.task.terms)}

    @cached_property
    def bounds(self) -> list[Bound]:
        """The graphs' bounds, but for those that the user's own bounds keep out of reach."""
        aims, inputs = self.pool.feeder.aims, self.task.before.inputs
        counters = [t for t in inputs if t in aims and aims[t].shapes and t.value.dtype in dtypes.INTEGERS]
        bounds = find_bounds(self.task.before, set(self.changed), counters, self.task.terms)
        return [bound for bound in bounds if any(self._most(source) > bound.size for source in bound.sources)]

    def _most(self, source: str | Term) -> float:
        if isinstance(source, str):
            return self.pool.limits.get(source, (0, np.inf))[1] if source in self.base else 0
        domain = self.pool.domains.get(source)
        return min(domain.high if domain else np.inf, dtypes.info(source.value.dtype).max)

    @cached_property
    def past_bounds(self) -> dict[tuple[str | Term, int], Sample | None]:
        """For a source and a size, a sample that passes it; or None where the first graph accepts no such input."""
        found: dict[tuple[str | Term, int], Sample | None] = {}
        shares = {True: tuning.FOR_BOUNDS, False: tuning.FOR_OTHER_BOUNDS}
        for bound in sorted(self.bounds, key=lambda bound: (not bound.is_changed, -bound.size)):
            for source in sorted(bound.sources, key=lambda each: each if isinstance(each, str) else each.value.name):
                is_passed = any(
                    each == source and size >= bound.size and sample for (each, size), sample in found.items()
                )
                if (
                    (is_passed and not bound.is_changed)
                    or self._most(source) <= bound.size
                    or (source, bound.size) in found
                ):
                    continue
                recipes = list(self._past(source, bound.size))
                cost = self._cost_past(source, bound.size)
                # What wraps round may be right again further on, so a passed bound is still tried where that is cheap.
                if not recipes or cost > min(shares[bound.is_changed], tuning.FOR_OTHER_BOUNDS if is_passed else cost):
                    continue
                sample = next(filter(None, map(self.pool.make, recipes)), None)
                if sample or self.pool.refuses(recipes[0]):
                    found[source, bound.size] = sample
                    shares[bound.is_changed] -= cost if sample else 0
        return found

    @cached_property
    def _work(self) -> Work:
        return Work(self.changed, self.task.before.values)

    def _cost_past(self, source: str | Term, size: int) -> float:
        at = {**self.base, source if isinstance(source, str) else "": size + 2}
        return self.pool.work(at) + self._work.trial(at)

    @cached_property
    def _towards_bounds(self) -> list[Recipe]:
        """As far as is cheap, where a changed bound is too dear to pass: a count's square gets there sooner."""
        far = {s: b.size for b in self.bounds if b.is_changed for s in b.sources if (s, b.size) not in self.past_bounds}
        recipes: list[Recipe] = []
        for source, size in far.items():
            while size and self._cost_past(source, size) > tuning.FOR_A_SUSPECT / len(far):
                size //= 2
            recipes += islice(self._past(source, size), 1) if self._most(source) > size else ()
        return sorted(recipes, key=lambda recipe: spell_sizes(recipe.sizes))

    def _past(self, source: str | Term, size: int) -> Iterator[Recipe]:
        if isinstance(source, Term):
            shape, number = self.pool.small.case.feeds[source].shape, int(min(size + 2, self._most(source)))
            for place in range(min(int(np.prod(shape)), tuning.SMALL_CONSTANT)):
                array = np.ones(shape, source.value.dtype)
                array.flat[place] = number
                yield Recipe(ORDINARY, self.base, {source: array})
        elif (usual := self.base[source]) <= size:
            for each in (size + 2, size + 1, (size // max(usual, 1) + 1) * usual, 2 ** size.bit_length()):
                yield Recipe(ORDINARY, self.pool.clamped({**self.base, source: max(each, size + 1)}))

    @cached_property
    def _entered(self) -> list[tuple[Sample, Arrays]]:
        """A sample for each way into a body, with the integers and booleans that hold it there."""
        found: dict[int, tuple[Sample, Arrays]] = {}
        for entry in self.bodies.values():
            is_new = isinstance(entry, Entry) and (entry.pinned or entry.sizes != self.base)
            if isinstance(entry, Entry) and is_new and self.pool.work(entry.sizes) <= tuning.FOR_BOUNDS / 4:
                sample = self.pool.with_pinned(entry.pinned, entry.sizes)
                held = {term: array for term, array in entry.pinned.items() if not term.is_real}
                found |= {sample.number: (sample, held)} if sample else {}
        return list(found.values())

    @cached_property
    def _probes(self) -> list[Probe]:
        feeder = self.pool.feeder
        return list(feeder.distinct(aimed_probes(feeder.slots(self.base) or ())))

    @cached_property
    def _leading(self) -> list[Operation]:
        """The changed steps, and then those that lead to them: a test up there may keep a changed value from use."""
        earlier = cone([step.results[0] for step in self.changed], lambda term: False)[0] if self.base else []
        return list(dict.fromkeys((*self.changed, *earlier)))

    @cached_property
    def _solved_sizes(self) -> list[Sizes]:
        """Those at which a test or a piece of arithmetic on sizes goes another way."""
        pool, turns = self.pool, dict.fromkeys(turning_points(self._leading, self.task.before.values))
        unmet = [turn for turn in turns if not turn.holds(self.base)][: tuning.MOST_TURNS]
        solved = filter(None, (pool.requirements.solve(self.base, [turn]) for turn in unmet))
        return list(map(pool.clamped, chain(solved, islice(sizes_that_flip(self._leading, pool), tuning.MOST_TURNS))))

    def _must_come_from_the_graph(self, recipe: Recipe) -> bool:
        """What was solved for, and the values of which earlier ops make masks, huge numbers and infinities."""
        is_solved = recipe.probe is ORDINARY and recipe.sizes in self._solved_sizes
        return bool(recipe.pinned) or is_solved or (recipe.probe.extreme and recipe.sizes == self.base)

    @cached_property
    def other_sizes(self) -> list[Sizes]:
        pool = self.pool
        corners = [{**self.base, **{name: ends[side] for name, ends in pool.limits.items()}} for side in (0, 1)]
        choices = chain(self._solved_sizes, other_choices(pool.symbols, self.base, size_hints(self.changed)), corners)
        fresh = (s for s in distinct(map(pool.clamped, choices)) if s not in (self.base, pool.main.case.sizes))
        return list(pool.work.affordable(fresh, self.base, tuning.FOR_LARGE_SIZES))

    @cached_property
    def _recipes(self) -> list[Recipe]:
        """Other values and other sizes by turns, in each branch, so that even a short list has some of each."""
        base, probes, others, feeder = self.base, self._probes, self.other_sizes, self.pool.feeder
        filled = [sizes for sizes in others if 0 not in sizes.values()]
        lists = [[Recipe(probe, base) for probe in probes], [Recipe(ORDINARY, sizes) for sizes in filled]]
        for sample, held in self._entered:
            if held or sample.case.sizes != base:
                lists.append([Recipe(probe, sample.case.sizes, held) for probe in probes[: tuning.TELLING_PROBES]])
            if held:
                lists.append([Recipe(ORDINARY, sizes, held) for sizes in filled[: tuning.TELLING_PROBES]])
        special = [Recipe(probe, base) for probe in SPECIAL if feeder.has_floats]
        first, later = (special[:1], special[1:]) if self.task.rules.special_values else ([], special[:2])
        draws = repeated_draws(tuning.DRAWS if any(region.pair.can_flip for region in self.regions) else 0)
        return [
            *first,
            *filter(None, chain.from_iterable(zip_longest(*lists))),
            *later,
            *(Recipe(probe, sizes) for sizes in others[:3] for probe in probes[:4]),
            *(Recipe(ORDINARY, sizes) for sizes in others if 0 in sizes.values()),
            *(Recipe(probe, base) for probe in draws if feeder.leaves),
        ]

    def _afforded(self, seconds: float, fewest: int) -> Iterator[Recipe]:
        usual = self.pool.work(self.base)
        for number, recipe in enumerate(self._recipes, 1):
            seconds -= self._a_sample if recipe.sizes == self.base else min(self.pool.work(recipe.sizes), 4 * usual)
            if seconds < 0 and number >= fewest:
                return
            yield recipe

    @cached_property
    def _a_sample(self) -> float:
        """What one more sample costs. Nodes that do not lead to a region need not run, unless they may reject it."""
        if self.pool.gates:
            return self.pool.work(self.base)
        ends = [term for region in self.regions for term in region.pair.before]
        return max(Work(cone(ends, lambda term: False)[0], self.task.before.values)(self.base), tuning.A_STEP)

    @cached_property
    def _usual(self) -> list[Recipe]:
        judging = tuning.RUNS_A_TRIAL * sum(self.task.work(region.pair)(self.base) for region in self.regions)
        run = max(self._a_sample, judging / (2 * tuning.RUNS_A_TRIAL), tuning.A_STEP)
        share = max(self._a_sample / (self._a_sample + judging + tuning.A_STEP), tuning.CHEAP_RUN / run)
        return list(self._afforded(tuning.FOR_SAMPLES * share, tuning.FEWEST_SAMPLES))

    @property
    def tries_most_probes(self) -> bool:
        return len(self._usual) >= min(len(self._recipes), 2 * len(self._probes) // 3)

    @cached_property
    def _brief(self) -> list[Recipe]:
        count = max(int(tuning.FOR_BRIEF / max(self.pool.work(self.base), tuning.A_STEP)), tuning.BRIEF_SAMPLES)
        return [*self._usual[:count], *filter(self._must_come_from_the_graph, self._usual[count:])]

    def owed_to(self, region: Region) -> Owed:
        is_cut_short = len(self._brief) < len(self._usual)
        if region not in self.shortcuts.spared or not (is_cut_short or region in self.shortcuts.firsts):
            return Owed()
        probes = sum(recipe.probe in self._probes and recipe.sizes == self.base for recipe in self._usual)
        return Owed(probes, sum(recipe.probe is ORDINARY for recipe in self._usual) if is_cut_short else 0)

    def samples(self, effort: Literal["brief", "usual", "thorough"] = "usual") -> Iterator[Sample]:
        """The graph inputs on which the regions are tried. Spared ones get fewer, and a witness search more."""
        yield from self.pool.everyday
        yield from (sample for sample, _ in self._entered)
        recipes = self._brief if effort == "brief" else self._usual
        if effort == "thorough":
            more = list(self._afforded(tuning.FOR_A_SUSPECT / tuning.RUNS_A_TRIAL, 2 * tuning.FEWEST_SAMPLES))
            recipes = max(recipes, more, key=len)
        yield from filter(None, map(self.pool.make, (*recipes, *(r for r in self._emptied if r not in recipes))))
        yield from filter(None, self.past_bounds.values())
        yield from filter(None, map(self.pool.make, (*self._beyond, *self._largest, *self._towards_bounds)))

    @cached_property
    def _emptied(self) -> list[Recipe]:
        """Each size that may be 0 while the outputs keep elements, as a cache's is for every prompt."""
        shapes = [self.task.before.values.get(term, term.value).shape or () for term in self.task.before.outputs]
        choices = (sizes for sizes in self.other_sizes if list(sizes.values()).count(0) == 1)
        return [
            Recipe(ORDINARY, sizes)
            for sizes in choices
            if any(all(dims.substitute(size, sizes) != 0 for size in shape) for shape in shapes)
        ]

    @cached_property
    def _largest(self) -> list[Recipe]:
        """Each upper bound that the user gave, with the other sizes at their least."""
        least = self.pool.clamped(dict.fromkeys(self.base, 1))
        recipes, seconds = [], tuning.FOR_BOUNDS / 2
        for name, (_, high) in self.pool.limits.items():
            sizes = {**(self.base if self.pool.work(self.base) <= tuning.CHEAP_RUN else least), name: high}
            if (cost := self.pool.work(sizes) + self._work.trial(sizes)) <= seconds:
                recipes.append(Recipe(ORDINARY, sizes))
                seconds -= cost
        return recipes

    @cached_property
    def _beyond(self) -> list[Recipe]:
        """The most telling probes again past each bound, where that is cheap: a tile may be wrong for some values."""
        far = [each.case.sizes for each in self.past_bounds.values() if each and each.case.sizes != self.base]
        count = [int(tuning.FOR_SAMPLES / len(far) / self.task.work(self.task.whole).trial(sizes)) for sizes in far]
        probes = self._probes[: tuning.TELLING_PROBES]
        return [Recipe(probe, sizes) for sizes, most in zip(far, count) for probe in probes[:most]]
