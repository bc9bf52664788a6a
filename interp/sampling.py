"""Kernels of the ops that read an image between its pixels, or fold patches into one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.kernel import Call, Tensor, kernel
from npulab.interp.resize import cubic_weights
from npulab.ir import Array, ExecutionError

_MOST_SAMPLES_A_BIN = 2**20


def _taps(place: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels on one axis that a place reads, each with its weight."""
    if mode == "nearest":
        return [(jnp.rint(place), jnp.ones_like(place))]
    first = jnp.floor(place)
    if mode == "linear":
        return [(first, 1 - (place - first)), (first + 1, place - first)]
    return [(first + step, cubic_weights(place - first - step, -0.75)) for step in range(-1, 3)]


def _padded(pixel: Tensor, size: int, padding: str, aligned: bool) -> tuple[Tensor, Tensor]:
    """The pixel that stands in for one outside the image, and whether there is any."""
    if padding == "reflection":
        period = max(2 * size - 2, 1) if aligned else 2 * size
        pixel = jnp.mod(pixel, period)
        pixel = jnp.minimum(pixel, period - pixel - (not aligned))
    inside = (pixel >= 0) & (pixel < size) if padding == "zeros" else True
    return jnp.clip(pixel, 0, size - 1).astype(jnp.int32), inside


def _terms(
    image: Tensor, places: Sequence[Tensor], mode: str = "linear", padding: str = "zeros", aligned: bool = False
) -> Iterator[Tensor]:
    """The weighted pixels that add up to an image, channels first, at the places (a tensor for each side)."""
    for corner in itertools.product(*(_taps(place, mode) for place in places)):
        pixels, inside = zip(*(_padded(tap, size, padding, aligned) for (tap, _), size in zip(corner, image.shape[1:])))
        yield jnp.where(reduce(jnp.logical_and, inside), image[:, *pixels], 0) * math.prod(w for _, w in corner)


@kernel("GridSample")
def grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    aligned = bool(call["align_corners"])

    def sample(image: Tensor, points: Tensor) -> Tensor:
        sides = zip(jnp.unstack(points, axis=-1)[::-1], image.shape[1:])
        places = [(at + 1) / 2 * (size - 1) if aligned else ((at + 1) * size - 1) / 2 for at, size in sides]
        return sum(_terms(image, places, call["mode"], call["padding_mode"], aligned))

    return jax.vmap(sample)(x, grid)


def _guard_regions(call: Call, x: Array, rois: Array, batches: Array) -> None:
    if (outside := (batches < 0) | (batches >= len(x))).any():
        raise ExecutionError(f"index {batches[outside][0]} is out of range for a batch of {len(x)}")
    sides = (rois[:, 2:].astype(float) - rois[:, :2].astype(float)) * call["spatial_scale"] / call.shape[:1:-1]
    samples = call["sampling_ratio"] ** 2 or np.maximum(sides, 1).prod(1).max(initial=0)
    if not samples <= _MOST_SAMPLES_A_BIN:
        raise ExecutionError(f"a region needs over {_MOST_SAMPLES_A_BIN:,} samples a bin")


def _aligned_region(call: Call, image: Tensor, roi: Tensor) -> Tensor:
    shifted, bins = call["coordinate_transformation_mode"] == "half_pixel", call.shape[2:]
    start, end = roi.reshape(2, 2)[:, ::-1] * call["spatial_scale"] - (0.5 if shifted else 0)
    size = (end - start if shifted else jnp.maximum(end - start, 1)) / jnp.array(bins, roi.dtype)
    counts = [call["sampling_ratio"] or jnp.maximum(jnp.ceil(side), 0).astype(jnp.int32) for side in size]

    def take_sample(index: Tensor, so_far: Tensor) -> Tensor:
        places, inside = [], []
        for axis, (step, corners) in enumerate(zip(divmod(index, counts[1]), np.indices(bins, roi.dtype))):
            place = start[axis] + corners * size[axis] + (step.astype(roi.dtype) + 0.5) * size[axis] / counts[axis]
            places.append(jnp.clip(place, 0, image.shape[1 + axis] - 1))
            inside.append((place >= -1) & (place <= image.shape[1 + axis]))
        terms = [jnp.where(inside[0] & inside[1], term, 0) for term in _terms(image, places)]
        if call["mode"] == "avg":
            return so_far + sum(terms)
        return reduce(jnp.maximum, terms, jnp.where(index == 0, -jnp.inf, so_far))

    count = counts[0] * counts[1]
    total = lax.fori_loop(0, count, take_sample, jnp.zeros(call.shape[1:], image.dtype))
    return total / jnp.maximum(count, 1) if call["mode"] == "avg" else total


@kernel("RoiAlign", guard=_guard_regions)
def roi_align(call: Call, x: Tensor, rois: Tensor, batches: Tensor) -> Tensor:
    if 0 in call.shape:
        return jnp.zeros(call.shape, call.dtype)
    return lax.map(lambda item: _aligned_region(call, x[item[0]], item[1]), (batches, rois))


def _window_places(call: Call, window: Sequence[int], counts: Sequence[int]) -> Array:
    """For each side, the pixel under each tap of the window at each of its places: [side, tap, place]."""
    rank = len(window)
    gaps, strides = (np.reshape(call[name] or (1,) * rank, (rank, 1, 1)) for name in ("dilations", "strides"))
    pads = np.reshape((call["pads"] or (0,) * rank)[:rank], (rank, 1, 1))
    taps, places = np.indices(window).reshape(rank, -1, 1), np.indices(counts).reshape(rank, 1, -1)
    return np.asarray(taps * gaps + places * strides - pads)


@kernel("DeformConv")
def deformable_conv(call: Call, x: Tensor, w: Tensor, offset: Tensor, b: Tensor = None, mask: Tensor = None) -> Tensor:
    if 0 in call.shape:
        return jnp.zeros(call.shape, call.dtype)
    places = _window_places(call, w.shape[2:], call.shape[2:])
    (rank, taps, count), parts = places.shape, len(x) * call["offset_group"]
    moved = offset.reshape(parts, taps, rank, count).swapaxes(1, 2) + places.astype(x.dtype)
    patches = jax.vmap(lambda image, at: sum(_terms(image, list(at))))(x.reshape(parts, -1, *x.shape[2:]), moved)
    patches = patches if mask is None else patches * mask.reshape(parts, 1, taps, count)
    filters = w.reshape(call["group"], -1, w.shape[1] * taps)
    result = (filters @ patches.reshape(len(x), call["group"], -1, count)).reshape(call.shape)
    return result if b is None else result + b.reshape(-1, *[1] * rank)


@kernel("Col2Im")
def fold(call: Call, x: Tensor, image_shape: Array, block_shape: Array) -> Tensor:
    rank = len(block_shape)
    padded = image_shape + np.reshape(call["pads"] or (0,) * 2 * rank, (2, rank)).sum(0)
    counts = (padded - np.array(call["dilations"] or 1) * (block_shape - 1) - 1) // np.array(call["strides"] or 1) + 1
    places = _window_places(call, block_shape.tolist(), counts.tolist())
    patches = x.reshape(*call.shape[:2], *places.shape[1:])
    return jnp.zeros(call.shape, x.dtype).at[:, :, *places].add(patches, mode="drop", wrap_negative_indices=False)
