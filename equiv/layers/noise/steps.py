"""What a right device may do to a node's numbers, imitated by random moves in a float64 run."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.noise.narrowing import Narrowing
from npulab.equiv.layers.noise.op_errors import error_of
from npulab.equiv.layers.noise.precision import coarsest, is_plain, unit_of
from npulab.equiv.layers.recompute import Operands, Plan, Recomputation, wide_step
from npulab.interp.step.control import BODY_RUNNER
from npulab.interp.step.nodes import widen
from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.core import dtypes


@dataclass(frozen=True)
class NoisyStep:
    """Runs nodes in float64, and moves their numbers as a device would that computes in the given precisions."""

    # Runs 2n and 2n+1 go opposite ways.
    number: int
    precision: Callable[[Node], DType]
    narrowed: Mapping[Node, Narrowing]
    # The values that no device rounds. Without them, that is told from their numbers.
    exact: Container[str] | None = None
    # The nodes that round nothing.
    still: Container[Node] = ()

    def __call__(self, node: Node, operands: Operands) -> Sequence[Array]:
        present = [array for array in operands if array is not None]
        if has_trait(node, Trait.MOVEMENT | Trait.SHAPE_ONLY) or node in self.still or not present:
            return wide_step(node, operands)
        dtype, narrowing = self.precision(node), self.narrowed.get(node)
        rng = np.random.default_rng([self.number // 2, zlib.crc32(ascii(node.name).encode())])
        if has_trait(node, Trait.CONTROL):
            return self._with_noisy_bodies(node, operands, dtype, rng)
        dtype = coarsest([dtype, narrowing.precision]) if narrowing else dtype
        error, wide_unit = error_of(node, present[0], operands), min(unit_of(dtype), unit_of(dtypes.FLOAT32))
        nudge = tuning.NUDGE * math.hypot(unit_of(dtype), wide_unit * math.sqrt(max(error.terms - 1, 0)))
        moved = list(operands)
        for place, (value, array) in enumerate(zip(node.inputs, operands)):
            if array is not None and narrowing and place == 0:
                moved[0] = self._moved(array, nudge, dtype, rng, tuning.NUDGE * narrowing.half_steps(array))
            # A mask's 1 that moved would let its -3e38 in.
            elif array is not None and value and not self._is_exact(value.name, array, dtype):
                moved[place] = self._moved(array, nudge, dtype, rng)
        results = list(wide_step(node, moved))
        lost = nudge * error.cancelling + tuning.NUDGE * wide_unit * error.cancelling_wide
        for place, (value, array) in enumerate(zip(node.outputs, results) if error.terms > 1 else ()):
            is_first_of_a_norm = place == 0 and has_trait(node, Trait.NORMALIZATION)
            # However plain a norm's result, the root on the way to it was not.
            if not self._is_exact(value.name, array, dtype) or (is_first_of_a_norm and np.any(lost)):
                results[place] = self._moved(array, nudge, dtype, rng, 0.0 if place and np.ndim(lost) else lost)
        return results

    def _is_exact(self, name: str, array: Array, dtype: DType) -> bool:
        return array.dtype not in dtypes.REALS or (is_plain(array, dtype) if self.exact is None else name in self.exact)

    def _with_noisy_bodies(
        self, node: Node, operands: Operands, dtype: DType, rng: np.random.Generator
    ) -> Sequence[Array]:
        def precision(inner: Node) -> DType:
            return coarsest([dtype, *(value.dtype for value in (*inner.operands, *inner.outputs))])

        def run_body(body: Graph, inputs: Mapping[str, Array], wide: bool) -> dict[str, Array]:
            # A sum that grows by the same step rounds the same way each round, so half the runs repeat their moves.
            number = self.number + (0 if self.number % 4 < 2 else 4 * int(rng.integers(2**32)))
            plan = Plan(body, {value.name for value in body.outputs})
            run = Recomputation(plan, inputs, replace(self, number=number, precision=precision, exact=None))
            return {name: widen(run.compute(name)) for name in plan.turns}

        token = BODY_RUNNER.set(run_body)
        try:
            return wide_step(node, operands)
        finally:
            BODY_RUNNER.reset(token)

    def _moved(
        self, array: Array, nudge: float, dtype: DType, rng: np.random.Generator, absolute: float | Array = 0
    ) -> Array:
        """Rounding keeps a number's sign, and below the normal numbers its steps stop shrinking."""
        limits, numbers = dtypes.info(dtype), array.astype(np.float64, order="C").reshape(-1)
        # Devices flush the subnormal numbers of wider dtypes to zero.
        step = float(limits.smallest_subnormal) / 2 if dtype == dtypes.FLOAT16 else float(limits.tiny)
        size = np.abs(numbers)
        reach = np.clip(size * nudge, tuning.NUDGE * step, size, out=size)
        if np.any(absolute):
            reach += np.broadcast_to(absolute, array.shape).ravel()
        reach *= (rng.random(reach.size, np.float32) - 0.5) * (2 if self.number % 2 else -2)
        np.add(numbers, reach, out=numbers, where=np.isfinite(numbers) & ~np.isnan(reach))
        return numbers.reshape(array.shape)
