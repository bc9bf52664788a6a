"""Runs the ops that read or write the places that an index tensor names."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.guards import reject
from npulab.interp.backend.implementation import (
    Call,
    Tensor,
    as_dtype,
    computed_dtype,
    implements,
    namespace,
    unguarded,
)
from npulab.interp.backend.xla import on_xla
from npulab.interp.ops.movement import require_in_range
from npulab.ir import Array
from npulab.ir.core import dtypes

Places = tuple[Tensor, ...]


def _along(axis: int, indices: Tensor) -> Places:
    """Each element's own place, except on the axis."""
    places: list[Any] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _tuples(indices: Tensor, batch_dims: int = 0) -> Places:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batches, *(indices[..., axis] for axis in range(indices.shape[-1])))


def _read(call: Call, x: Tensor, places: Places) -> Tensor:
    xp = namespace(x, *places)
    return xp.zeros(call.shape, x.dtype) if 0 in call.shape else xp.broadcast_to(xp.asarray(x)[places], call.shape)


def _written(x: Tensor, places: Places, updates: Tensor, reduction: str = "none") -> Tensor:
    if updates.size == 0:
        return x
    if not places:  # each tuple is empty, and names the whole tensor
        return _written(x[None], (np.zeros(updates.shape[: updates.ndim - x.ndim], int),), updates, reduction)[0]
    if reduction == "none" and namespace(x, updates, *places) is np:
        result = x.copy()
        result[places] = updates
        return result
    if reduction == "none":
        return jnp.asarray(x).at[places].set(updates)
    x, updates = (jnp.asarray(as_dtype(each, computed_dtype(each.dtype))) for each in (x, updates))
    if reduction == "mean":
        if x.dtype in dtypes.INTEGERS:  # the sum and the count must not wrap
            x = x.astype(np.uint64 if x.dtype == np.uint64 else np.int64)
        totals, counts = x.at[places].add(updates), jnp.ones_like(x).at[places].add(1)
        return totals // counts if x.dtype in dtypes.INTEGERS else totals / counts
    if x.dtype == dtypes.BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return _multiplied(x, places, updates) if reduction == "mul" else getattr(x.at[places], reduction)(updates)


@jax.custom_jvp
def _multiplied(x: Tensor, places: Places, updates: Tensor) -> Tensor:
    return x.at[places].multiply(updates)


@_multiplied.defjvp
def _product_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """JAX has no rule for places that repeat. Each factor's slope is the product of the others."""
    x, places, updates = primals
    is_zero = updates == 0
    factors, zeros = jnp.where(is_zero, 1, updates), jnp.zeros(x.shape, int).at[places].add(is_zero.astype(int))
    slopes = jnp.where(zeros[places] == is_zero, _multiplied(x, places, factors)[places] / factors, 0)
    by_x = _multiplied(jnp.ones_like(x), places, updates) * tangents[0]
    return _multiplied(*primals), by_x.at[places].add(slopes * tangents[2])


def _guard_along(call: Call, x: Tensor, indices: Tensor, *_: Tensor) -> None:
    require_in_range(indices, x.shape[call["axis"]])


def _guard_tuples(call: Call, x: Tensor, indices: Tensor, *_: Tensor) -> None:
    for column, size in zip(_tuples(indices), x.shape[call.attrs.get("batch_dims", 0) :]):
        require_in_range(column, size)


def _scatter_step(call: Call, *arrays: Array) -> Any:
    return unguarded(call, *arrays) if call["reduction"] == "none" else on_xla(unguarded, call, *arrays)


@implements("GatherElements", runs="host", guard=_guard_along)
def gather_elements(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return _read(call, x, _along(call["axis"], indices))


@implements("GatherND", runs="host", guard=_guard_tuples)
def gather_nd(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return _read(call, x, _tuples(indices, call["batch_dims"]))


@implements("ScatterElements", runs="host", guard=_guard_along, step=_scatter_step)
def scatter_elements(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _written(x, _along(call["axis"], indices), updates, call["reduction"])


@implements("ScatterND", runs="host", guard=_guard_tuples, step=_scatter_step)
def scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _written(x, _tuples(indices), updates, call["reduction"])


def _guard_cache(call: Call, cache: Tensor, update: Tensor, starts: Tensor = None) -> None:
    room = cache.shape[call["axis"]] - update.shape[call["axis"]]
    outside = starts is not None and (starts < 0) | ((starts > room) & (call["mode"] == "linear"))
    reject(room < 0 or outside, "the update does not fit in the cache at its write index")


@implements("TensorScatter", runs="host", guard=_guard_cache)
def tensor_scatter(call: Call, cache: Tensor, update: Tensor, starts: Tensor = None) -> Tensor:
    axis = call["axis"] % cache.ndim
    *outer, steps = np.indices(update.shape[: axis + 1], sparse=True)
    steps = steps if starts is None else starts.reshape(outer[0].shape) + steps
    return _written(cache, (*outer, steps % max(cache.shape[axis], 1)), update)


def require_lengths(lengths: Tensor, longest: int) -> None:
    reject((lengths < 0) | (lengths > longest), f"the sequence length {{}} is not between 0 and {longest}", lengths)


def reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the first `lengths[b]` steps of each `x[:, b]`."""
    steps, batches = np.indices(x.shape[:2], sparse=True)
    xp = namespace(x, lengths)
    return xp.asarray(x)[xp.where(steps < lengths, lengths - 1 - steps, steps), batches] if x.size else x


@implements("ReverseSequence", runs="host", guard=lambda call, x, n: require_lengths(n, x.shape[call["time_axis"]]))
def reverse_sequence(call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    return reversed_within(x.swapaxes(0, call["time_axis"]), lengths).swapaxes(0, call["time_axis"])


@implements("OneHot", runs="host")
def one_hot(call: Call, indices: Tensor, depth: Array, values: Tensor) -> Tensor:
    xp, axis = namespace(indices, values), call["axis"] % len(call.shape)
    chosen = xp.expand_dims(indices.astype(np.int64), axis)
    places = np.indices(call.shape, sparse=True)[axis]
    return xp.where((chosen == places) | (chosen == places - call.shape[axis]), values[1], values[0])
