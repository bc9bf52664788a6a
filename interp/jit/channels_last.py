"""Rewrites a program so that convolutions, and what lies between them, keep their channels on the last axis.

That is the only layout in which XLA convolves on a CPU. Left alone, it transposes the input, the weights and the
result of every convolution on every run.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Function, Tensor, apply, as_computed, computed_dtype, rounded
from npulab.interp.backend.program import Program, StagedCall
from npulab.interp.backend.windows import padding
from npulab.interp.ops.pool import averaged, pool_window
from npulab.ir import TensorType
from npulab.ir.core import dtypes
from npulab.ir.ops.conv import Slide, slides

# No value's name ends in these.
_LAST, _WEIGHTS = "\0last", "\0weights"
# A pool is unrolled into its taps up to this many on an axis.
_MOST_TAPS = 16


def _to_last(call: Call, x: Tensor) -> tuple[Tensor]:
    x = x.reshape((1,) * (len(call.shape) - x.ndim) + x.shape)
    return (x.transpose(0, *range(2, x.ndim), 1),)


def _to_first(call: Call, x: Tensor) -> tuple[Tensor]:
    return (jnp.moveaxis(x, -1, 1),)


def _weights(call: Call, w: Tensor) -> tuple[Tensor]:
    w = as_computed(w)
    if _is_pointwise(call, math.prod(w.shape[2:])):
        return (w.reshape(w.shape[:2]),)
    return (w.transpose(*range(2, w.ndim), 1, 0),)


def _is_pointwise(call: Call, taps: int) -> bool:
    return taps == 1 and call["group"] == 1 and not any(call["pads"] or ())


def _conv(call: Call, x: Tensor, w: Tensor, bias: Tensor = None) -> tuple[Tensor, ...]:
    x, sizes = as_computed(x), x.shape[1:-1]
    window = slides(sizes, w.shape[:-2] or (1,) * len(sizes), call.attrs)
    if w.ndim == 2:
        x = lax.slice(x, (0,) * x.ndim, x.shape, (1, *(s.stride for s in window), 1))
        y = jnp.matmul(lax.collapse(x, 0, x.ndim - 1), w.T).reshape(*x.shape[:-1], len(w))
    elif w.shape[-2] == 1 and w.shape[-1] == call["group"] and math.prod(w.shape[:-2]) <= 4 * _MOST_TAPS:
        # XLA's own depthwise convolution is many times slower than this sum.
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((*ends, 0) for ends in padding(sizes, window)), (0, 0, 0)])
        terms = [_tap(x, dict(enumerate(zip(window, tap), 1))) * w[tap][0] for tap in np.ndindex(w.shape[:-2])]
        y = reduce(jnp.add, terms)
    else:
        last, spatial = x.ndim - 1, range(1, x.ndim - 1)
        axes = lax.ConvDimensionNumbers((0, last, *spatial), (last, last - 1, *range(last - 1)), (0, last, *spatial))
        strides, dilations = [s.stride for s in window], [s.dilation for s in window]
        y = lax.conv_general_dilated(x, w, strides, padding(sizes, window), None, dilations, axes, call["group"])
    return rounded(call, y if bias is None else y + as_computed(bias))


def _tap(x: Tensor, taps: dict[int, tuple[Slide, int]]) -> Tensor:
    """What one place of a window sees as it slides along the given axes."""
    for axis, (s, index) in taps.items():
        x = lax.slice_in_dim(x, index * s.dilation, index * s.dilation + (s.size - 1) * s.stride + 1, s.stride, axis)
    return x


def _pool(call: Call, x: Tensor) -> tuple[Tensor, ...]:
    x, sizes = as_computed(x), x.shape[1:-1]
    window, largest = pool_window(call, sizes), call.op == "MaxPool"
    amounts = [(0, 0, 0), *((*ends, 0) for ends in padding(sizes, window)), (0, 0, 0)]
    x = lax.pad(x, np.asarray(-math.inf if largest else 0, x.dtype), amounts)
    for axis, s in enumerate(window, 1):
        x = reduce(jnp.maximum if largest else jnp.add, [_tap(x, {axis: (s, index)}) for index in range(s.kernel)])
    return rounded(call, x if largest else averaged(call, x, sizes, trailing=1))


def _global_average(call: Call, x: Tensor) -> tuple[Tensor, ...]:
    return rounded(call, as_computed(x).mean(range(1, x.ndim - 1), keepdims=True))


def _batch_norm(call: Call, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    rows = x.reshape(-1, x.shape[-1])
    flat = replace(call, results=(TensorType(call.dtype, rows.shape),))
    return (apply(flat, rows, *parameters)[0].reshape(x.shape),)


def _concat(axis: int, call: Call, *pieces: Tensor) -> tuple[Tensor]:
    return (jnp.concatenate(pieces, axis),)


def _follower(call: Call) -> tuple[Function, bool] | None:
    """The op's form with channels last, if it has one, and whether all its operands are images or only the first."""
    if len(call.results) != 1 or call.dtype not in dtypes.FLOATS or 0 in call.shape:
        return None
    if call.implementation.runs == "flat":
        return apply, True
    if call.op in ("MaxPool", "AveragePool") and max(call["kernel_shape"]) <= _MOST_TAPS:
        return _pool, False
    if call.op == "GlobalAveragePool":
        return _global_average, False
    if call.op == "BatchNormalization" and not call["training_mode"]:
        return _batch_norm, False
    if call.op == "Concat":
        rank = len(call.shape)
        return partial(_concat, [0, rank - 1, *range(1, rank - 1)][call["axis"]]), True
    return None


def with_channels_last(program: Program) -> Program:
    if not any(step.call.op == "Conv" for step in program.steps):
        return program
    steps: list[StagedCall] = []
    known = dict(program.known)
    only_last: dict[str, Call] = {}  # values that so far exist with channels last alone, each with its maker
    ranks: dict[str, int] = {}  # of all that were made with channels last
    made: set[str] = set()

    def first(name: str | None) -> str | None:
        if name in only_last:
            steps.append(StagedCall(only_last.pop(name), (name + _LAST + str(ranks[name]),), (name,), _to_first))
        return name

    def derived(name: str, suffix: str, function: Function, call: Call) -> str:
        if name + suffix not in made:
            made.add(name + suffix)
            if name in known:
                known[name + suffix] = function(call, known[name])[0]
            else:
                steps.append(StagedCall(call, (first(name),), (name + suffix,), function))
        return name + suffix

    def last(name: str | None, call: Call) -> str | None:
        return name and derived(name, _LAST + str(len(call.shape)), _to_last, call)

    for step in program.steps:
        call, (image, *others) = step.call, step.reads or (None,)
        reads: list[str | None]
        if call.op == "Conv" and computed_dtype(call.dtype) == dtypes.FLOAT32 and 0 not in call.shape and others[0]:
            # Weights are laid out by how they are used, and two convolutions may share them.
            weights = derived(others[0], _WEIGHTS + str(_is_pointwise(call, 1)), _weights, call)
            function, reads = _conv, [last(image, call), weights, *map(first, others[1:])]
        elif any(name in ranks for name in step.reads) and (form := _follower(call)):
            function, all_images = form
            reads = [last(image, call), *(last(name, call) if all_images else first(name) for name in others)]
        else:
            steps.append(step._replace(reads=tuple(map(first, step.reads))))
            continue
        (name,) = step.writes
        only_last[name], ranks[name] = call, len(call.shape)
        made.add(write := name + _LAST + str(ranks[name]))
        steps.append(StagedCall(call, tuple(reads), (write,), function))
    for name in program.outputs:
        first(name)
    return Program.of(steps, known, program.outputs)
