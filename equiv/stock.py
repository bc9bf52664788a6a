"""The whole-graph inputs of one check."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

from npulab.equiv.aims import size_bounds
from npulab.equiv.cache import Sample, ValueCache
from npulab.equiv.feeding import Case, Feeder
from npulab.equiv.pair import Pair, RejectedError
from npulab.equiv.probes import ORDINARY
from npulab.equiv.settings import Settings
from npulab.equiv.sizes import Sizes, Work, first_choices, other_choices, shape_at, sizes_from, symbols_of
from npulab.equiv.terms import Operation, Side
from npulab.ir.analysis.inference import with_input_types
from npulab.support.errors import InputError, ShapeError

# The seconds of work that may go into sizes far above the usual ones, to get past constant bounds.
_FOR_LARGE_SIZES = 1.0
_HEAVY = 0.2


class Stock:
    def __init__(self, before: Side, pair: Pair, settings: Settings, cache: ValueCache) -> None:
        graph = before.graph
        self.before, self.pair, self.cache = before, pair, cache
        self.domains = {before.terms[name]: domain for name, domain in settings.domains(graph).items()}
        defaults = {before.terms[name]: array for name, array in graph.defaults.items()}
        self.feeder = Feeder(pair, before.inputs, before.values, settings.seed, self.domains, defaults=defaults)
        self.work = Work(pair.before_steps, before.values)
        self.symbols = symbols_of(graph.inputs)
        self.refusal = "its inputs are too large to make"
        self._own = settings.samples(graph)
        self._given = sizes_from(graph.inputs, settings.shapes or {})
        if self._own and not self._given:
            self._given = sizes_from(graph.inputs, {name: array.shape for name, array in self._own[0].items()})

    @cached_property
    def own_cases(self) -> list[Case]:
        cases = []
        for number, arrays in enumerate(self._own, 1):
            given = sizes_from(self.before.graph.inputs, {name: array.shape for name, array in arrays.items()})
            feeds = {self.before.terms[name]: array for name, array in arrays.items()}
            choices = first_choices(self.before.graph.inputs, {**self._given, **given}, ())
            drafts = (case for sizes in choices for case in self.feeder.cases(ORDINARY, sizes))
            if len(feeds) == len(self.before.inputs):
                drafts = (case for case in [Case({}, "", given)])
            label = f"your own sample {number}"
            sample = self.accepted(replace(case, feeds={**case.feeds, **feeds}, label=label) for case in drafts)
            if sample is None:
                raise InputError(f"the first graph rejects {label}: {self.refusal}")
            cases.append(replace(sample.case, generic=True, own=True))
        return cases

    @cached_property
    def main(self) -> Sample | None:
        """Ordinary values at the size that the user gave, or at the first that the original accepts."""
        return self._first_accepted(self._given) or next(map(self.cache.sample, self.own_cases), None)

    @cached_property
    def small(self) -> Sample:
        """The like at a small size, at which most other values are tried."""
        assert self.main
        small = self.main
        is_large = self.work(small.case.sizes) > 2 * self.work(dict.fromkeys(self.symbols, 4))
        if self._given and (is_large or any(size < 2 for size in self._given.values())):
            small = self._first_accepted({}, tries=3) or small
        # The first dimension is mostly a batch, and for a heavy model a batch of one is enough.
        single = {**small.case.sizes, **dict.fromkeys(self.symbols[:1], 1)}
        if self.work(small.case.sizes) > max(_HEAVY, 1.5 * self.work(single)):
            small = self.accepted(self.feeder.cases(ORDINARY, single)) or small
        return small

    def other_sizes(self, changed: Sequence[Operation]) -> Iterator[Sizes]:
        assert self.main
        choices = other_choices(self.symbols, self.small.case.sizes, size_bounds(changed))
        fresh = (sizes for sizes in choices if sizes != self.main.case.sizes)
        return self.work.affordable(fresh, self.small.case.sizes, _FOR_LARGE_SIZES)

    def infers_at(self, sizes: Sizes) -> bool:
        """Whether shape inference lets the original through at sizes that are too dear to run."""
        inputs = self.before.graph.inputs
        try:
            with_input_types(self.before.graph, [replace(v.type, shape=shape_at(v, sizes)) for v in inputs])
        except ShapeError:
            return False
        return True

    def accepted(self, cases: Iterable[Case]) -> Sample | None:
        """The first of the cases on which the original runs."""
        for number, sample in enumerate(map(self.cache.sample, cases)):
            try:
                sample.values(self.pair.before)
            except RejectedError as error:
                self.refusal = self.refusal if number else str(error)
            else:
                return sample
        return None

    def _first_accepted(self, given: Sizes, tries: int | None = None) -> Sample | None:
        choices = islice(first_choices(self.before.graph.inputs, given, size_bounds(self.pair.before_steps)), tries)
        return self.accepted(chain.from_iterable(self.feeder.cases(ORDINARY, sizes) for sizes in choices))
