"""The convolution loop nest: candidate tilings, their slots and their bytes. Nothing here is fitted.

A tile's positions along spatial axis i are the column named `str(i)`, and its taps in L1 the column f"taps{i}".
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.convolution.axes import axes_of, swept, window_of
from npulab.hw_model.templates.convolution.work import Convolution, ConvolutionTiling
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import Slots, Template, aligned_slots, crossed, select, table
from npulab.hw_model.templates.work import (
    BLOCK_BYTES,
    CUBE_ROWS,
    accumulator_bytes,
    block_elements,
    ceil_div,
    round_up,
    width,
)
from npulab.support.errors import InputError

# The most rows and columns of a tile. The ladders are the same on every chip.
_ROWS = (16, 32, 64, 128, 192, 256, 512, 1024)
_FILTERS = (16, 32, 64, 128, 256)
_L0_BLOCKS = (1, 2, 4, 8)
# A window that spans more pixels may be taken into L1 in parts, of at most so many taps.
_SMALL_WINDOW, _TAPS = 128, (1, 16, 64)
# L0 steps in one step of L1, double buffering, and double buffering in L0C.
_PIPELINES = ((1, 0, 0), (1, 1, 0), (1, 1, 1), (4, 1, 0), (4, 1, 1))


class ConvolutionNest(Template[Convolution, ConvolutionTiling]):
    work_type = Convolution
    tiling_type = ConvolutionTiling

    def candidates(self, work: Convolution, chip: Chip) -> Columns:
        block, axes = block_elements(work.dtype), " ".join(map(str, range(len(work.image))))
        groups = max(min(work.groups, CUBE_ROWS // work.filters, block // work.channels), 1)
        shallow = {min(blocks * block, work.channels) for blocks in _L0_BLOCKS}
        depths = (
            (min(l0 * steps, round_up(work.channels, l0)), l0, *doubling)
            for l0 in shallow
            for steps, *doubling in _PIPELINES
        )
        t = crossed(
            table(f"images {axes}", _boxes((work.batch, *work.positions), _ROWS)),
            table(" ".join(f"taps{at}" for at in range(len(work.image))), _window_parts(work, chip)),
            table("groups filters", ((groups, min(filters, work.filters)) for filters in _FILTERS)),
            table("channels_l1 channels_l0 double_buffer double_l0c", depths),
        )
        rows, columns, _ = cube_tile(work, t)
        fits = rows * columns * accumulator_bytes(work.dtype) <= chip.l0c_bytes
        fits[0] = True  # the smallest names the cause
        return select(t, fits)

    def columns_of(self, work: Convolution, tiling: ConvolutionTiling) -> Columns:
        tile = tiling.images, *tiling.positions, tiling.groups, tiling.filters, tiling.channels_l0
        whole = work.batch, *work.positions, work.groups, work.filters, work.channels
        if len(tile) != len(whole) or any(extent > size for extent, size in zip(tile, whole)):
            raise InputError(f"the images, positions, groups, filters and channels {tile} must lie within {whole}")
        if tiling.channels_l1 % tiling.channels_l0:
            raise InputError(f"the tiling's channels_l1 must be a multiple of {tiling.channels_l0}")
        window = window_of(work)
        taps = tiling.taps or window
        if len(taps) != len(window) or any(own > size for own, size in zip(taps, window)):
            raise InputError(f"the tiling's taps must lie within {window}")
        given = asdict(tiling) | {"positions": None, "taps": None}
        given |= {str(i): extent for i, extent in enumerate(tiling.positions)}
        given |= {f"taps{i}": extent for i, extent in enumerate(taps)}
        return {name: np.array([item], float) for name, item in given.items() if item is not None}

    def tiling_of(self, row: Columns) -> ConvolutionTiling:
        counts = {name: int(row[name]) for name in ("images", "groups", "filters", "channels_l1", "channels_l0")}
        taps = tuple(int(extent) for name, extent in row.items() if name.startswith("taps"))
        return ConvolutionTiling(
            taps=taps if row["window_parts"] > 1 else None,
            positions=tuple(int(extent) for name, extent in row.items() if name.isdigit()),
            cores=int(row["cores"]),
            double_buffer=bool(row["double_buffer"]),
            double_l0c=bool(row["double_l0c"]),
            **counts,
        )

    def tails(self, work: Convolution, tiling: ConvolutionTiling) -> tuple[int, ...]:
        whole = work.batch, *work.positions, work.filters, work.channels
        tile = tiling.images, *tiling.positions, tiling.filters, tiling.channels_l0
        return tuple(size % extent for size, extent in zip(whole, tile))

    def trips(self, work: Convolution, chip: Chip, t: Columns) -> Columns:
        """`waves` counts the tiles of the busiest core, and the steps are those of one tile."""
        along = (np.ceil(size / t[str(axis)]) for axis, size in enumerate(work.positions))
        row_tiles = np.ceil(work.batch / t["images"]) * math.prod(along)
        filter_tiles = np.ceil(work.filters / t["filters"])
        tiles = row_tiles * filter_tiles * np.ceil(work.groups / t["groups"]) * work.phases
        cores = np.minimum(tiles, t.get("cores", chip.cube_cores))
        parts = math.prod(np.ceil(size / t[f"taps{at}"]) for at, size in enumerate(window_of(work)))
        return {
            "window_parts": parts,
            "row_tiles": row_tiles,
            "filter_tiles": filter_tiles,
            "tiles": tiles,
            "cores": cores,
            "waves": np.ceil(tiles / cores),
            "l1_steps": np.ceil(work.channels / t["channels_l1"]) * parts,
            "l0_steps": np.ceil(work.channels / t["channels_l0"]) * work.taps,
        }

    def slots(self, work: Convolution, chip: Chip, t: Columns) -> Slots:
        """A second copy exists only where a core would use it."""
        size, out = width(work.dtype), width(work.out_dtype)
        rows, columns, depth = cube_tile(work, t)
        channels = round_up(t["groups"] * t["channels_l1"], block_elements(work.dtype))
        l1_copies = 1 + t["double_buffer"] * (t["waves"] * t["l1_steps"] > 1)
        l0_copies = 1 + t["double_buffer"] * (t["waves"] * t["l0_steps"] > 1)
        wanted = [
            ("x_l1", "l1", t["images"] * math.prod(patch(work, t)) * channels * size, l1_copies),
            (
                "w_l1",
                "l1",
                math.prod(t[f"taps{at}"] for at in range(len(work.image))) * channels * columns * size,
                l1_copies,
            ),
            ("x_l0", "l0a", rows * depth * size, l0_copies),
            ("w_l0", "l0b", columns * depth * size, l0_copies),
            ("c", "l0c", rows * columns * accumulator_bytes(work.dtype), 1 + t["double_l0c"] * (t["waves"] > 1)),
        ]
        if work.bias:
            wanted.append(("bias", "l1", columns * out, 1))
        if "l0c->gm" not in chip.paths:
            wanted.append(("c_ub", "ub", rows * columns * out, 1))
        return aligned_slots(*wanted, *work.epilogue.slots(chip, columns))

    def path_bytes(self, work: Convolution, chip: Chip, t: Columns) -> Columns:
        pixel = work.batch * work.groups * work.channels * width(work.dtype) * t["filter_tiles"]
        weights = work.read_bytes[1] * t["row_tiles"]
        bias = work.bias * work.groups * work.filters * width(work.out_dtype) * t["row_tiles"] * work.phases
        accumulated = work.written_elements * accumulator_bytes(work.dtype)
        return {
            "gm->l1": pixel * work.phases * loaded_pixels(work, t) + weights + bias,
            "l1->l0a": pixel * _swept(work, t)[1],
            "l1->l0b": weights,
        } | work.epilogue.way_out(chip, accumulated, work.written_bytes)


def cube_tile(work: Convolution, t: Columns) -> tuple[Any, Any, Any]:
    """The rows, the columns and the depth of one multiply, in whole blocks."""
    rows = t["images"] * math.prod(t[str(axis)] for axis in range(len(work.image)))
    depth = round_up(t["groups"] * t["channels_l0"], block_elements(work.dtype))
    return round_up(rows, CUBE_ROWS), round_up(t["groups"] * t["filters"], CUBE_ROWS), depth


def patch(work: Convolution, t: Columns) -> list[Any]:
    """The extent of the image that a whole tile's windows cover, along each spatial axis."""
    return [axis.patch(t[str(at)], t[f"taps{at}"]) for at, axis in enumerate(axes_of(work))]


def loaded_pixels(work: Convolution, t: Columns) -> Any:
    """The sum of the patches of one image, without their padding, in the average phase."""
    return _swept(work, t)[0] / work.phases


def _swept(work: Convolution, t: Columns) -> Any:
    sums = np.ones((*np.shape(t["images"]), 2))
    for at, axis in enumerate(axes_of(work)):
        base = axis.most_taps + 1  # a pair of an extent and of taps as one number, which is quick to sort
        pairs, places = np.unique(t[str(at)] * base + t[f"taps{at}"], return_inverse=True)
        sums *= np.array([swept(axis, *divmod(int(pair), base)) for pair in pairs])[places].reshape(sums.shape)
    return sums.T


def _window_parts(work: Convolution, chip: Chip) -> list[tuple[int, ...]]:
    span = math.prod(axis.patch(1, axis.most_taps) for axis in axes_of(work))
    is_small = span <= _SMALL_WINDOW and 4 * span * CUBE_ROWS * BLOCK_BYTES <= chip.l1_bytes
    return [window_of(work), *(() if is_small else _boxes(window_of(work), _TAPS))]


def _boxes(sizes: tuple[int, ...], volumes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """One axis is cut into equal parts; those inside it are whole and those outside are 1."""
    for volume in volumes:
        tile, room = [], volume
        for size in sizes[::-1]:
            tile.append(ceil_div(size, ceil_div(size, room)))
            room = max(room // size, 1)
        yield tuple(tile[::-1])
