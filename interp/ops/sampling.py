"""Runs the ops that read an image between its pixels, or fold patches into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.guards import reject
from npulab.interp.backend.implementation import Call, Function, Tensor, implements, namespace
from npulab.interp.ops.resize import cubic_weights
from npulab.ir import Array

_MOST_SAMPLES_A_BIN = 2**20


def _taps(place: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The pixels on one side that each place reads, along a new last axis, and their weights."""
    place = place[..., None]
    if mode == "nearest":
        return jnp.rint(place), jnp.ones_like(place)
    pixels = jnp.floor(place) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2], place.dtype)
    return pixels, 1 - jnp.abs(place - pixels) if mode == "linear" else cubic_weights(place - pixels, -0.75)


def _padded(pixel: Tensor, size: int, padding: str, aligned: bool) -> tuple[Tensor, Tensor]:
    """The pixel that stands in for one outside the image, and whether there is any."""
    if padding == "reflection":
        period = max(2 * size - 2, 1) if aligned else 2 * size
        pixel = jnp.mod(pixel, period)
        pixel = jnp.minimum(pixel, period - pixel - (not aligned))
    inside = (pixel >= 0) & (pixel < size) if padding == "zeros" else np.ones(pixel.shape[-1], bool)
    return jnp.clip(pixel, 0, size - 1).astype(jnp.int32), inside


def _terms(
    image: Tensor, places: Sequence[Tensor], mode: str = "linear", padding: str = "zeros", aligned: bool = False
) -> Tensor:
    """The weighted pixels, along a new last axis, that add up to an image at the places (a tensor for each side)."""
    index, inside, weight = np.zeros(1, np.int32), np.ones(1, bool), np.ones(1, places[0].dtype)

    def crossed(join: Function, so_far: Tensor, side: Tensor) -> Tensor:
        pairs = join(so_far[..., None], side[..., None, :])
        return pairs.reshape(*pairs.shape[:-2], math.prod(pairs.shape[-2:]))

    for place, size in zip(places, image.shape[1:]):
        taps, weights = _taps(place, mode)
        pixels, found = _padded(taps, size, padding, aligned)
        index, inside = crossed(jnp.add, index * size, pixels), crossed(jnp.logical_and, inside, found)
        weight = crossed(jnp.multiply, weight, weights)
    rows = image.reshape(len(image), math.prod(image.shape[1:]))
    return jnp.where(inside, jnp.take(rows, index, 1, mode="clip"), 0) * weight


@implements("GridSample")
def grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    aligned = bool(call["align_corners"])

    def sample(image: Tensor, points: Tensor) -> Tensor:
        sides = zip((points[..., axis] for axis in reversed(range(image.ndim - 1))), image.shape[1:])
        places = [(at + 1) / 2 * (size - 1) if aligned else ((at + 1) * size - 1) / 2 for at, size in sides]
        return _terms(image, places, call["mode"], call["padding_mode"], aligned).sum(-1)

    return jax.vmap(sample)(x, grid)


def _guard_regions(call: Call, x: Tensor, rois: Tensor, batches: Tensor) -> None:
    reject((batches < 0) | (batches >= len(x)), f"index {{}} is out of range for a batch of {len(x)}", batches)
    corners, bins = rois.astype(np.float64), np.array(call.shape[:1:-1])
    sides = (corners[:, 2:] - corners[:, :2]) * call["spatial_scale"] / bins
    samples = np.array(call["sampling_ratio"] ** 2) or namespace(rois).maximum(sides, 1).prod(1)
    reject(~(samples <= _MOST_SAMPLES_A_BIN), f"a region needs over {_MOST_SAMPLES_A_BIN:,} samples a bin")


class _Grid(NamedTuple):
    """Where a region is sampled. Each field has an entry for the rows and one for the columns."""

    start: Tensor
    size: Tensor  # of one bin
    counts: Sequence[Tensor]  # of the samples in one bin

    @staticmethod
    def of(call: Call, roi: Tensor) -> _Grid:
        shifted = call["coordinate_transformation_mode"] == "half_pixel"
        start, end = roi.reshape(2, 2)[:, ::-1] * call["spatial_scale"] - (0.5 if shifted else 0)
        size = (end - start if shifted else jnp.maximum(end - start, 1)) / jnp.array(call.shape[2:], roi.dtype)
        # A traced program goes on past its guard, so a region that was rejected must still end.
        counts = jnp.where(jnp.maximum(size, 1).prod() <= 2 * _MOST_SAMPLES_A_BIN, jnp.maximum(jnp.ceil(size), 0), 0)
        return _Grid(start, size, [call["sampling_ratio"] or count.astype(jnp.int32) for count in counts])

    def terms(self, image: Tensor, samples: Sequence[tuple[int, Tensor, Tensor]]) -> Tensor:
        """The weighted pixels of some samples. Each side of the image has an axis, the bins and a step within them."""
        places, inside = [], []
        for side, (axis, bins, step) in zip(image.shape[1:], samples):
            start, size = self.start[axis], self.size[axis]
            place = start + bins * size + (step.astype(size.dtype) + 0.5) * size / jnp.maximum(self.counts[axis], 1)
            places.append(jnp.clip(place, 0, side - 1))
            inside.append((place >= -1) & (place <= side))
        return jnp.where(reduce(jnp.logical_and, inside)[..., None], _terms(image, places), 0)

    def sample(self, call: Call, image: Tensor, index: Tensor) -> Tensor:
        """The weighted pixels of each bin's sample of this number."""
        steps = divmod(index, jnp.maximum(self.counts[1], 1))
        return self.terms(image, list(zip((0, 1), np.indices(call.shape[2:], image.dtype), steps)))


def _over_samples(call: Call, image: Tensor, roi: Tensor) -> tuple[Tensor, Tensor]:
    """A region's bins and, in max mode, the sample that each one is from."""
    grid = _Grid.of(call, roi)

    def take_sample(index: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (so_far, winners), terms = state, grid.sample(call, image, index)
        if call["mode"] == "avg":
            return so_far + terms.sum(-1), winners
        found, so_far = terms.max(-1), jnp.where(index == 0, -jnp.inf, so_far)
        return jnp.maximum(found, so_far), jnp.where(found > so_far, index.astype(jnp.int32), winners)

    count, start = grid.counts[0] * grid.counts[1], jnp.zeros(call.shape[1:], image.dtype)
    total, winners = lax.fori_loop(0, count, take_sample, (start, start.astype(jnp.int32)))
    return total / jnp.maximum(count, 1) if call["mode"] == "avg" else total, winners


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _aligned_region(call: Call, image: Tensor, roi: Tensor) -> Tensor:
    return _over_samples(call, image, roi)[0]


@_aligned_region.defjvp
def _region_tangent(call: Call, primals: tuple[Tensor, ...], tangents: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """JAX cannot reverse a loop whose length the data decides, so no tangent goes through one."""
    (image, roi), grid = primals, _Grid.of(call, primals[1])
    result, winners = _over_samples(call, image, roi)
    if call["mode"] == "max":

        def winning(image: Tensor, roi: Tensor) -> Tensor:
            return jax.vmap(partial(_Grid.of(call, roi).sample, call))(image[:, None], winners)[:, 0].max(-1)

        return result, jax.jvp(winning, primals, tangents)[1] * (grid.counts[0] * grid.counts[1] > 0)

    def shares(axis: int) -> Tensor:
        """How much of each row, or each column, is in each bin."""
        lines, bins = (
            jnp.eye(image.shape[1 + axis], dtype=image.dtype),
            np.arange(call.shape[2 + axis], dtype=roi.dtype),
        )

        def add(step: Tensor, so_far: Tensor) -> Tensor:
            return so_far + grid.terms(lines, [(axis, bins, step)]).sum(-1) / grid.counts[axis]

        return lax.fori_loop(0, grid.counts[axis], add, jnp.zeros((len(lines), len(bins)), image.dtype))

    by_corner = jax.jacfwd(lambda roi: _over_samples(call, image, roi)[0])(roi)
    return result, jnp.einsum("chw,hy,wx->cyx", tangents[0], shares(0), shares(1)) + by_corner @ tangents[1]


@implements("RoiAlign", guard=_guard_regions)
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


@implements("DeformConv")
def deformable_conv(call: Call, x: Tensor, w: Tensor, offset: Tensor, b: Tensor = None, mask: Tensor = None) -> Tensor:
    if 0 in call.shape:
        return jnp.zeros(call.shape, call.dtype)
    places = _window_places(call, w.shape[2:], call.shape[2:])
    (rank, taps, count), parts = places.shape, len(x) * call["offset_group"]
    moved = offset.reshape(parts, taps, rank, count).swapaxes(1, 2) + places.astype(x.dtype)
    patches = jax.vmap(lambda image, at: _terms(image, list(at)).sum(-1))(x.reshape(parts, -1, *x.shape[2:]), moved)
    patches = patches if mask is None else patches * mask.reshape(parts, 1, taps, count)
    filters = w.reshape(call["group"], -1, w.shape[1] * taps)
    result = (filters @ patches.reshape(len(x), call["group"], -1, count)).reshape(call.shape)
    return result if b is None else result + b.reshape(-1, *[1] * rank)


@implements("Col2Im")
def fold(call: Call, x: Tensor, image_shape: Array, block_shape: Array) -> Tensor:
    rank = len(block_shape)
    padded = image_shape + np.reshape(call["pads"] or (0,) * 2 * rank, (2, rank)).sum(0)
    counts = (padded - np.array(call["dilations"] or 1) * (block_shape - 1) - 1) // np.array(call["strides"] or 1) + 1
    places = _window_places(call, block_shape.tolist(), counts.tolist())
    patches = x.reshape(*call.shape[:2], *places.shape[1:])
    return jnp.zeros(call.shape, x.dtype).at[:, :, *places].add(patches, mode="drop", wrap_negative_indices=False)
