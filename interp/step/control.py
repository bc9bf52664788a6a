"""If, Loop and Scan in step mode, as Python's own control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from npulab.interp.backend.implementation import Call, Tensor
from npulab.interp.step.nodes import run_steps
from npulab.ir import Array, Graph, TensorType
from npulab.ir.core.limits import check_tensor_bytes
from npulab.ir.ops.control import BRANCHES, decided, listed
from npulab.support.errors import ExecutionError

# How the ops run the graphs that they hold. Memory mode swaps it, so that it reaches into them.
BODY_RUNNER: ContextVar[Callable[..., dict[str, Array]]] = ContextVar("body_runner", default=run_steps)
# Step mode takes a loop that goes on longer for one that never ends.
MAX_TRIPS = 100_000


def _run(call: Call, body: Graph, operands: Sequence[Array]) -> list[Array]:
    inputs = {value.name: operand for value, operand in zip(body.inputs, operands)}
    results = BODY_RUNNER.get()(body, inputs, wide=call.wide)
    return [results[value.name] for value in body.outputs]


def step_if(call: Call, condition: Array, *captures: Array) -> list[Array]:
    return _run(call, call[BRANCHES[not condition.item()]], captures)


def counters(body: Graph, index: Tensor) -> list[Tensor]:
    index_shape, condition_shape = ((1,) * (value.rank or 0) for value in body.inputs[:2])
    return [index.reshape(index_shape), np.ones(condition_shape, bool)]


def split(call: Call, values: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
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


def step_loop(call: Call, trips: Array | None = None, condition: Array | None = None, *values: Array) -> list[Array]:
    body, (carried, captures) = call["body"], split(call, values)
    limit = np.inf if trips is None else trips.item()
    going = condition is None or condition.item()
    stacks: list[list[Array]] = [[] for _ in call.results[len(carried) :]]
    index = 0
    while going and index < limit:
        if index == MAX_TRIPS or (limit > MAX_TRIPS and decided(body.outputs[0])):
            raise ExecutionError(f"it runs over {MAX_TRIPS:,} rounds, which is the limit")
        again, *results = _run(call, body, [*counters(body, np.array(index, np.int64)), *carried, *captures])
        for stack, result in zip(stacks, results[len(carried) :]):
            stack.append(result)
        going, carried, index = again.item(), results[: len(carried)], index + 1
    return [*carried, *map(_stack, stacks, call.results[len(carried) :])]


def scanned(call: Call, values: Sequence[Tensor], xp: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The carried values, the sequences with their rounds along axis 0, and the captures."""
    changing, captures = split(call, values)
    count = call["num_scan_inputs"]
    ways = zip(changing[-count:], listed(call["scan_input_axes"], count), listed(call["scan_input_directions"], count))
    sequences = [xp.moveaxis(each, axis, 0)[:: -1 if backward else 1] for each, axis, backward in ways]
    return changing[:-count], sequences, captures


def output_ways(call: Call, carried: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The axis and the step of each stacked result."""
    count = len(call["body"].outputs) - len(carried)
    ways = zip(listed(call["scan_output_axes"], count), listed(call["scan_output_directions"], count))
    return [(axis, -1 if backward else 1) for axis, backward in ways]


def step_scan(call: Call, *values: Array) -> list[Array]:
    carried, sequences, captures = scanned(call, values, np)
    ways = output_ways(call, carried)
    stacks: list[list[Array]] = [[] for _ in ways]
    for index in range(len(sequences[0])):
        results = _run(call, call["body"], [*carried, *(each[index, ...] for each in sequences), *captures])
        carried = results[: len(carried)]
        for stack, result in zip(stacks, results[len(carried) :]):
            stack.append(result)
    parts = zip(stacks, call.results[len(carried) :], ways)
    return [*carried, *(_stack(stack[::step], result, axis) for stack, result, (axis, step) in parts)]
