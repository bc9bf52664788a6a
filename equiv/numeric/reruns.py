"""Further runs of a pair on one set of inputs, each made when it is first needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.runs import Watched, wide
from npulab.equiv.numeric.terms import Arrays, Runner
from npulab.ir import Array
from npulab.support.errors import ExecutionError, LimitError

Runs = tuple[list[Array], list[Array]]


class Reruns:
    def __init__(self, pair: Pair, feeds: Arrays) -> None:
        self.pair, self.feeds = pair, feeds
        self._floats = {term: array for term, array in feeds.items() if term.is_real}
        self._perturbed: list[Runs | None] = []

    @cached_property
    def wide(self) -> Runs | None:
        return self.attempt(self.feeds, wide)

    @cached_property
    def watched(self) -> Watched:
        self.attempt(self.feeds, watcher := Watched())
        return watcher

    def perturbed(self, number: int) -> Runs | None:
        if number == len(self._perturbed):
            self._perturbed.append(self.attempt(self.feeds, self.pair.perturbed(number)))
        return self._perturbed[number]

    def attempt(self, feeds: Arrays, runner: Runner) -> Runs | None:
        try:
            return self.pair.run(feeds, runner)
        except (RejectedError, ExecutionError, LimitError):
            return None  # a flip can push an index out of range

    def nearby(self, move: Callable[[Array, float], Array]) -> Iterator[Arrays]:
        """The inputs with their floats moved a little each way, where that does not overflow them."""
        for share in tuning.NEARBY:
            moved = {
                term: np.asarray(move(array.astype(np.float64), share)).astype(array.dtype)
                for term, array in self._floats.items()
            }
            if all((np.isinf(moved[term]) == np.isinf(array)).all() for term, array in self._floats.items()):
                yield {**self.feeds, **moved}

    @cached_property
    def largest_inputs(self) -> list[float]:
        largest = (float(np.abs(array).max()) for array in self._floats.values() if array.size)
        return [math.inf if math.isnan(each) else each for each in largest]

    @cached_property
    def has_nan_or_plus_infinity(self) -> bool:
        """Minus infinity is left out, since inside a model it is an everyday mask."""
        return math.inf in self.largest_inputs and not all((each < np.inf).all() for each in self._floats.values())

    @cached_property
    def is_emptied(self) -> bool:
        """Whether a size is set to 0. Where the first graph then gives no number, it was not meant for that."""
        return any(array.size == 0 and 0 not in (term.value.shape or ()) for term, array in self.feeds.items())

    @cached_property
    def is_ordinary(self) -> bool:
        return all(
            each <= tuning.LARGEST_ORDINARY and not 0 < each < tuning.SMALLEST_ORDINARY for each in self.largest_inputs
        )


def picked(runs: Runs | None, output: int, like: Array, places: Array) -> tuple[Array, Array]:
    """Some elements of another run's outputs. Where that run went another way, nothing is known of them."""
    if runs is None or any(side[output].shape != like.shape for side in runs):
        return np.full(places.size, np.nan), np.full(places.size, np.nan)
    return take(runs[0][output], places), take(runs[1][output], places)


def take(array: Array, places: Array) -> Array:
    flat = array.reshape(-1)
    return flat if places.size == flat.size else flat[places]
