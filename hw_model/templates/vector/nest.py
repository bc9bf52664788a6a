"""The vector loop nest: candidate tilings, their slots and their bytes. These are exact, and nothing is fitted.

A tile's extent along axis i is the column named `str(i)`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import Slots, Template
from npulab.hw_model.templates.vector.work import Stream, VectorKernel, VectorTiling
from npulab.hw_model.templates.work import BLOCK_BYTES, ceil_div, round_up, width
from npulab.support.errors import InputError

# The ladder is the same on every chip, so a larger buffer only ever adds candidates.
_EXTENTS = sorted({1, *(base << shift for base in (2, 3) for shift in range(20))})
# Cuts into this many equal parts fill the cores of the usual chips evenly.
_PARTS = (8, 15, 20, 24, 32, 40, 48, 64, 80, 96, 128, 144, 192)


class VectorNest(Template[VectorKernel, VectorTiling]):
    work_type = VectorKernel
    tiling_type = VectorTiling

    def candidates(self, work: VectorKernel, chip: Chip) -> Columns:
        """One axis is cut; those inside it are whole and those outside are 1. Reduced axes count as innermost."""
        shape, last = work.shape, len(work.shape) - 1
        order = sorted(range(len(shape)), key=lambda axis: axis in work.reduced)
        block = max(int(BLOCK_BYTES / width(stream.dtype)) for stream in (*work.reads, *work.writes))
        tiles = set()
        for place, axis in enumerate(order):
            step = block if axis == last else 1
            for extent in (*_EXTENTS, *(ceil_div(shape[axis], parts) for parts in _PARTS), shape[axis]):
                tile = [size if other in order[place + 1 :] else 1 for other, size in enumerate(shape)]
                tile[axis] = min(round_up(extent, step), shape[axis])
                tiles.add(tuple(tile))
                if axis in work.reduced and last not in work.reduced:  # keep rows of some length under a cut reduction
                    tiles.update((*tile[:last], min(shape[last], block * blocks)) for blocks in (1, 4, 16, 64))
        extents = np.array(sorted(tiles), float)
        columns = {str(axis): np.tile(extents[:, axis], 2) for axis in range(len(shape))}
        return columns | {"double_buffer": np.repeat([1.0, 0.0], len(extents))}

    def columns_of(self, work: VectorKernel, tiling: VectorTiling) -> Columns:
        if len(tiling.tile) != len(work.shape) or any(extent > size for extent, size in zip(tiling.tile, work.shape)):
            raise InputError(f"the tile {tiling.tile} must lie within the kernel's loop nest, which is {work.shape}")
        given = {str(axis): extent for axis, extent in enumerate(tiling.tile)}
        given |= {"double_buffer": tiling.double_buffer} | ({"cores": tiling.cores} if tiling.cores else {})
        return {name: np.array([item], float) for name, item in given.items()}

    def tiling_of(self, row: Columns) -> VectorTiling:
        tile = tuple(int(extent) for name, extent in row.items() if name.isdigit())
        return VectorTiling(tile, int(row["cores"]), bool(row["double_buffer"]))

    def tails(self, work: VectorKernel, tiling: VectorTiling) -> tuple[int, ...]:
        return tuple(size % extent for size, extent in zip(work.shape, tiling.tile))

    def all_cores(self, chip: Chip) -> int:
        return chip.vector_cores

    def trips(self, work: VectorKernel, chip: Chip, t: Columns) -> Columns:
        """How often each loop runs. `steps` counts the tiles of the busiest core, in one sweep."""
        along = [np.ceil(size / t[str(axis)]) for axis, size in enumerate(work.shape)]
        tiles = math.prod(along)
        pieces = math.prod((along[axis] for axis in work.reduced), start=np.ones_like(tiles))
        together = pieces if work.sweeps > 1 or not work.shares_rows else 1  # tiles that must share a core
        cores = np.minimum(tiles / together, t.get("cores", chip.vector_cores))
        return {f"tiles_{axis}": count for axis, count in enumerate(along)} | {
            "tiles": tiles,
            "pieces": pieces,
            "cores": cores,
            "steps": np.ceil(tiles / together / cores) * together,
            "sweeps": np.where(pieces > 1, work.sweeps, 1),
        }

    def slots(self, work: VectorKernel, chip: Chip, t: Columns) -> Slots:
        """Each slot's name, buffer, size and copies. A second copy exists only where a core would use it."""
        queued = 1 + t["double_buffer"] * (t["steps"] > 1)
        groups = (("read", work.reads, queued), ("write", work.writes, queued), ("temp", work.temps, 1))
        return [
            (f"{role}{index}", "ub", {"nbytes": slot_bytes(work, stream, t), "copies": copies})
            for role, streams, copies in groups
            for index, stream in enumerate(streams)
        ]

    def path_bytes(self, work: VectorKernel, chip: Chip, t: Columns) -> Columns:
        return {
            "gm->ub": sum(moved_bytes(work, stream, t) for stream in work.reads),
            "ub->gm": sum(moved_bytes(work, stream, t, written=True) for stream in work.writes),
        }


def slot_bytes(work: VectorKernel, stream: Stream, t: Columns) -> Any:
    """A tile's rows are padded to 32 bytes where the stream runs along the last axis, and so is the whole."""

    def padded(nbytes: Any) -> Any:
        return np.ceil(nbytes / BLOCK_BYTES) * BLOCK_BYTES

    last, size = len(work.shape) - 1, width(stream.dtype) * stream.share
    rows = math.prod(t[str(axis)] for axis in range(last) if stream.along(axis))
    return rows * padded(t[str(last)] * size) if stream.along(last) else padded(rows * size)


def moved_bytes(work: VectorKernel, stream: Stream, t: Columns, written: bool = False) -> Any:
    """A stream is moved again for each tile along the axes that it does not span."""
    axes = [axis for axis in range(len(work.shape)) if not stream.along(axis)]
    once = written or stream.sweeps == 0
    repeats = math.prod(t[f"tiles_{axis}"] for axis in axes if not (once and axis in work.reduced))
    sweeps = 1 if once else np.minimum(t["sweeps"], stream.sweeps or work.sweeps)
    return stream.count(work.shape) * width(stream.dtype) * repeats * sweeps
