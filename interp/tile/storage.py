"""The memories of the tile machine: each core's buffers, and the global tensors of one kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from npulab.interp.tile.poison import POISON, Extreme, poison
from npulab.interp.tile.schedule import Beat, Span
from npulab.ir import Array, DType
from npulab.ir.core import dtypes
from npulab.ir.tile_program.program import Raw, Target, Window
from npulab.support.errors import ExecutionError, InputError


@dataclass(eq=False)
class Placement:
    """One tile's stay in a buffer. Steps count as in `Observation.steps`."""

    name: str
    buffer: str
    start: int  # in bytes, of the copy that it used
    end: int
    cores: tuple[int, ...]
    first_step: int
    last_step: int  # the last that read or wrote it


@dataclass(eq=False)
class _Home:
    """Where a raw tensor's bytes are at present."""

    storage: Array  # a row of bytes for each core, or one for all
    start: int
    scale: int
    placement: Placement | None = None
    reserved: range = range(0)  # with all its copies
    cores: frozenset[int] = frozenset()
    # The cores on which another tile has been put over it, and which.
    lost: dict[int, Raw] = field(default_factory=dict)


class Memories:
    """Addresses are the chip's own. In a wide run each byte stands for `scale` bytes, so that a float64 has room."""

    def __init__(self, target: Target, cores: int, wide: bool, scale: int, extreme: Extreme | None) -> None:
        self.target, self.cores, self.wide, self.scale = target, cores, wide, scale
        self._extreme = extreme
        self.peak_bytes: dict[str, int] = {}
        self.placements: list[Placement] = []
        self.step = 0
        self._buffers: dict[str, Array] = {}
        self._homes: dict[Raw, _Home] = {}
        self._tenants: dict[str, dict[Raw, _Home]] = defaultdict(dict)
        self._turns: dict[Raw, int] = defaultdict(int)

    def held(self, dtype: DType) -> DType:
        return dtypes.widened(dtype) if self.wide else dtype

    def bind(self, raw: Raw, array: Array) -> None:
        """Give a global tensor its contents."""
        flat = np.ascontiguousarray(array, self.held(raw.value.dtype)).reshape(1, -1)
        self._homes[raw] = _Home(flat.view(np.uint8), 0, self._growth(raw))

    def _growth(self, raw: Raw) -> int:
        return int(self.held(raw.value.dtype).itemsize // raw.value.dtype.itemsize)

    def claim(self, raw: Raw, cores: tuple[int, ...]) -> None:
        """Make a raw tensor anew, with poison in all of it."""
        if raw.memory == "gm":
            rows = self.cores if raw.loop and raw.loop.cores > 1 else 1
            storage = dtypes.aligned_empty((rows, raw.nbytes * self._growth(raw)), np.dtype(np.uint8))
            storage[:] = self._poison(raw, storage.shape[1], 1)
            self._homes[raw] = _Home(storage, 0, self._growth(raw))
            return
        size, scale = self.target.slot_bytes(raw), self.scale
        reserved = range(raw.address, raw.address + raw.buffers * size)
        start, self._turns[raw] = raw.address + self._turns[raw] % raw.buffers * size, self._turns[raw] + 1
        storage = self._buffer(raw.memory, reserved.stop)
        rows_used = slice(cores[0], cores[-1] + 1) if cores[-1] - cores[0] < len(cores) else list(cores)
        storage[rows_used, start * scale : (start + size) * scale] = self._poison(raw, size * scale, scale)
        placement = Placement(raw.name, raw.memory, start, start + size, cores, self.step, self.step)
        self.placements.append(placement)
        home = _Home(storage, start * scale, scale, placement, reserved, frozenset(cores))
        tenants = self._tenants[raw.memory]
        tenants.pop(raw, None)
        for other, theirs in list(tenants.items()):
            if theirs.reserved.start < reserved.stop and reserved.start < theirs.reserved.stop:
                theirs.lost = dict.fromkeys(theirs.cores & home.cores, raw) | theirs.lost
                if len(theirs.lost) == len(theirs.cores):
                    del tenants[other]
        self._homes[raw] = tenants[raw] = home

    def _poison(self, raw: Raw, nbytes: int, scale: int) -> Array | int:
        return poison(raw.value.dtype, self.held(raw.value.dtype), nbytes, scale, self._extreme)

    def _buffer(self, memory: str, end: int) -> Array:
        if memory not in self._buffers:
            self._buffers[memory] = np.empty((self.cores, self.target.buffers[memory] * self.scale), np.uint8)
        # Nothing is addressed above the peak, so those pages are poisoned only when the peak reaches them.
        if end > (peak := self.peak_bytes.get(memory, 0)):
            self._buffers[memory][:, peak * self.scale : end * self.scale] = POISON
            self.peak_bytes[memory] = end
        return self._buffers[memory]

    def contents(self, memory: str, core: int) -> Array:
        """A copy of the bytes in one core's buffer."""
        if memory not in self.target.buffers or not 0 <= core < self.cores:
            raise InputError(f"the kernel has {', '.join(self.target.buffers)} on cores 0 to {self.cores - 1}")
        copy = np.full(self.target.buffers[memory] * self.scale, POISON, np.uint8)
        if used := self.peak_bytes.get(memory, 0) * self.scale:
            copy[:used] = self._buffers[memory][core, :used]
        return copy

    def check(self, beat: Beat, raw: Raw) -> None:
        """Note a use of a raw tensor. If another has been put over it, that is a fault, whatever the numbers are."""
        home = self._homes[raw]
        if home.placement:
            home.placement.last_step = self.step
        for core, other in home.lost.items():
            if core in beat.cores:
                raise ExecutionError(
                    f"{raw.name!r}, at bytes {home.reserved.start:,} to {home.reserved.stop:,} of {raw.memory}, "
                    f"has been overwritten by {other.name!r}, at {other.address:,}{beat.spell(core)}"
                )

    def parts(self, window: Window, spans: Sequence[Span]) -> list[Array]:
        """For each span, its cores' valid parts, as an array over the memory itself."""
        home, stored = self._homes[window.raw], window.raw.value.dtype
        dtype, pitch, storage = self.held(stored), stored.itemsize * home.scale, home.storage
        strides = [stride * pitch for stride in window.strides]
        row = storage.shape[1] if len(storage) > 1 else 0
        return [
            np.ndarray(shape, dtype, storage, core * row + home.start + start * pitch, [row + step * pitch, *strides])
            if 0 not in shape
            else np.empty(shape, dtype)
            for _, core, start, step, shape in spans
        ]

    def read(self, window: Window, spans: Sequence[Span]) -> list[Array]:
        parts, stored = self.parts(window, spans), window.raw.value.dtype
        if window.dtype == stored:
            return parts
        return [part.astype(stored).view(window.dtype).astype(self.held(window.dtype)) for part in parts]
