"""What the lowerings share: where the slots lie, and how tiles cut a loop nest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from npulab.hw_model import KernelCost
from npulab.ir import OPS, DType, Value, dims
from npulab.ir.dims import Known
from npulab.ir.tile_program import ops as tile
from npulab.passes.tile.builder import TileBuilder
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


class Cut(NamedTuple):
    """A window along one axis: where it starts, its size, and how much of that is valid."""

    start: Known
    size: int
    valid: Known

    @staticmethod
    def whole(size: int) -> Cut:
        return Cut(0, size, size)

    @staticmethod
    def tile(number: Known, step: int, size: int) -> Cut:
        """One of the tiles that cut an axis of this size."""
        return Cut(number * step, step, extent(size, step, number * step))

    @staticmethod
    def at(position: Known) -> Cut:
        return Cut(position, 1, 1)

    @property
    def local(self) -> Cut:
        """The same elements, in a tile that holds just those."""
        return self._replace(start=0)


ONE = Cut.whole(1)


def shape_of(cuts: Sequence[Cut]) -> dict[str, Any]:
    return {"shape": tuple(cut.size for cut in cuts), "valid": tuple(cut.valid for cut in cuts)}


def offset_of(cuts: Sequence[Cut]) -> tuple[Known, ...]:
    return tuple(cut.start for cut in cuts)


class Slots:
    """Makes tiles in the slots that the hardware model reported, by their names."""

    def __init__(self, b: TileBuilder, cost: KernelCost) -> None:
        self.b, self._places = b, slot_places(cost)
        self._buffers = {slot.name: slot.buffer for slot in cost.slots}

    def __contains__(self, slot: str) -> bool:
        return slot in self._places

    def op(self, slot: str, op: str, *operands: Any, **attrs: Any) -> Value:
        memory = {"memory": self._buffers[slot]} if "memory" in OPS[op].attributes else {}
        return self.b.add(op, operands, {**attrs, **memory, **self._places[slot]}, name=slot).output

    def load(self, slot: str, tensor: Value, cuts: Sequence[Cut], **attrs: Any) -> Value:
        return self.op(slot, "tile.CopyIn", tensor, from_offset=offset_of(cuts), **shape_of(cuts), **attrs)

    def move(self, slot: str, source: Value, cuts: Sequence[Cut], **attrs: Any) -> Value:
        return self.op(slot, "tile.Move", source, from_offset=offset_of(cuts), **shape_of(cuts), **attrs)

    def hand_over(self, slot: str, source: Value, memory: str, cuts: Sequence[Cut]) -> Value:
        """A whole tile from one unit's memory to the other's, through a workspace where the chip has no such path."""
        cuts = [cut.local for cut in cuts]
        if f"{memory}->{self._buffers[slot]}" in self.b.chip["paths"]:
            return self.move(slot, source, cuts)
        workspace = self.b.op("tile.Alloc", dtype=source.dtype, name=f"{slot}_gm", **shape_of(cuts))
        return self.load(slot, self.store(workspace, source, cuts), cuts)

    def store(self, tensor: Value, source: Value, cuts: Sequence[Cut], **attrs: Any) -> Value:
        """The next version of a global tensor. The cuts are along that tensor's axes."""
        return self.b.add(
            "tile.CopyOut", [tensor, source], {"to_offset": offset_of(cuts), **attrs}, name="store"
        ).output

    def drained(self, c: Value, cuts: Sequence[Cut], dtype: DType) -> Value:
        """A tile of L0C where it can be stored from: on a chip without a fixpipe, that is UB."""
        return self.move("c_ub", c, [cut.local for cut in cuts], dtype=dtype) if "c_ub" in self else c

    def join(self, op: str, so_far: Value, other: Value) -> Value:
        """The next version of a tile that outlives a loop: `op(so_far, other)`, in place."""
        attrs = {"to_offset": (0,) * (so_far.rank or 0), "atomic": op}
        return self.b.add("tile.Assemble", [so_far, other], attrs, name=so_far.name).output
