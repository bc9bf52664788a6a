"""A convolution as tiles: the loop nest that `ConvolutionTiling` describes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from npulab.hw_model import Convolution, ConvolutionTiling, KernelCost
from npulab.hw_model.templates.convolution.axes import Axis, Reading, axes_of, window_of
from npulab.ir import Node, Trait, Value, dims, has_trait
from npulab.ir.dims import Known
from npulab.ir.tile_program.ops import accumulator_dtype
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.lowerings import lowers
from npulab.passes.tile.nest import ONE, Cut, NotTiled, Slots, extent, offset_of, shape_of, tile_count, unravel


# The phases of a transposed one multiply no zeros, of which an infinite weight would make NaN.
@lowers(
    Convolution,
    takes=partial(has_trait, traits=Trait.CONVOLUTION),
    changes_special_values=lambda node: node.op == "ConvTranspose",
)
def lower_convolution(b: TileBuilder, node: Node, cost: KernelCost) -> list[Value]:
    return [_Lowering(b, node, cost).output()]


class _Lowering:
    """Global tensors are (image, group, channel, *spatial). The cube's tiles are (group, image, *spatial, channel)."""

    def __init__(self, b: TileBuilder, node: Node, cost: KernelCost) -> None:
        assert isinstance(cost.work, Convolution) and isinstance(cost.tiling, ConvolutionTiling)
        self.b, self.slots, self.work, self.tiling, self.result = b, Slots(b, cost), cost.work, cost.tiling, node.output
        work, (x, w, *rest) = self.work, node.operands
        if len(rest) != work.bias or node.op not in ("Conv", "ConvTranspose", "ConvInteger") or x.dtype != w.dtype:
            raise NotTiled("the cube takes images and weights of one dtype and a bias, and nothing else")
        self.axes, self.spatial = axes_of(work), tuple(range(3, 3 + len(work.image)))
        self.taps = self.tiling.taps or window_of(work)
        self.x = self._viewed(x, work.batch, work.groups, work.channels, *work.image)
        self.w = self._viewed(w, work.groups, *self._as_weights(work.filters, work.channels), *work.window)
        self.bias = rest and self._viewed(rest[0], work.groups, 1, *(1 for _ in self.axes), work.filters)

    def _viewed(self, value: Value, *shape: int) -> Value:
        return self.b.add("tile.Reshape", [value], {"shape": shape}, name=f"{value.name}_grouped").output

    def _as_weights(self, filters: Any, channels: Any) -> tuple[Any, Any]:
        return (channels, filters) if self.work.transposed else (filters, channels)

    def output(self) -> Value:
        b, work, t = self.b, self.work, self.tiling
        sizes = work.batch, work.groups, work.filters, *work.positions
        extents = t.images, t.groups, t.filters, *t.positions
        grid = *map(tile_count, sizes, extents), *(axis.phases for axis in self.axes)

        def tile(index: Known, result: Value) -> Value:
            numbers = unravel(index, grid)
            return self._tile(result, list(map(Cut.tile, numbers, extents, sizes)), numbers[len(sizes) :])

        result = b.op("tile.Alloc", dtype=self.result.dtype, shape=(*sizes[:3], *work.result), name="result")
        result = b.loop(math.prod(grid), tile, result, cores=t.cores or 1, index="t")
        return b.add("tile.Reshape", [result], {"shape": self.result.shape}, name="output").output

    def _tile(self, result: Value, cuts: Sequence[Cut], phases: Sequence[Known]) -> Value:
        b, slots, work, t = self.b, self.slots, self.work, self.tiling
        images, groups, filters, *along = cuts
        places = [
            Cut(cut.start * axis.phases + phase, cut.size, axis.positions(dims, phase, cut.start, cut.size))
            for axis, phase, cut in zip(self.axes, phases, along)
        ]
        steps = (
            tile_count(work.channels, t.channels_l1),
            *(tile_count(a.most_taps, n) for a, n in zip(self.axes, self.taps)),
        )
        bias = self.bias and slots.load("bias", self.bias, [groups, ONE, *(ONE for _ in along), filters])

        def l1_step(outer: Known, c: Value) -> Any:
            number, *parts = unravel(outer, steps)
            channels = Cut.tile(number, t.channels_l1, work.channels)
            readings = [
                axis.reading(dims, phase, cut.start, place.valid, part * most, most)
                for axis, phase, cut, place, part, most in zip(self.axes, phases, along, places, parts, self.taps)
            ]
            patch = self._patch([images, groups, channels], readings)
            taps = [Cut(each.first_tap, most, each.taps) for most, each in zip(self.taps, readings)]
            apart = 1, 1, 1, *(axis.tap_step for axis in self.axes)
            weights = slots.load("w_l1", self.w, [groups, *self._as_weights(filters, channels), *taps], steps=apart)

            def l0_step(c: Value, inner: Known, *tap: Known) -> Value:
                # Where no tap reaches the phase, one product of no depth leaves the bias or the sum so far.
                depth = extent(work.channels, t.channels_l0, channels.start + inner * t.channels_l0)
                depth = depth * math.prod(dims.minimum(each.taps, 1) for each in readings)
                part = Cut(inner * t.channels_l0, t.channels_l0, depth)
                x = self._unfolded(patch, [images.local, groups.local, part], places, readings, tap)
                own = [groups.local, *self._as_weights(filters.local, part), *map(Cut.at, tap)]
                w = slots.move("w_l0", weights, own, perm=(0, *self.spatial, *self._as_weights(1, 2)[::-1]))
                attrs = {"accumulate": outer + inner + sum(tap)}
                return b.add("tile.MatMul", [c, x, w, bias or None], attrs, name="multiply").output

            counts = dims.ceildiv(channels.valid, t.channels_l0), *(dims.maximum(each.taps, 1) for each in readings)
            return self._loops(counts, l0_step, c)

        own = groups, images, *places, filters
        c = slots.op("c", "tile.Alloc", dtype=accumulator_dtype(work.dtype), **shape_of(own))
        c = b.loop(math.prod(steps), l1_step, c, index="c1")
        order, apart = (1, 0, len(own) - 1, *range(2, len(own) - 1)), (1, 1, 1, *(axis.phases for axis in self.axes))
        c = slots.drained(c, own, result.dtype)
        return slots.store(result, c, [images, groups, filters, *places], perm=order, steps=apart)

    def _loops(self, counts: Sequence[Known], body: Any, c: Value, *indices: Known) -> Any:
        if len(indices) == len(counts):
            return body(c, *indices)
        name = f"tap{len(indices) - 1}" if indices else "c0"
        return self.b.loop(counts[len(indices)], lambda i, c: self._loops(counts, body, c, *indices, i), c, index=name)

    def _patch(self, outer: Sequence[Cut], readings: Sequence[Reading]) -> Value:
        """The part of the images that a tile's windows cover, with zeros where they reach into the padding."""
        b, extents = self.b, self.tiling.positions
        sizes = list(map(Axis.patch, self.axes, extents, self.taps))
        patch = self.slots.op(
            "x_l1", "tile.Fill", b.constant(0, self.x.dtype), **shape_of([*outer, *map(Cut.whole, sizes)])
        )
        cuts = [*outer, *(Cut(each.low, size, each.loaded) for each, size in zip(readings, sizes))]
        inside = b.op("tile.View", self.x, from_offset=offset_of(cuts), name="pixels", **shape_of(cuts))
        offset = 0, 0, 0, *(each.low - each.start for each in readings)
        return b.add("tile.Assemble", [patch, inside], {"to_offset": offset}, name="patch").output

    def _unfolded(
        self,
        patch: Value,
        outer: Sequence[Cut],
        places: Sequence[Cut],
        readings: Sequence[Reading],
        tap: Sequence[Known],
    ) -> Value:
        """What one tap sees at each of the tile's positions."""
        seen = [
            place._replace(start=(each.taps - 1 - j if axis.transposed else j) * axis.dilation)
            for axis, place, each, j in zip(self.axes, places, readings, tap)
        ]
        steps = 1, 1, 1, *(axis.stride for axis in self.axes)
        return self.slots.move("x_l0", patch, [*outer, *seen], perm=(1, 0, *self.spatial, 2), steps=steps)
