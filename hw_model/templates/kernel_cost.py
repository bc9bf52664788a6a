"""The price of one kernel under one tiling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from npulab.hw_model.target.chip import BUFFERS
from npulab.hw_model.templates.work import Tiling, Work
from npulab.support.errors import NpulabError
from npulab.support.text import html_table, spell_bytes, text_table

# Named quantities, each a number or an array with an element for every candidate tiling.
Columns: TypeAlias = dict[str, Any]
PIPES = ("mte2", "mte1", "cube", "vector", "fixpipe", "mte3", "link")


class FitError(NpulabError):
    """A tiling or a model needs more of a buffer than the chip has."""

    def __init__(self, what: str, buffer: str, needed: int, size: int) -> None:
        super().__init__(what, buffer, needed, size)
        self.what, self.buffer, self.needed, self.size = what, buffer, needed, size

    def __str__(self) -> str:
        return (
            f"{self.what} does not fit {self.buffer.upper()}: it needs {spell_bytes(self.needed)} of "
            f"{spell_bytes(self.size)}, which is {self.needed - self.size:,} bytes too many"
        )


@dataclass(frozen=True)
class Slot:
    """Room for one tile in one core's buffer. `nbytes` is for one copy, with padding and alignment."""

    name: str
    buffer: str
    nbytes: int
    copies: int


@dataclass(frozen=True, repr=False)
class KernelCost:
    work: Work
    tiling: Tiling  # with its cores filled in
    tiles: int  # in all, over every core
    tails: tuple[int, ...]  # the last tile's extent along each axis, or 0 where the tile divides it
    slots: tuple[Slot, ...]
    path_bytes: Mapping[str, int]  # valid bytes, over all cores
    pipe_us: Mapping[str, float]  # how long each pipe of the busiest core is busy
    launch_us: float
    latency_us: float
    memory_bytes: float  # the traffic that L2 does not absorb
    roofline_us: float  # what the data sheet alone allows

    @property
    def peak_bytes(self) -> dict[str, int]:
        """The use of each buffer, in one core."""
        return {name: sum(slot.nbytes * slot.copies for slot in self.slots if slot.buffer == name) for name in BUFFERS}

    @property
    def bound(self) -> str:
        """The busiest pipe, or "launch" where starting the kernel takes longer."""
        times = {**self.pipe_us, "launch": self.launch_us}
        return max(times, key=times.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        plain = ("latency_us", "bound", "launch_us", "roofline_us", "memory_bytes", "tiles", "tails", "peak_bytes")
        return {name: getattr(self, name) for name in plain} | {
            "flops": self.work.flops,
            "tiling": asdict(self.tiling),
            "slots": [asdict(slot) for slot in self.slots],
            "path_bytes": dict(self.path_bytes),
            "pipe_us": dict(self.pipe_us),
        }

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("tiling", f"{self.tiling}; {self.tiles} tiles on {self.tiling.cores} cores; tails {self.tails}"),
            ("buffers", ", ".join(f"{name} {spell_bytes(size)}" for name, size in self.peak_bytes.items() if size)),
            ("paths", ", ".join(f"{name} {spell_bytes(size)}" for name, size in self.path_bytes.items())),
            ("pipes", ", ".join(f"{name} {time:.1f} us" for name, time in self.pipe_us.items())),
        ]

    def _header(self) -> tuple[str, str]:
        return "latency", f"{self.latency_us:.1f} us, bound by {self.bound}; roofline {self.roofline_us:.1f} us"

    def __str__(self) -> str:
        return text_table(self._header(), self._rows())

    def __repr__(self) -> str:
        return f"<KernelCost {self.latency_us:.1f} us: {self.tiling}>"

    def _repr_html_(self) -> str:
        return html_table(self._header(), self._rows())
