"""What the lowerings of matmuls and of fused kernels share: where the slots lie, and how tiles cut a loop nest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from npulab.hw_model import KernelCost
from npulab.ir import dims
from npulab.ir.dims import Known
from npulab.ir.tile_program import ops as tile
from npulab.support.errors import NpulabError


class NotTiled(NpulabError):
    """Why a node stays whole."""


def slot_places(cost: KernelCost) -> dict[str, dict[str, Any]]:
    """The marks that put a tile in each of the model's slots, which lie back to back."""
    places, used = {}, Counter[str]()
    for slot in cost.slots:
        places[slot.name] = {tile.ADDRESS: used[slot.buffer], tile.SLOT: slot.nbytes, tile.BUFFERS: slot.copies}
        used[slot.buffer] += slot.nbytes * slot.copies
    return places


def unravel(index: Known, counts: Sequence[int]) -> list[Known]:
    """The position along each axis of the `index`-th point of a row-major grid."""
    positions: list[Known] = []
    for axis, count in enumerate(counts):
        position = index // math.prod(counts[axis + 1 :])
        positions.append(0 if count == 1 else position % count if math.prod(counts[:axis]) > 1 else position)
    return positions


def extent(size: int, step: int, start: Known) -> Known:
    """How much of a tile that begins at `start`, a multiple of `step`, lies within `size`."""
    return min(size, step) if size <= step or size % step == 0 else dims.minimum(step, size - start)


def tile_count(size: int, step: int) -> int:
    return -(-size // step)
