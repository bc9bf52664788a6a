"""The work of a convolution, and its tilings."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from npulab.hw_model.templates.matmul.epilogue import Epilogue
from npulab.hw_model.templates.work import ceil_div, require_counts, require_flags, width
from npulab.ir.core.dtypes import FLOAT16, as_dtype


@dataclass(frozen=True)
class Convolution:
    """Each tuple has an entry for each spatial axis. `channels` and `filters` are those of one group."""

    batch: int
    groups: int
    channels: int
    filters: int
    image: tuple[int, ...]
    result: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # before the image, or for a transposed one what is cut off before the result
    dtype: Any = FLOAT16
    out_dtype: Any = None
    bias: bool = False
    transposed: bool = False
    epilogue: Epilogue = field(default_factory=Epilogue)

    def __post_init__(self) -> None:
        require_counts(self, "batch", "groups", "channels", "filters", "image", "result", "window", "strides")
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        object.__setattr__(self, "out_dtype", self.dtype if self.out_dtype is None else as_dtype(self.out_dtype))

    @property
    def phases(self) -> int:
        """A transposed one is a plain one of stride 1 for each offset within its stride, so it multiplies no zeros."""
        return math.prod(self.strides) if self.transposed else 1

    @property
    def positions(self) -> tuple[int, ...]:
        """Of the result of one phase."""
        return tuple(map(ceil_div, self.result, self.strides)) if self.transposed else self.result

    @property
    def taps(self) -> float:
        """How many elements of the window reach one position, on average."""
        return math.prod(self.window) / self.phases

    @property
    def flops(self) -> int:
        places = math.prod(self.image if self.transposed else self.result)
        return 2 * self.batch * places * self.groups * self.channels * self.filters * math.prod(self.window)

    @property
    def read_bytes(self) -> tuple[float, ...]:
        """The size of the images, of the weights, and of what the epilogue reads."""
        size = self.groups * self.channels * width(self.dtype)
        own = size * self.batch * math.prod(self.image), size * self.filters * math.prod(self.window)
        return *own, *self.epilogue.read_bytes

    @property
    def written_elements(self) -> int:
        return self.batch * self.groups * self.filters * math.prod(self.result)

    @property
    def written_bytes(self) -> float:
        return self.written_elements * width(self.out_dtype)


@dataclass(frozen=True)
class ConvolutionTiling:
    """An implicit matmul. L0C holds `images` x `positions` rows and `groups` x `filters` columns of the result.

    for each tile of the result, and each phase of a transposed convolution; tile i runs on core i % cores:
        gm->l1: the bias of the tile's filters
        for each step of `channels_l1`, and each part of `taps` of the window:
            gm->l1: the patch of the images that the tile's windows cover, and the weights
            for each step of `channels_l0`, and each of those taps:
                l1->l0a: what that tap sees at each position; l1->l0b; multiply into L0C
        l0c->gm, or l0c->ub and ub->gm on a chip without that path

    Groups that are narrower than a block of the cube share one: a depthwise convolution takes 16 at a time.
    A tail tile takes a whole slot, and moves its valid elements only.
    """

    images: int
    positions: tuple[int, ...]  # along each spatial axis
    groups: int
    filters: int
    channels_l1: int
    channels_l0: int
    cores: int | None = None  # as many as there are tiles, up to all
    double_buffer: bool = True  # in L1, L0A and L0B
    double_l0c: bool = False
    taps: tuple[int, ...] | None = None  # along each spatial axis, where L1 does not hold the whole window

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", tuple(self.positions))
        counts = "images", "positions", "groups", "filters", "channels_l1", "channels_l0"
        require_counts(self, *counts, *(() if self.cores is None else ("cores",)))
        require_counts(self, *(() if self.taps is None else ("taps",)))
        require_flags(self, "double_buffer", "double_l0c")

    def __str__(self) -> str:
        rows = "x".join(map(str, (self.images, *self.positions)))
        columns = f"{self.groups}x" * (self.groups > 1) + str(self.filters)
        doubled = " db" * self.double_buffer + " db-c" * self.double_l0c
        taps = f" taps={'x'.join(map(str, self.taps))}" if self.taps else ""
        return f"{rows} by {columns} c={self.channels_l0} L1 c={self.channels_l1}{taps}{doubled}"
