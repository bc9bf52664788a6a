"""If, Loop and Scan in jit mode, as XLA's control flow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.kernel import Call, Tensor, kernel
from npulab.interp.jit.staging import stage
from npulab.interp.step.control import counters, output_ways, scanned, split, step_if, step_loop, step_scan
from npulab.ir import Graph
from npulab.ir.ops.control import BRANCHES, decided
from npulab.support.errors import ExecutionError


def _trace(call: Call, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The body on tracers. Operands that are NumPy arrays are known to it, so they may decide shapes."""
    inputs = {value.name: operand for value, operand in zip(body.inputs, operands)}
    traced = {name: each for name, each in inputs.items() if not isinstance(each, np.ndarray)}
    abstract = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in traced.items()}
    program = stage(body, inputs | abstract, call.wide)
    return [jnp.asarray(result) for result in program(program.known, traced)]


@kernel("If", runs="host", step=step_if)
def if_(call: Call, condition: Tensor, *captures: Tensor) -> Any:
    then_, else_ = (partial(_trace, call, call[name], captures) for name in BRANCHES)
    if isinstance(condition, np.ndarray):
        return then_() if condition.item() else else_()
    # A branch that does not fit these shapes can only be taken by mistake, and jit mode reports none.
    for branch, other in ((then_, else_), (else_, then_)):
        try:
            jax.eval_shape(branch)
        except ExecutionError:
            return other()
    return lax.cond(condition.reshape(()), then_, else_)


@kernel("Loop", runs="host", step=step_loop)
def loop(call: Call, trips: Tensor = None, condition: Tensor = None, *values: Tensor) -> list[Tensor]:
    body, (start, captures) = call["body"], split(call, values)

    def round_(carried: list[Tensor], index: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        again, *results = _trace(call, body, [*counters(body, index), *carried, *captures])
        return again.reshape(()), results[: len(start)], results[len(start) :]

    if isinstance(trips, np.ndarray) and decided(body.outputs[0]) and (condition is None or 1 in call.statics):
        count = max(trips.item(), 0) if condition is None or condition.item() else 0
        carried, stacked = lax.scan(lambda *state: round_(*state)[1:], start, jnp.arange(count, dtype=np.int64))
        return [*carried, *stacked]

    def goes_on(state: tuple[Tensor, Tensor, list[Tensor]]) -> Tensor:
        return state[1] if trips is None else state[1] & (state[0] < trips.reshape(()))

    def advance(state: tuple[Tensor, Tensor, list[Tensor]]) -> tuple[Tensor, Tensor, list[Tensor]]:
        return state[0] + 1, *round_(state[2], state[0])[:2]

    going = np.True_ if condition is None else condition.reshape(())
    return lax.while_loop(goes_on, advance, (np.int64(0), going, start))[2]


@kernel("Scan", runs="host", step=step_scan)
def scan(call: Call, *values: Tensor) -> list[Tensor]:
    start, sequences, captures = scanned(call, values, jnp)

    def round_(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _trace(call, call["body"], [*carried, *slices, *captures])
        return results[: len(start)], results[len(start) :]

    carried, stacked = lax.scan(round_, start, sequences)
    ways = zip(stacked, output_ways(call, start))
    return [*carried, *(jnp.moveaxis(each[::step], 0, axis) for each, (axis, step) in ways)]
