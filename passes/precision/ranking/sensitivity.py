"""How much of the outputs' error each rounding causes, from one run and its derivatives.

To first order a rounding error `d` in a value moves the outputs by `J d`. For a random direction `r`, the mean square
of `(r J) . d` is the square of that length, and one backward sweep gives `r J` for every value at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from npulab.equiv.numeric.masks import masked_elements
from npulab.interp import run_node
from npulab.interp.backend.implementation import Call, Tensor, unguarded
from npulab.interp.backend.xla import on_xla
from npulab.interp.step.nodes import call_for
from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.core.dtypes import FLOAT32, REALS
from npulab.passes.precision import tuning
from npulab.passes.precision.conversion import Converter
from npulab.passes.precision.dataflow import Site
from npulab.passes.precision.hazards.survey import run_narrowed, saturated
from npulab.passes.precision.retyping import narrowed_positions
from npulab.passes.precision.tracing import Executed, trace

# For a set of sites, the square of the relative error that comes as soon as any one of them is narrow.
Errors = dict[frozenset[Site], float]
# The derivative of the outputs by one value, for each direction.
Slopes = list[Array]


def rounding_errors(converter: Converter, sample: Mapping[str, Array], seed: int) -> Errors:
    return _Sweep(converter, seed).errors_on(sample)


class _Sweep:
    def __init__(self, converter: Converter, seed: int) -> None:
        self.converter, self.flow, self.masks = converter, converter.flow, converter.masks
        self.random = np.random.default_rng(seed)
        self.errors: Errors = defaultdict(float)
        # Arrays are known by their identity, which lasts through branches, loops and fused ops.
        self.makers: dict[int, Node] = {}
        self.slopes: dict[int, Slopes] = {}
        self.read: set[int] = set()

    def errors_on(self, sample: Mapping[str, Array]) -> Errors:
        tape: list[Executed] = []
        outputs = trace(self.flow.graph, sample, tape.append)
        for step in tape:
            if not step.node.subgraphs:
                self.makers |= dict.fromkeys(map(id, step.results), step.owner)
                self.read.update(map(id, step.operands))
        for value in self.flow.graph.outputs:
            if (array := outputs[value.name]).dtype in REALS:
                self._hand_back(array, value, None, self._as_output(array))
        while tape:
            step = tape.pop()
            if step.node.decomposition and step.node in self.flow.narrowed:
                self._own_error(step, run_narrowed(step, self.flow, lambda _: None))
            elif not step.node.subgraphs:
                self._back_through(step)
        return self.errors

    def _back_through(self, step: Executed) -> None:
        node = step.node
        for array in step.results:
            # A loop has stacked it or cut it up.
            if array.dtype in REALS and id(array) not in self.read and id(array) not in self.slopes:
                self._hand_back(array, None, None, self._as_output(array))
        is_followed = any(id(array) in self.slopes for array in step.results)
        if is_followed and node in self.flow.narrowed:
            self._round_constants(step)
        results = [self.slopes.pop(id(array), None) for array in step.results]
        values = [value and self.flow.source(value) for value in node.inputs]
        moving = [
            at
            for at, (value, array) in enumerate(zip(values, step.operands))
            if value and array is not None and array.dtype in REALS and array.size
            if not value.is_constant and (node is step.owner or id(array) in self.makers)
        ]
        if not moving or has_trait(node, Trait.SHAPE_ONLY):
            return
        found = _derivatives(step, moving, results) if is_followed else None
        if found or is_followed or any(array.dtype not in REALS for array in step.results):
            for index, at in enumerate(moving):
                operand = step.operands[at]
                assert operand is not None
                self._hand_back(operand, values[at], step.owner, found[index] if found else self._as_output(operand))

    def _as_output(self, array: Array) -> Slopes:
        """Also where no derivative leads on, as into an ArgMax: then the value's own relative error counts."""
        numbers = np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0)
        counted = ~masked_elements(numbers, numbers != 0)
        length = float(np.linalg.norm(numbers[counted])) or 1
        draws = (counted * self.random.standard_normal(array.shape, FLOAT32) for _ in range(tuning.DIRECTIONS))
        return [np.asarray(draw / length).astype(array.dtype) for draw in draws]

    def _hand_back(self, array: Array, value: Value | None, reader: Node | None, slopes: Slopes) -> None:
        """Note what it does to this reader that the value is rounded, and add the slopes to the value's."""
        maker = self.makers.get(id(array))
        if maker is not None:
            known = self.slopes.get(id(array))
            self.slopes[id(array)] = [np.asarray(a + b) for a, b in zip(known, slopes)] if known else slopes
        if array.dtype != FLOAT32 or (maker is reader and maker is not None and maker.decomposition):
            return
        change = saturated(array, self.flow.dtype).astype(FLOAT32) - array
        if value in self.masks.of:
            # A smaller mask shows only where all of a row is masked. The scores there no longer vanish in it.
            is_masked = np.abs(array) >= self.masks.masked_from[value]
            mask, change = self.masks.of[value], np.where(is_masked, np.float32(0), change)
            self._charge((*mask.nodes, *mask.sources), _square(slopes, is_masked))
        self._charge((maker, value and self.flow.makers.get(value), reader), _square(slopes, change))

    def _round_constants(self, step: Executed) -> None:
        operands = list(step.operands)
        for at in narrowed_positions(step.node):
            value = self.flow.source(step.node.inputs[at])  # type: ignore[arg-type]
            if value.data is not None and value not in self.masks.of:
                operands[at] = self.converter.rounded(value.data).astype(FLOAT32)
        if any(new is not old for new, old in zip(operands, step.operands)):
            self._own_error(step, run_node(step.node, operands))

    def _own_error(self, step: Executed, results: Sequence[Array]) -> None:
        weights = (value for value in self.flow.reads[step.node] if value in self.converter.weights)
        squares = (
            _square(self.slopes[id(true)], found.astype(FLOAT32) - true)
            for found, true in zip(results, step.results)
            if id(true) in self.slopes and found.shape == true.shape
        )
        self._charge((step.node, *weights), sum(squares))

    def _charge(self, sites: Iterable[Site | None], square: float) -> None:
        self.errors[frozenset(filter(None, sites))] += square


def _square(slopes: Slopes, change: Array) -> float:
    """Errors that are independent of each other are known well from few directions. Those that pull one way, as a
    rounded weight's do, may be far larger."""
    together = apart = 0.0
    for slope in slopes:
        moves = np.ravel(slope * change)
        if not np.isfinite(total := float(moves.sum())):
            moves = np.nan_to_num(moves, nan=0, posinf=1, neginf=-1)
            total = float(moves.sum())
        together, apart = together + total * total, apart + float(moves @ moves)
    return min(max(together, apart) / len(slopes), 1)


class _Pullback(NamedTuple):
    call: Call
    operands: tuple[int, ...]
    results: tuple[int, ...]


def _derivatives(step: Executed, moving: list[int], results: Sequence[Slopes | None]) -> list[Slopes] | None:
    """For each moving operand its slopes, or None where the op has no derivative."""
    call = call_for(step.node, step.operands, False)
    if has_trait(step.node, Trait.DISCONTINUOUS) or not all(each.is_static for each in call.results):
        return None
    which = _Pullback(call, tuple(moving), tuple(at for at, slopes in enumerate(results) if slopes))
    directions = zip(*filter(None, results))
    return list(map(list, zip(*(on_xla(_pulled_back, which, *step.operands, *each) for each in directions))))


def _pulled_back(which: _Pullback, *arrays: Tensor) -> tuple[Tensor, ...]:
    operands, slopes = arrays[: -len(which.results)], arrays[-len(which.results) :]

    def forward(*moving: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(which.operands, moving))
        results = unguarded(which.call, *(given.get(at, operand) for at, operand in enumerate(operands)))
        return tuple(results[at] for at in which.results)

    found = jax.vjp(forward, *(operands[at] for at in which.operands))[1](slopes)
    # A slope of 0 times an infinite one, as at the root of 0, must not blind all that comes before.
    return tuple(jax.numpy.nan_to_num(each, nan=0, posinf=0, neginf=0) for each in found)
