"""Judges what a runtime gave on one sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.layers.masks import masks_begin
from npulab.equiv.layers.noise.band import against_noise
from npulab.equiv.layers.noise.narrowing import Narrowing
from npulab.equiv.layers.noise.observed import Observed
from npulab.equiv.layers.noise.simulation import Recomputed, Simulation
from npulab.equiv.layers.noise.wrong import worst_element
from npulab.equiv.numeric.accuracy import output_error
from npulab.equiv.numeric.band import PLAIN, is_close, relative_error
from npulab.equiv.numeric.deadline import require_time
from npulab.equiv.numeric.judge import Finding, Outcome
from npulab.equiv.runtime.expected import Expected
from npulab.equiv.verdict import Difference
from npulab.ir import Array, Node, dims
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError


@dataclass(frozen=True, eq=False)
class RuntimeTrial(Trial):
    # The outputs that ONNX leaves open on this sample, with the reason; and those of them that came out otherwise.
    unspecified: Sequence[str | None] = ()
    excused: frozenset[int] = frozenset()
    # The outputs in which noise could have hidden a fault.
    drowned: frozenset[int] = frozenset()


def judge_results(
    task: Task, narrowed: Mapping[Node, Narrowing], expected: Expected, results: Sequence[Array]
) -> RuntimeTrial:
    outputs, graph = _Outputs(task, narrowed, expected, results), task.before.graph
    outcome, excused, drowned = Outcome(executed=expected.executed), set(), set()
    turns = {name: turn for turn, name in enumerate(graph.values)}
    for output in sorted(range(len(results)), key=lambda each: turns[graph.outputs[each].name]):
        ours, theirs = expected.outputs[output], results[output]
        difference, could_show = outputs.compare(graph.outputs[output].name, ours, theirs)
        if difference and difference.index is not None and expected.unspecified[output]:
            excused.add(output)
        elif difference:
            outcome.findings.append(Finding(output, difference, PLAIN))
        elif not could_show:
            drowned.add(output)
        elif not (ours.size and np.isnan(ours).all()):
            outcome.compared.add(output)
        outcome.error = max(outcome.error, relative_error(ours, theirs))
    sample = expected.sample
    return RuntimeTrial(
        task.whole, sample.case, outcome, sample, expected.unspecified, frozenset(excused), frozenset(drowned)
    )


class _Result(NamedTuple):
    difference: Difference | None
    # Whether a fault could have shown at all.
    could_show: bool = True


_AGREES, _SAYS_NOTHING = _Result(None), _Result(None, False)


@dataclass(frozen=True)
class _Outputs:
    """A runtime has no float64 run to show, so its outputs are judged as a dump is, and in running order."""

    task: Task
    narrowed: Mapping[Node, Narrowing]
    expected: Expected
    results: Sequence[Array]

    def compare(self, name: str, ours: Array, theirs: Array) -> _Result:
        rules = self.task.rules
        if theirs.shape != ours.shape or not self._can_stand_for(theirs, ours):
            recomputed = theirs.shape != ours.shape and not rules.exact and self._recomputed(name)
            if recomputed and recomputed.has_noisy_shape(ours.shape):
                return _SAYS_NOTHING
            types = (each.dtype.name + dims.spell(each.shape) for each in (theirs, ours))
            return _Result(Difference("signature", "it is {}, and should be {}".format(*types), name))
        if {ours.dtype, theirs.dtype} <= dtypes.INTEGERS:
            theirs = theirs.astype(ours.dtype)  # a sum that NumPy widened wraps, once it is stored
        is_special = np.isnan(ours) | ((ours == 0) & (theirs == 0))
        is_same = ((ours == theirs) & (np.signbit(ours) == np.signbit(theirs))) | (np.isnan(ours) & np.isnan(theirs))
        if rules.special_values and (places := np.flatnonzero((is_special | np.isinf(ours)) & ~is_same)).size:
            return _Result(worst_element("special", name, ours, theirs, places))
        if not (places := np.flatnonzero(~is_same & ~is_special)).size:
            return _AGREES
        if rules.exact or name not in self.task.before.graph.producers:
            return _Result(worst_element("inexact" if rules.exact else "value", name, ours, theirs, places))
        if rules.max_error and output_error(theirs, ours) <= rules.max_error:
            return _AGREES
        if self._is_screened and is_close(ours, theirs):
            return _AGREES
        return self._against_noise(name, ours, theirs)

    def _against_noise(self, name: str, ours: Array, theirs: Array) -> _Result:
        recomputed = self._recomputed(name)
        if not recomputed or recomputed.exact.shape != ours.shape or self._is_beyond_its_precision(recomputed):
            return _SAYS_NOTHING
        exact, judged, rounding = recomputed.exact, theirs, recomputed.rounding
        if ours.dtype in dtypes.REALS:
            # At the very end of a dtype, one rounding decides between its largest number and infinity.
            at_end = np.copysign(float(dtypes.info(ours.dtype).max), theirs.astype(np.float64))
            judged = np.where(np.isinf(theirs) & np.isfinite(exact), at_end, theirs)
            judged = np.where(np.isnan(ours), exact, judged)
        if not self.task.rules.precision:  # only a runtime that narrows has a reason to change a mask
            rounding = replace(rounding, masked_in=None)
        # The run in the declared dtypes is right too, overflows and all.
        test = against_noise(exact, judged, rounding, chain([ours], _in_time(recomputed.noisy_alike())))
        if test.places.size:
            return _Result(worst_element("value", name, exact, theirs, test.places, test.bands))
        return _SAYS_NOTHING if test.is_drowned else _AGREES

    def _recomputed(self, name: str) -> Recomputed | None:
        if name not in self._simulation.names:
            return None
        try:
            return self._simulation.recompute(name)
        except (ExecutionError, LimitError):
            return None  # a flip can push an index out of range

    def _is_beyond_its_precision(self, recomputed: Recomputed) -> bool:
        """A runtime that narrows must hold ordinary inputs and the user's own, but not the checker's large ones."""
        precision = self.task.rules.precision
        if not precision or self.expected.sample in self.task.pool.everyday:
            return False
        floats = [array for array in self.expected.feeds.values() if array.dtype in dtypes.REALS]
        is_too_large = any((abs(array[np.isfinite(array)]) >= -masks_begin(precision)).any() for array in floats)
        return is_too_large or bool(recomputed.overflows)

    def _can_stand_for(self, theirs: Array, ours: Array) -> bool:
        """NumPy widens at will and JAX narrows integers, so only a float with fewer digits is another type."""
        rules = self.task.rules
        if rules.exact or (ours.dtype in dtypes.FLOATS) != (theirs.dtype in dtypes.FLOATS):
            return theirs.dtype == ours.dtype
        if ours.dtype not in dtypes.FLOATS or rules.max_error:
            return True
        return theirs.dtype == rules.precision or dtypes.info(theirs.dtype).nmant >= dtypes.info(ours.dtype).nmant

    @property
    def _is_screened(self) -> bool:
        """Runs in float64 cost much on a large graph, and compiles at a new size, so they await a difference."""
        task, sample, small = self.task, self.expected.sample, self.task.pool.small
        return sample is not small and (task.is_dear(task.whole) or sample.case.sizes != small.case.sizes)

    @cached_property
    def _simulation(self) -> Simulation:
        graph = self.task.before.graph
        results = {
            value.name: theirs.astype(ours.dtype) if theirs.shape == ours.shape else ours
            for value, ours, theirs in zip(graph.outputs, self.expected.outputs, self.results)
            if value.name in graph.producers
        }
        observed = Observed.of({**graph.defaults, **self.expected.feeds}, results)
        return Simulation(
            graph, observed.rounded_to(self.task.rules.precision or dtypes.FLOAT64, results), self.narrowed
        )


def _in_time(runs: Iterable[Array]) -> Iterator[Array]:
    for run in runs:
        require_time()
        yield run
