"""What a tile of a convolution reads along one spatial axis. The price and the lowering both take it from here.

Positions and phases are arrays of numbers, with `xp` NumPy; or expressions in loop indices, with `xp` the IR's dims.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npulab.hw_model.templates.convolution.work import Convolution
from npulab.hw_model.templates.work import ceil_div


class Reading(NamedTuple):
    """Position p of the tile takes, for its tap j, element `p * stride + j * dilation` of the patch."""

    taps: Any
    first_tap: Any  # where in the window
    start: Any  # of the patch in the image; before and after that lies padding
    low: Any  # the part of the image that is loaded
    loaded: Any


@dataclass(frozen=True)
class Axis:
    """A transposed convolution is, in each phase of its result, a plain one of stride 1 with some taps in reverse."""

    image: int
    result: int
    window: int
    pad: int
    phases: int
    stride: int  # this and the dilation count in the image
    dilation: int
    tap_step: int  # within the window, from one tap of a phase to its next
    transposed: bool

    @property
    def most_taps(self) -> int:
        return int(ceil_div(self.window, self.tap_step))

    def patch(self, positions: Any, taps: Any) -> Any:
        return (positions - 1) * self.stride + (taps - 1) * self.dilation + 1

    def positions(self, xp: Any, phase: Any, first: Any, extent: int) -> Any:
        """How many of a tile's `extent` positions from `first` on are in the result."""
        return xp.minimum((self.result - phase + self.phases - 1) // self.phases - first, extent)

    def reading(self, xp: Any, phase: Any, first: Any, positions: Any, skipped: Any, most: int) -> Reading:
        """For at most so many of the phase's taps, behind those that are skipped."""
        taps = xp.minimum(self.window - skipped, most)
        first_tap, start = skipped, first * self.stride - self.pad + skipped * self.dilation
        if self.transposed:
            # Tap k reaches the phase where k * dilation = phase + pad, modulo the stride.
            common, place = self.phases // self.tap_step, phase + self.pad
            first_tap = (
                place // common * pow(self.dilation, -1, self.tap_step) % self.tap_step + skipped * self.tap_step
            )
            taps = xp.minimum((self.window - first_tap + self.tap_step - 1) // self.tap_step, most)
            taps = taps * xp.maximum(1 - place % common, 0)
            start = first + (place // common - first_tap * self.dilation) // self.tap_step - (taps - 1) * self.dilation
        low = xp.maximum(start, 0)
        loaded = xp.maximum(xp.minimum(start + self.patch(positions, taps), self.image) - low, 0)
        return Reading(taps, first_tap, start, low, loaded * xp.minimum(taps, 1))


def axes_of(work: Convolution) -> list[Axis]:
    axes = []
    for at, (stride, dilation) in enumerate(zip(work.strides, work.dilations)):
        sizes = work.image[at], work.result[at], work.window[at], work.pads[at]
        common = math.gcd(stride, dilation)
        sweep = (stride, 1, dilation // common, stride // common) if work.transposed else (1, stride, dilation, 1)
        axes.append(Axis(*sizes, *sweep, work.transposed))
    return axes


def window_of(work: Convolution) -> tuple[int, ...]:
    """The taps of the phase that has most."""
    return tuple(axis.most_taps for axis in axes_of(work))


@lru_cache(maxsize=4096)
def swept(axis: Axis, extent: int, taps: int) -> tuple[int, int]:
    """Over all tiles, phases and parts of the window: the pixels that are loaded, and those that the taps take."""
    starts = range(0, ceil_div(axis.result, axis.phases), extent), range(0, axis.most_taps, taps)
    phase, first, skipped = np.meshgrid(range(axis.phases), *starts)
    found = axis.reading(np, phase, first, positions := axis.positions(np, phase, first, extent), skipped, taps)
    return int(found.loaded.sum()), int((positions * found.taps).sum())
