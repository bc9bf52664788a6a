"""Lays out what a sliding window sees. This only moves data, so it works on the host as well as under a trace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from npulab.interp.backend.implementation import Tensor, namespace
from npulab.ir.core.dtypes import Array, aligned_empty
from npulab.ir.ops.conv import Slide

# A traced program with a slice for each tap compiles slowly past this many.
_MOST_SLICES = 64


def padding(sizes: Sequence[int], window: Sequence[Slide]) -> list[tuple[int, int]]:
    """What to add to each axis so that the window covers it exactly. A negative amount cuts."""
    return [(s.before, (s.size - 1) * s.stride + s.reach - s.before - size) for size, s in zip(sizes, window)]


def padded(x: Tensor, amounts: Sequence[tuple[int, int]], fill: float | Array) -> Tensor:
    """Pad or cut the trailing axes."""
    amounts = [(0, 0)] * (x.ndim - len(amounts)) + list(amounts)
    if not any(map(any, amounts)):
        return x
    if namespace(x) is not np:
        return jax.lax.pad(x, np.asarray(fill, x.dtype), [(*amount, 0) for amount in amounts])
    grown = np.full([max(a, 0) + size + max(b, 0) for size, (a, b) in zip(x.shape, amounts)], fill, x.dtype)
    grown[tuple(slice(max(a, 0), max(a, 0) + size) for size, (a, _) in zip(x.shape, amounts))] = x
    return grown[tuple(slice(max(-a, 0), size - max(-b, 0)) for size, (a, b) in zip(grown.shape, amounts))]


def patches(x: Tensor, window: Sequence[Slide], fill: float = 0) -> Tensor:
    """[..., *sizes] becomes [..., taps, positions]."""
    lead, kernel, sizes = x.shape[: -len(window)], [s.kernel for s in window], [s.size for s in window]
    x = padded(x, padding(x.shape[len(lead) :], window), fill)
    shape = (*lead, math.prod(kernel), math.prod(sizes))
    if (xp := namespace(x)) is np:
        steps = x.strides[len(lead) :]
        taps, moves = zip(*((step * s.dilation, step * s.stride) for step, s in zip(steps, window)))
        view = np.lib.stride_tricks.as_strided(x, (*lead, *kernel, *sizes), (*x.strides[: len(lead)], *taps, *moves))
        if view.flags.c_contiguous:
            return view.reshape(shape)
        copy = aligned_empty(view.shape, x.dtype)
        copy[...] = view
        return copy.reshape(shape)
    if math.prod(kernel) > _MOST_SLICES:
        places = np.arange(math.prod(x.shape[len(lead) :])).reshape(x.shape[len(lead) :])
        return x.reshape(*lead, places.size)[..., patches(places, [s._replace(before=0) for s in window])]
    slices, strides = [], [1] * len(lead) + [s.stride for s in window]
    for tap in itertools.product(*map(range, kernel)):
        starts = [index * s.dilation for index, s in zip(tap, window)]
        ends = [start + (s.size - 1) * s.stride + 1 for start, s in zip(starts, window)]
        slices.append(jax.lax.slice(x, [0] * len(lead) + starts, [*lead, *ends], strides))
    return xp.stack(slices, len(lead)).reshape(shape)
