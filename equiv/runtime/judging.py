"""Judges what a runtime gave on one sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np

from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.layers.dumps.band import against_noise
from npulab.equiv.layers.dumps.device import Device
from npulab.equiv.layers.dumps.rounding import coarsest
from npulab.equiv.layers.dumps.tensors import Dumped
from npulab.equiv.layers.dumps.wrong import worst_element
from npulab.equiv.layers.masks import masks_begin
from npulab.equiv.numeric.accuracy import distance
from npulab.equiv.numeric.band import PLAIN, is_close, relative_error
from npulab.equiv.numeric.deadline import require_time
from npulab.equiv.numeric.judge import Finding, Outcome
from npulab.equiv.numeric.runs import Traced, Watched
from npulab.equiv.numeric.terms import cone
from npulab.equiv.verdict import Difference
from npulab.ir import Array, dims
from npulab.ir.analysis.discontinuity import can_flip
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError


class Reference:
    """The graph on one sample, in its declared dtypes."""

    def __init__(self, task: Task, sample: Sample) -> None:
        self.task, self.sample, self.graph = task, sample, task.before.graph
        self.feeds = task.before.named(sample.case.feeds)
        traced = Traced(partial(sample.cache.results, sample.number))
        self.outputs = task.whole.run(sample.case.feeds, traced)[0]
        self.executed = frozenset(traced.executed)

    def is_undefined(self, name: str) -> bool:
        """Whether a value follows from a step that ONNX leaves open on these operands, so that it proves nothing."""
        steps = cone([self.task.before.terms[name]], lambda term: False)[0]
        if not any(can_flip(step.node) for step in steps):
            return False
        return not {*self._watched.undefined_casts, *self._watched.rounded_nans}.isdisjoint(steps)

    @cached_property
    def _watched(self) -> Watched:
        self.task.whole.run(self.sample.case.feeds, watched := Watched())
        return watched


def judge_results(reference: Reference, results: Sequence[Array]) -> Outcome:
    judge, graph, outcome = _Judge(reference, results), reference.graph, Outcome(executed=reference.executed)
    turns = {name: turn for turn, name in enumerate(graph.values)}
    for output in sorted(range(len(results)), key=lambda each: turns[graph.outputs[each].name]):
        ours, theirs = reference.outputs[output], results[output]
        difference, is_sharp = judge.compare(graph.outputs[output].name, ours, theirs)
        if difference:
            outcome.findings.append(Finding(output, difference, PLAIN))
        elif is_sharp and not (ours.size and np.isnan(ours).all()):
            outcome.compared.add(output)
        outcome.error = max(outcome.error, relative_error(ours, theirs))
    return outcome


class _Judge:
    """A runtime has no float64 run to show, so its outputs are judged as a dump is, and in running order."""

    def __init__(self, reference: Reference, results: Sequence[Array]) -> None:
        self.reference, self.results, self.rules = reference, results, reference.task.rules

    def compare(self, name: str, ours: Array, theirs: Array) -> tuple[Difference | None, bool]:
        """What is wrong, and whether a fault could have shown at all."""
        rules = self.rules
        if theirs.shape != ours.shape or not self._can_stand_for(theirs, ours):
            if theirs.shape != ours.shape and not rules.exact and self._rounding_decides_shape(name, ours):
                return None, False
            types = (each.dtype.name + dims.spell(each.shape) for each in (theirs, ours))
            return Difference("signature", "it is {}, and should be {}".format(*types), name), True
        if {ours.dtype, theirs.dtype} <= dtypes.INTEGERS:
            theirs = theirs.astype(ours.dtype)  # a sum that NumPy widened wraps, once it is stored
        is_special = np.isnan(ours) | ((ours == 0) & (theirs == 0))
        is_same = ((ours == theirs) & (np.signbit(ours) == np.signbit(theirs))) | (np.isnan(ours) & np.isnan(theirs))
        if rules.special_values and (places := np.flatnonzero((is_special | np.isinf(ours)) & ~is_same)).size:
            return worst_element("special", name, ours, theirs, places), True
        if not (places := np.flatnonzero(~is_same & ~is_special)).size:
            return None, True
        if self.reference.is_undefined(name):
            return None, False
        if rules.exact or name not in self.reference.graph.producers:
            return worst_element("inexact" if rules.exact else "value", name, ours, theirs, places), True
        if rules.max_error and relative_error(ours, theirs) < math.inf and distance(theirs, ours) <= rules.max_error:
            return None, True
        if self._is_screened and is_close(ours, theirs):
            return None, True
        return self._against_noise(name, ours, theirs)

    def _against_noise(self, name: str, ours: Array, theirs: Array) -> tuple[Difference | None, bool]:
        try:
            exact = self._device.expected(name)
        except (ExecutionError, LimitError):
            return None, False  # a flip can push an index out of range
        if exact.shape != ours.shape:
            return None, False
        if self._is_beyond_its_precision(name):
            return None, False
        judged = theirs
        if ours.dtype in dtypes.REALS:
            # At the very end of a dtype, one rounding decides between its largest number and infinity.
            at_end = np.copysign(float(dtypes.info(ours.dtype).max), theirs.astype(np.float64))
            judged = np.where(np.isinf(theirs) & np.isfinite(exact), at_end, theirs)
            judged = np.where(np.isnan(ours), exact, judged)
        # The run in the declared dtypes is right too, overflows and all.
        right_runs = chain([ours], _in_time(self._device.perturbed(name, exact.shape)))
        dtype = coarsest([ours.dtype, self.rules.precision or ours.dtype])
        # Only a runtime that narrows has a reason to change a mask.
        masked_in = self._device.masked_in(name) if self.rules.precision else None
        judgement = against_noise(exact, judged, dtype, right_runs, masked_in, self._device.can_flip(name))
        if not judgement.places.size:
            return None, judgement.is_sharp
        return worst_element("value", name, exact, theirs, judgement.places, judgement.bands), True

    def _is_beyond_its_precision(self, name: str) -> bool:
        """A runtime that narrows must hold ordinary inputs and the user's own, but not the checker's large ones."""
        precision, reference = self.rules.precision, self.reference
        if not precision or reference.sample in reference.task.pool.everyday:
            return False
        floats = [array for array in reference.feeds.values() if array.dtype in dtypes.REALS]
        is_too_large = any((abs(array[np.isfinite(array)]) >= -masks_begin(precision)).any() for array in floats)
        return is_too_large or bool(self._device.overflowing(self._device.layer(name)))

    def _can_stand_for(self, theirs: Array, ours: Array) -> bool:
        """NumPy widens at will and JAX narrows integers, so only a float with fewer digits is another type."""
        if self.rules.exact or (ours.dtype in dtypes.FLOATS) != (theirs.dtype in dtypes.FLOATS):
            return theirs.dtype == ours.dtype
        if ours.dtype not in dtypes.FLOATS or self.rules.max_error:
            return True
        return theirs.dtype == self.rules.precision or dtypes.info(theirs.dtype).nmant >= dtypes.info(ours.dtype).nmant

    def _rounding_decides_shape(self, name: str, ours: Array) -> bool:
        """A flip before NonZero changes how many elements come out."""
        return any(run.shape != ours.shape for run in self._device.perturbed(name))

    @property
    def _is_screened(self) -> bool:
        """A dear graph is judged in full once, and after that only where a difference can be seen."""
        task = self.reference.task
        return task.is_dear(task.whole) and self.reference.sample is not task.pool.small

    @cached_property
    def _device(self) -> Device:
        graph, feeds = self.reference.graph, self.reference.feeds
        dump = {
            value.name: theirs.astype(ours.dtype) if theirs.shape == ours.shape else ours
            for value, ours, theirs in zip(graph.outputs, self.reference.outputs, self.results)
            if value.name in graph.producers
        }
        dumped = Dumped(graph, dump, feeds)
        dumped.round_to(self.rules.precision or dtypes.FLOAT64, dump)
        return Device(graph, dumped)


def _in_time(runs: Iterable[Array]) -> Iterator[Array]:
    for run in runs:
        require_time()
        yield run
