"""The original's values on whole-graph inputs: computed on demand, and kept from pass to pass within a bound."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import ref

from npulab.equiv import tuning
from npulab.equiv.inputs.feeding import Case
from npulab.equiv.numeric.pair import RejectedError
from npulab.equiv.numeric.terms import Operation, Term, cone, declared, evaluate, read, same_bits
from npulab.ir import Array
from npulab.ir.core.graph import fingerprint
from npulab.support.errors import ExecutionError, LimitError


class TooLargeError(RejectedError):
    """The original may well accept these inputs, but they cannot be run here."""


class _Entry(NamedTuple):
    array: Array
    # The step that gave it, and from which arrays. A stand-in's entry may stem from others.
    step: Operation
    operands: list[ref[Array] | None]


class ValueCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[int, Term], _Entry] = OrderedDict()
        self._numbers: dict[object, int] = {}
        self._bytes = 0

    def sample(self, case: Case) -> Sample:
        contents = tuple((term, fingerprint(array)) for term, array in case.feeds.items())
        return Sample(self, self._numbers.setdefault(contents, len(self._numbers)), case)

    def get(self, number: int, term: Term) -> Array | None:
        if (entry := self._entries.get(key := (number, term.stand_in or term))) is None:
            return None
        self._entries.move_to_end(key)
        return entry.array

    def put(self, number: int, step: Operation, operands: list[Array | None], results: Sequence[Array]) -> None:
        sources = [None if array is None else ref(array) for array in operands]
        for term, array in zip(step.results, results):
            if (key := (number, term.stand_in or term)) not in self._entries:
                self._entries[key] = _Entry(array, step, sources)
                self._bytes += array.nbytes + tuning.BYTES_AN_ENTRY
        while self._bytes > tuning.CACHE_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1].array.nbytes + tuning.BYTES_AN_ENTRY

    def results(self, number: int, step: Operation, operands: list[Array | None]) -> Sequence[Array]:
        """Runs the step, unless its function has run on these very arrays."""
        entries = [self._entries.get((number, term.stand_in or term)) for term in step.results]
        known = [
            entry.array
            for entry in entries
            if entry
            and entry.step.function == step.function
            and [each is None for each in operands] == [each is None for each in entry.operands]
            and all(a is (b and b()) for a, b in zip(operands, entry.operands))
        ]
        if len(known) == len(entries):
            return known
        # A kept array takes the place of an equal one, so that the steps after it are known again.
        results = zip(entries, declared(step, operands))
        return [entry.array if entry and same_bits(entry.array, array) else array for entry, array in results]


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
            self.cache.put(self.number, step, operands, results := declared(step, operands))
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
