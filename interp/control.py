"""If, Loop and Scan: Python's own control flow in step mode, and XLA's in jit mode."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.bodies import BODY_RUNNER
from npulab.interp.jit import stage
from npulab.interp.kernel import Call, Tensor, kernel
from npulab.ir import Array, ExecutionError, Graph, TensorType
from npulab.ir.limits import check_tensor_bytes
from npulab.ir.ops.control import BRANCHES, decided, listed

# Step mode takes a loop that goes on longer for one that never ends.
MAX_TRIPS = 100_000


def _run(call: Call, body: Graph, operands: Sequence[Array]) -> list[Array]:
    inputs = {value.name: operand for value, operand in zip(body.inputs, operands)}
    results = BODY_RUNNER.get()(body, inputs, wide=call.wide)
    return [results[value.name] for value in body.outputs]


def _trace(call: Call, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The body on tracers. Operands that are NumPy arrays are known to it, so they may decide shapes."""
    inputs = {value.name: operand for value, operand in zip(body.inputs, operands)}
    traced = {name: each for name, each in inputs.items() if not isinstance(each, np.ndarray)}
    abstract = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in traced.items()}
    program = stage(body, inputs | abstract, call.wide)
    return [jnp.asarray(result) for result in program(program.known, traced)]


def _step_if(call: Call, condition: Array, *captures: Array) -> list[Array]:
    return _run(call, call[BRANCHES[not condition.item()]], captures)


@kernel("If", runs="host", step=_step_if)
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


def _counters(body: Graph, index: Tensor) -> list[Tensor]:
    index_shape, condition_shape = ((1,) * (value.rank or 0) for value in body.inputs[:2])
    return [index.reshape(index_shape), np.ones(condition_shape, bool)]


def _split(call: Call, values: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The operands that change from round to round, and the captures."""
    end = len(values) - call["num_captures"]
    return list(values[:end]), list(values[end:])


def _stack(rounds: Sequence[Array], result: TensorType, axis: int = 0) -> Array:
    if not rounds:
        return np.zeros([size if isinstance(size, int) else 0 for size in result.shape or [0]], result.dtype)
    if len({each.shape for each in rounds}) > 1:
        raise ExecutionError("a stacked result changes its shape from one round to the next")
    check_tensor_bytes(len(rounds) * rounds[0].nbytes, "a stacked result")
    return np.stack(rounds, axis)


def _step_loop(call: Call, trips: Array | None = None, condition: Array | None = None, *values: Array) -> list[Array]:
    body, (carried, captures) = call["body"], _split(call, values)
    limit = np.inf if trips is None else trips.item()
    going = condition is None or condition.item()
    stacks: list[list[Array]] = [[] for _ in call.results[len(carried) :]]
    index = 0
    while going and index < limit:
        if index == MAX_TRIPS or (limit > MAX_TRIPS and decided(body.outputs[0])):
            raise ExecutionError(f"it runs over {MAX_TRIPS:,} rounds, which is the limit")
        again, *results = _run(call, body, [*_counters(body, np.array(index, np.int64)), *carried, *captures])
        for stack, result in zip(stacks, results[len(carried) :]):
            stack.append(result)
        going, carried, index = again.item(), results[: len(carried)], index + 1
    return [*carried, *map(_stack, stacks, call.results[len(carried) :])]


@kernel("Loop", runs="host", step=_step_loop)
def loop(call: Call, trips: Tensor = None, condition: Tensor = None, *values: Tensor) -> list[Tensor]:
    body, (start, captures) = call["body"], _split(call, values)

    def round_(carried: list[Tensor], index: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        again, *results = _trace(call, body, [*_counters(body, index), *carried, *captures])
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


def _scanned(call: Call, values: Sequence[Tensor], xp: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The carried values, the sequences with their rounds along axis 0, and the captures."""
    changing, captures = _split(call, values)
    count = call["num_scan_inputs"]
    ways = zip(changing[-count:], listed(call["scan_input_axes"], count), listed(call["scan_input_directions"], count))
    sequences = [xp.moveaxis(each, axis, 0)[:: -1 if backward else 1] for each, axis, backward in ways]
    return changing[:-count], sequences, captures


def _output_ways(call: Call, carried: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The axis and the step of each stacked result."""
    count = len(call["body"].outputs) - len(carried)
    ways = zip(listed(call["scan_output_axes"], count), listed(call["scan_output_directions"], count))
    return [(axis, -1 if backward else 1) for axis, backward in ways]


def _step_scan(call: Call, *values: Array) -> list[Array]:
    carried, sequences, captures = _scanned(call, values, np)
    ways = _output_ways(call, carried)
    stacks: list[list[Array]] = [[] for _ in ways]
    for index in range(len(sequences[0])):
        results = _run(call, call["body"], [*carried, *(each[index, ...] for each in sequences), *captures])
        carried = results[: len(carried)]
        for stack, result in zip(stacks, results[len(carried) :]):
            stack.append(result)
    parts = zip(stacks, call.results[len(carried) :], ways)
    return [*carried, *(_stack(stack[::step], result, axis) for stack, result, (axis, step) in parts)]


@kernel("Scan", runs="host", step=_step_scan)
def scan(call: Call, *values: Tensor) -> list[Tensor]:
    start, sequences, captures = _scanned(call, values, jnp)

    def round_(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _trace(call, call["body"], [*carried, *slices, *captures])
        return results[: len(start)], results[len(start) :]

    carried, stacked = lax.scan(round_, start, sequences)
    ways = zip(stacked, _output_ways(call, start))
    return [*carried, *(jnp.moveaxis(each[::step], 0, axis) for each, (axis, step) in ways)]
