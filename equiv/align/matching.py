"""Finds, by its numbers, the old value that a new one stands for. Inner names need not match."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Operation, Side, Term, cone
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


class Matcher:
    """A match is only a guess: the region that it closes is judged afterwards, element by element."""

    def __init__(self, before: Side, sample: Sample, by_name: bool = False) -> None:
        """With `by_name`, a value that has a like namesake matches that or nothing, so a fault stays in place."""
        self.before, self.sample, self.by_name = before, sample, by_name
        self._taken: set[Term] = set()

    def match(self, new: Term, name: str) -> Term | None:
        try:
            array = self.sample[new]
        except RejectedError:
            return None
        sketch = _sketch(array)
        namesake = self.before.terms.get(name)
        old = namesake and self.sample[namesake]
        is_alike = old is not None and (old.shape, old.dtype) == (array.shape, array.dtype)
        if old is not None and is_alike and _distances(_sketch(old)[None], sketch, array.dtype)[0] <= 1:
            return namesake
        if is_alike and self.by_name and namesake and _op(namesake) == _op(new):
            return None
        # Many unrelated values are all zeros, or the same few small integers.
        is_telling = np.unique(sketch).size > 1 or (new.is_real and sketch.size == 1 and sketch[0] % 1 != 0)
        if not is_telling or (array.dtype, array.shape) not in self._sketches:
            return None
        terms, sketches = self._sketches[array.dtype, array.shape]
        distances = _distances(sketches, sketch, array.dtype)
        close = [(terms[index], distances[index]) for index in np.flatnonzero(distances <= 1)]
        if not close:
            return None
        best = min(close, key=lambda pair: (_op(pair[0]) != _op(new), pair[0] in self._taken, pair[1]))[0]
        self._taken.add(best)
        return best

    @cached_property
    def _sketches(self) -> dict[tuple[DType, tuple[int, ...]], tuple[list[Term], Array]]:
        groups: dict[tuple[DType, tuple[int, ...]], dict[Term, Array]] = defaultdict(dict)
        for term in sorted(self.before.values, key=lambda term: term.order):
            if term.data is None:
                array = self.sample[term]
                groups[array.dtype, array.shape][term] = _sketch(array)
        return {key: (list(group), np.stack(list(group.values()))) for key, group in groups.items()}


def right_but_for_shape(pair: Pair, sample: Sample) -> set[Operation]:
    """The steps behind values that both sides have, though in other shapes, as after lowering to a kernel's loops."""
    old, new = ([term for step in steps for term in step.results] for steps in (pair.old_steps, pair.new_steps))
    try:
        arrays = sample.values([*old, *new])
    except RejectedError:
        return set()
    groups: dict[tuple[DType, int], list[Term]] = defaultdict(list)
    for term in old:
        groups[arrays[term].dtype, arrays[term].size].append(term)
    sketches = {term: _sketch(array) for term, array in arrays.items()}
    twins: list[Term] = []
    for term in new:
        array = arrays[term]
        others = [other for other in groups[array.dtype, array.size] if arrays[other].shape != array.shape]
        if others and np.unique(sketches[term]).size > 1:
            distances = _distances(np.stack([sketches[other] for other in others]), sketches[term], array.dtype)
            twins += [term, others[distances.argmin()]] if distances.min() <= 1 else []
    return set(cone(twins, pair.leaves.__contains__)[0])


def _op(term: Term) -> str | None:
    return term.step and term.step.node.op


@lru_cache(maxsize=256)
def _places(size: int) -> Array:
    return np.arange(size) if size <= tuning.SKETCH else np.random.default_rng(0).integers(0, size, tuning.SKETCH)


def _sketch(array: Array) -> Array:
    return np.nan_to_num(array.flat[_places(array.size)].astype(np.float64), nan=-7e300, posinf=1e300, neginf=-1e300)


def _distances(sketches: Array, sketch: Array, dtype: DType) -> Array:
    """How far each sketch is from the new one, where 1 is the most that rounding is likely to do."""
    tolerance = max(1e-4, 16 * float(dtypes.info(dtype).eps)) if dtype in dtypes.REALS else 0
    sizes = np.sort(np.abs(sketch[sketch != 0]))
    allowed = tolerance * (np.abs(sketch) + (sizes[sizes.size // 4] if sizes.size else 0)) + 1e-300
    return np.asarray((np.abs(sketches - sketch) / allowed).max(1, initial=0))
