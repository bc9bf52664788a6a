"""If, Loop and Scan in jit mode, as XLA's control flow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.guards import WATCH
from npulab.interp.backend.implementation import Call, Tensor, implements
from npulab.interp.jit.staging import stage
from npulab.interp.step.control import counters, output_ways, scanned, split, step_if, step_loop, step_scan
from npulab.ir import Graph, TensorType
from npulab.ir.ops.control import BRANCHES, decided
from npulab.support.errors import ExecutionError

# What goes from round to round: the first fault so far, and the carried values.
State = tuple[Tensor, list[Tensor]]


def _trace(call: Call, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The body on tracers. Operands that are NumPy arrays are known to it, so they may decide shapes."""
    inputs = {value.name: operand for value, operand in zip(body.inputs, operands)}
    traced = {name: each for name, each in inputs.items() if not isinstance(each, np.ndarray)}
    abstract = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in traced.items()}
    program = stage(body, inputs | abstract, call.wide)
    return [jnp.asarray(result) for result in program(program.known, traced, WATCH.get())]


def _watched(
    call: Call, body: Graph, operands: Sequence[Tensor], like: Sequence[Tensor], fault: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The first fault after a body that may never run, and its results.

    A body that fails whatever its values are is a fault only if it does run. It then gives zeros `like` its results.
    """
    watch = WATCH.get()
    watch.fault = fault
    try:
        results = _trace(call, body, operands)
    except ExecutionError as error:
        watch.record(True, str(error))
        results = [jnp.zeros(each.shape, each.dtype) for each in like]
    return watch.fault, results


def _one_round(stacked: TensorType, axis: int = 0) -> Tensor:
    return jax.ShapeDtypeStruct(tuple(np.delete(stacked.static_shape, axis).tolist()), stacked.dtype)


@implements("If", runs="host", step=step_if)
def if_(call: Call, condition: Tensor, *captures: Tensor) -> Any:
    if isinstance(condition, np.ndarray):
        return _trace(call, call[BRANCHES[not condition.item()]], captures)
    watch = WATCH.get()
    then_, else_ = (partial(_watched, call, call[name], captures, call.results) for name in BRANCHES)
    watch.fault, results = lax.cond(condition.reshape(()), then_, else_, watch.fault)
    return results


@implements("Loop", runs="host", step=step_loop)
def loop(call: Call, trips: Tensor = None, condition: Tensor = None, *values: Tensor) -> list[Tensor]:
    body, (start, captures), watch = call["body"], split(call, values), WATCH.get()
    like = [np.True_, *start, *map(_one_round, call.results[len(start) :])]

    def round_(state: State, index: Tensor) -> tuple[Tensor, State, list[Tensor]]:
        fault, (again, *results) = _watched(call, body, [*counters(body, index), *state[1], *captures], like, state[0])
        return again.reshape(()), (fault, results[: len(start)]), results[len(start) :]

    if isinstance(trips, np.ndarray) and decided(body.outputs[0]) and (condition is None or 1 in call.statics):
        count = max(trips.item(), 0) if condition is None or condition.item() else 0
        indices = jnp.arange(count, dtype=np.int64)
        (watch.fault, carried), stacked = lax.scan(lambda *each: round_(*each)[1:], (watch.fault, start), indices)
        return [*carried, *stacked]

    def goes_on(progress: tuple[Tensor, Tensor, State]) -> Tensor:
        index, going, (fault, _) = progress
        # After a fault the values mean nothing, and might never end the loop.
        return going & (fault[0] == 0) & (trips is None or index < trips.reshape(()))

    def advance(progress: tuple[Tensor, Tensor, State]) -> tuple[Tensor, Tensor, State]:
        return progress[0] + 1, *round_(progress[2], progress[0])[:2]

    going = np.True_ if condition is None else condition.reshape(())
    watch.fault, carried = lax.while_loop(goes_on, advance, (np.int64(0), going, (watch.fault, start)))[2]
    return carried


@implements("Scan", runs="host", step=step_scan)
def scan(call: Call, *values: Tensor) -> list[Tensor]:
    (start, sequences, captures), watch = scanned(call, values, jnp), WATCH.get()
    ways = output_ways(call, start)
    like = [*start, *(_one_round(result, axis) for result, (axis, _) in zip(call.results[len(start) :], ways))]

    def round_(state: State, slices: list[Tensor]) -> tuple[State, list[Tensor]]:
        fault, results = _watched(call, call["body"], [*state[1], *slices, *captures], like, state[0])
        return (fault, results[: len(start)]), results[len(start) :]

    (watch.fault, carried), stacked = lax.scan(round_, (watch.fault, start), sequences)
    return [*carried, *(jnp.moveaxis(each[::step], 0, axis) for each, (axis, step) in zip(stacked, ways))]
