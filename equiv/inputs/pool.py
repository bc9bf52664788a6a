"""The input pool: graph inputs that the first graph accepts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

from npulab.equiv import tuning
from npulab.equiv.inputs.aims import size_hints
from npulab.equiv.inputs.cropping import Crop
from npulab.equiv.inputs.feeding import Case, Feeder
from npulab.equiv.inputs.probes import ORDINARY, Probe
from npulab.equiv.inputs.requirements import Requirements
from npulab.equiv.inputs.samples import Sample, TooLargeError, ValueCache
from npulab.equiv.inputs.settings import Settings
from npulab.equiv.inputs.sizes import Sizes, distinct, first_choices, shape_at, sizes_from, symbols_of
from npulab.equiv.inputs.work import Work
from npulab.equiv.numeric.control import Patience
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Arrays, Side, Term
from npulab.ir import Array, Trait, has_trait
from npulab.ir.analysis.inference import with_input_types
from npulab.ir.core import dtypes
from npulab.support.errors import InputError, ShapeError


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make one set of graph inputs. `pinned` holds the arrays that were solved for."""

    probe: Probe
    sizes: Sizes
    pinned: Arrays = field(default_factory=dict)


class InputPool:
    def __init__(self, before: Side, pair: Pair, settings: Settings, cache: ValueCache) -> None:
        graph = before.graph
        self.before, self.pair, self.cache = before, pair, cache
        self.domains = {before.terms[name]: domain for name, domain in settings.domains(graph).items()}
        defaults = {before.terms[name]: array for name, array in graph.defaults.items()}
        self.feeder = Feeder(pair, before.inputs, before.values, settings.seed, self.domains, defaults=defaults)
        self.work = Work(pair.before_steps, before.values)
        self.symbols = symbols_of(graph.inputs)
        self.limits = {name: ends for name, ends in (settings.sizes or {}).items() if name in self.symbols}
        self.requirements = Requirements(graph, self.limits)
        self.patience = Patience()
        self._own = settings.samples(graph)
        self._given = settings.main_sizes(graph) or next(map(self._sizes_of, self._own), {})
        self._made: dict[Recipe, Sample | None] = {}
        self._cropped: dict[Sample, Sample] = {}

    @cached_property
    def own(self) -> list[Sample]:
        """The user's samples, with ordinary values for the inputs that they leave out."""
        samples = []
        for number, arrays in enumerate(self._own, 1):
            given, label = self._sizes_of(arrays), f"your own sample {number}"
            feeds = {self.before.terms[name]: array for name, array in arrays.items()}
            is_whole = len(feeds) == len(self.before.inputs)
            drafts = [Case({}, "", given)] if is_whole else self._ordinary({**self._given, **given})
            cases = (
                replace(case, feeds={**case.feeds, **feeds}, label=label, generic=True, own=True) for case in drafts
            )
            if isinstance(sample := self._first_of(cases), str):
                raise InputError(f"the first graph rejects {label}: {sample}")
            samples.append(sample)
        return samples

    @cached_property
    def _main_or_refusal(self) -> Sample | str:
        found = self._first_of(self._ordinary(self._given))
        return next(iter(self.own), found) if isinstance(found, str) else found

    @property
    def refusal(self) -> str | None:
        """Why the first graph accepts no input at all, if so."""
        return self._main_or_refusal if isinstance(self._main_or_refusal, str) else None

    @property
    def main(self) -> Sample:
        """Ordinary values at the size that the user gave, or at the first that the original accepts."""
        assert isinstance(self._main_or_refusal, Sample)
        return self._main_or_refusal

    @cached_property
    def small(self) -> Sample:
        """The like at a small size, at which most other values are tried."""
        sizes = self.main.case.sizes
        is_large = self.work(sizes) > 2 * self.work(dict.fromkeys(self.symbols, 4))
        if not self._given or not (is_large or any(size < 2 for size in self._given.values())):
            return self.accepted(self._lighter(sizes)) or self.main
        choices = islice(distinct(self._choices({})), 3)
        cases = (case for each in choices for case in chain(self._lighter(each), self.feeder.cases(ORDINARY, each)))
        return self.accepted(chain(cases, self._lighter(sizes))) or self.main

    def _lighter(self, sizes: Sizes) -> Iterator[Case]:
        """The first dimension is mostly a batch, and for a heavy model a batch of one is enough."""
        single = self.clamped({**sizes, **dict.fromkeys(self.symbols[:1], 1)})
        if self.work(sizes) > max(tuning.HEAVY_RUN, 1.5 * self.work(single)):
            yield from self.feeder.cases(ORDINARY, single)

    @cached_property
    def is_heavy(self) -> bool:
        return self.work(self.small.case.sizes) > tuning.HEAVY_RUN / 2

    def cropped(self, sample: Sample, terms: Iterable[Term]) -> Sample:
        """The sample on small images, if that leads to these terms and they are not at hand in full."""
        if sample in self.everyday or not self._crop.covers(terms):
            return sample
        if sample not in self._cropped:
            self._cropped[sample] = self.cache.sample(replace(sample.case, feeds=self._crop.of(sample.case.feeds)))
        return self._cropped[sample]

    @cached_property
    def _crop(self) -> Crop:
        return Crop(self.pair.before_steps, self.before.inputs)

    @property
    def everyday(self) -> list[Sample]:
        return list(dict.fromkeys((*self.own, self.small, self.main)))

    def clamped(self, sizes: Sizes) -> Sizes:
        limits = self.limits
        return {
            name: min(max(n, limits[name][0]), limits[name][1]) if name in limits else n for name, n in sizes.items()
        }

    def make(self, recipe: Recipe) -> Sample | None:
        """The recipe at its sizes, or at the nearest that the original accepts."""
        if recipe not in self._made:
            up_to = self.gates if not recipe.pinned and self._has_valid_sizes(recipe) else None
            with self.patience.applied():
                self._made[recipe] = self.accepted(self._cases(recipe), up_to)
        return self._made[recipe]

    def _has_valid_sizes(self, recipe: Recipe) -> bool:
        """Where a run is dear, shape inference says so, unless it leaves a shape open."""
        if recipe.sizes == self.small.case.sizes:
            return True
        if not self.is_heavy or 0 in recipe.sizes.values():
            return False
        is_open = any(value.shape is None or None in value.shape for value in self.before.values.values())
        return not is_open and self.infers_at(recipe.sizes)

    @cached_property
    def gates(self) -> list[Term]:
        """The results of branches, loops and readers of integer inputs. Other steps all but never reject a value."""
        integers = {term for term in self.before.inputs if term.value.dtype not in dtypes.FLOATS}
        gates: list[Term] = []
        for step in self.pair.before_steps:
            reads_integers = not (integers.isdisjoint(step.reads) or has_trait(step.node, Trait.SHAPE_ONLY))
            if reads_integers or has_trait(step.node, Trait.CONTROL):
                gates += step.results
                integers.update(term for term in step.results if term.value.dtype not in dtypes.FLOATS)
        return gates

    @cached_property
    def is_bounded(self) -> bool:
        """Whether each input keeps to a range that the user gave, to a table that it indexes, or to two values."""
        indices = {term for term, aim in self.feeder.aims.items() if aim.indexes}
        return all(term in self.domains or term in indices or term.value.dtype == bool for term in self.before.inputs)

    def refuses(self, recipe: Recipe) -> bool:
        """Whether the original itself rejects the recipe, as opposed to its being too large to run."""
        for case in islice(self.feeder.cases(recipe.probe, recipe.sizes, recipe.pinned), 1):
            try:
                self.cache.sample(case).values(self.pair.before)
            except RejectedError as error:
                return not isinstance(error, TooLargeError)
        return False

    def _cases(self, recipe: Recipe) -> Iterator[Case]:
        base = self.small.case.sizes
        yield from self.feeder.cases(recipe.probe, recipe.sizes, recipe.pinned)
        if (recipe.sizes != base or recipe.pinned) and 0 not in recipe.sizes.values():
            moved = [name for name, size in recipe.sizes.items() if size != base.get(name)]
            most = 4 * self.work(recipe.sizes) + tuning.HEAVY_RUN
            for sizes in distinct(self.requirements.mended(recipe.sizes, moved)):
                if (sizes != base or recipe.pinned) and self.work(sizes) <= most:
                    yield from self.feeder.cases(recipe.probe, sizes, recipe.pinned)

    def with_pinned(self, pinned: Arrays, sizes: Sizes) -> Sample | None:
        """Ordinary values beside the pinned ones, which may take a branch that asks for other sizes."""
        return self.make(Recipe(ORDINARY, sizes, pinned)) or self.accepted(self._ordinary({}, pinned=pinned))

    def infers_at(self, sizes: Sizes) -> bool:
        """Whether shape inference lets the original through at sizes that are too dear to run."""
        inputs = self.before.graph.inputs
        try:
            with_input_types(self.before.graph, [replace(v.type, shape=shape_at(v, sizes)) for v in inputs])
        except ShapeError:
            return False
        return True

    def accepted(self, cases: Iterable[Case], up_to: Sequence[Term] | None = None) -> Sample | None:
        """The first of the cases on which the original runs, to its outputs or up to some terms."""
        return None if isinstance(found := self._first_of(cases, up_to), str) else found

    def _first_of(self, cases: Iterable[Case], up_to: Sequence[Term] | None = None) -> Sample | str:
        refusals = []
        for sample in map(self.cache.sample, cases):
            try:
                sample.values(self.pair.before if up_to is None else up_to)
            except RejectedError as error:
                refusals.append(str(error))
            else:
                return sample
        return next(iter(refusals), "its inputs are too large to make")

    def _ordinary(self, given: Sizes, pinned: Arrays | None = None) -> Iterator[Case]:
        for sizes in distinct(self._choices(given)):
            yield from self.feeder.cases(ORDINARY, sizes, pinned)

    def _choices(self, given: Sizes) -> Iterator[Sizes]:
        choices = map(self.clamped, first_choices(self.before.graph.inputs, given, size_hints(self.pair.before_steps)))
        yield (first := next(choices))
        yield from (sizes for sizes in self.requirements.mended(first, given) if given.items() <= sizes.items())
        yield from choices

    def _sizes_of(self, arrays: Mapping[str, Array]) -> Sizes:
        return sizes_from(self.before.graph.inputs, {name: array.shape for name, array in arrays.items()})
