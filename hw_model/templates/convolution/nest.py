"""The convolution loop nest: candidate tilings, their slots and their bytes. Nothing here is fitted.

A tile's positions along spatial axis i are the column named `str(i)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.convolution.axes import axes_of, swept
from npulab.hw_model.templates.convolution.work import Convolution, ConvolutionTiling
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import Slots, Template, aligned_slots, crossed, select, table
from npulab.hw_model.templates.work import CUBE_ROWS, accumulator_bytes, block_elements, ceil_div, round_up, width
from npulab.support.errors import InputError

# The most rows and columns of a tile. The ladders are the same on every chip.
_ROWS = (16, 32, 64, 128, 192, 256, 512, 1024)
_FILTERS = (16, 32, 64, 128, 256)
_L0_BLOCKS = (1, 2, 4, 8)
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
            table(f"images {axes}", _row_tiles((work.batch, *work.positions))),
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
        given = asdict(tiling) | {"positions": None} | {str(i): extent for i, extent in enumerate(tiling.positions)}
        return {name: np.array([item], float) for name, item in given.items() if item is not None}

    def tiling_of(self, row: Columns) -> ConvolutionTiling:
        counts = {name: int(row[name]) for name in ("images", "groups", "filters", "channels_l1", "channels_l0")}
        return ConvolutionTiling(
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
        return {
            "row_tiles": row_tiles,
            "filter_tiles": filter_tiles,
            "tiles": tiles,
            "cores": cores,
            "waves": np.ceil(tiles / cores),
            "l1_steps": np.ceil(work.channels / t["channels_l1"]),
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
            ("w_l1", "l1", math.prod(axis.most_taps for axis in axes_of(work)) * channels * columns * size, l1_copies),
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
            "l1->l0a": pixel * math.prod(swept(axis, int(t[str(at)]))[1] for at, axis in enumerate(axes_of(work))),
            "l1->l0b": weights,
        } | work.epilogue.way_out(chip, accumulated, work.written_bytes)


def cube_tile(work: Convolution, t: Columns) -> tuple[Any, Any, Any]:
    """The rows, the columns and the depth of one multiply, in whole blocks."""
    rows = t["images"] * math.prod(t[str(axis)] for axis in range(len(work.image)))
    depth = round_up(t["groups"] * t["channels_l0"], block_elements(work.dtype))
    return round_up(rows, CUBE_ROWS), round_up(t["groups"] * t["filters"], CUBE_ROWS), depth


def patch(work: Convolution, t: Columns) -> list[Any]:
    """The extent of the image that a whole tile's windows cover, along each spatial axis."""
    return [axis.patch(t[str(at)], axis.most_taps) for at, axis in enumerate(axes_of(work))]


def loaded_pixels(work: Convolution, t: Columns) -> Any:
    """The sum of the patches of one image, without their padding, in the average phase."""
    pixels = 1 / work.phases
    for at, axis in enumerate(axes_of(work)):
        extents, places = np.unique(t[str(at)], return_inverse=True)
        pixels = (
            pixels * np.array([swept(axis, int(extent))[0] for extent in extents])[places.reshape(np.shape(t[str(at)]))]
        )
    return pixels


def _row_tiles(sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """One axis is cut into equal parts; those inside it are whole and those outside are 1."""
    for rows in _ROWS:
        tile, room = [], rows
        for size in sizes[::-1]:
            tile.append(ceil_div(size, ceil_div(size, room)))
            room = max(room // size, 1)
        yield tuple(tile[::-1])
