"""The original's values on whole-graph inputs: computed on demand, and kept from pass to pass within a bound."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from npulab.equiv import tuning
from npulab.equiv.inputs.feeding import Case
from npulab.equiv.numeric.pair import RejectedError
from npulab.equiv.numeric.terms import Operation, Term, cone, declared, evaluate, read
from npulab.ir import Array
from npulab.ir.core.graph import fingerprint
from npulab.support.errors import ExecutionError, LimitError


class TooLargeError(RejectedError):
    """The original may well accept these inputs, but they cannot be run here."""


class ValueCache:
    def __init__(self) -> None:
        self._arrays: OrderedDict[tuple[int, Term], Array] = OrderedDict()
        self._numbers: dict[object, int] = {}
        self._bytes = 0

    def sample(self, case: Case) -> Sample:
        contents = tuple((term, fingerprint(array)) for term, array in case.feeds.items())
        return Sample(self, self._numbers.setdefault(contents, len(self._numbers)), case)

    def get(self, number: int, term: Term) -> Array | None:
        key = number, term.stand_in or term
        if key in self._arrays:
            self._arrays.move_to_end(key)
        return self._arrays.get(key)

    def put(self, number: int, term: Term, array: Array) -> None:
        if (key := (number, term.stand_in or term)) not in self._arrays:
            self._arrays[key] = array
            self._bytes += array.nbytes + tuning.BYTES_AN_ENTRY
        while self._bytes > tuning.CACHE_BYTES:
            self._bytes -= self._arrays.popitem(last=False)[1].nbytes + tuning.BYTES_AN_ENTRY


class Sample:
    """One set of graph inputs, and through it any term's value in the declared dtypes."""

    def __init__(self, cache: ValueCache, number: int, case: Case) -> None:
        self.cache, self.number, self.case = cache, number, case

    def values(self, terms: Iterable[Term]) -> dict[Term, Array]:
        """Raises RejectedError where a step on the way refuses its operands."""
        wanted, env = set(terms), dict(self.case.feeds)

        def is_cached(term: Term) -> bool:
            if term not in env and (array := self.cache.get(self.number, term)) is not None:
                env[term] = array
            return term in env

        def run_and_keep(step: Operation, operands: list[Array | None]) -> Sequence[Array]:
            results = declared(step, operands)
            for term, array in zip(step.results, results):
                self.cache.put(self.number, term, array)
            return results

        try:
            evaluate(cone(wanted, is_cached)[0], env, wanted, run_and_keep)
        except ExecutionError as error:
            raise RejectedError(str(error)) from None
        except LimitError as error:
            raise TooLargeError(str(error)) from None
        return {term: read(env, term) for term in wanted}

    def __getitem__(self, term: Term) -> Array:
        cached = self.cache.get(self.number, term)
        return self.values([term])[term] if cached is None else cached
