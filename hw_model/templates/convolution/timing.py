"""How long a convolution takes. Its loads, stores and epilogue go the ways of a matmul's, by those coefficients."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.convolution.nest import ConvolutionNest, cube_tile, loaded_pixels
from npulab.hw_model.templates.convolution.work import Convolution
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.matmul.pipeline import epilogue_counts, operand_counts, pipeline_times
from npulab.hw_model.templates.template import register_template
from npulab.hw_model.templates.work import CUBE_ROWS, block_elements, round_up, width
from npulab.ir.core.dtypes import FLOAT32

# ATC can pack so few channels four to a block and not sixteen, which shrinks these counts.
_NARROW_CHANNELS = 4
_BY_CHANNELS = ("cube_cycles", "l0_steps", "unfolded_cycles", "weight_cycles", "loaded", "size_a", "size_b", "read")


@register_template
class ConvolutionTemplate(ConvolutionNest):
    name = "convolution"
    weight_reads = (1,)
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "conv_launch_us": Effect(5.0, 1.0, 50),
        "conv_efficiency": Effect(0.9, 0.2, 1),
        "conv_gm_efficiency": Effect(0.8, 0.1, 1),
        "conv_tile_cycles": Effect(300, 10, 10000),  # to set up the windows of one tile
        "narrow_image_cost": Effect(0.9, 0.25, 1),  # of a whole block of channels, for an image of up to four
        "unfold_slowdown": Effect(1.2, 1, 10),  # of unfolding windows into L0A, against a plain copy
    }

    def cube_flops(self, work: Convolution, chip: Chip) -> float:
        return chip.peak_flops(work.dtype) * _depth(work, chip) / chip.cube_depth(work.dtype)

    def group(self, work: Convolution) -> Hashable:
        return work.groups * work.channels, work.groups * work.filters

    def counts(self, work: Convolution, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        """What the busiest core does, and what the whole kernel asks of global memory."""
        size, block, waves = width(work.dtype), block_elements(work.dtype), t["waves"]
        positions = work.batch * math.prod(work.positions)
        whole_rows, whole_columns, _ = cube_tile(work, t)
        # Its first tile is a whole one, and the others are of the average size.
        rows = (whole_rows + (waves - 1) * round_up(np.ceil(positions / t["row_tiles"]), CUBE_ROWS)) / waves
        columns = round_up(t["groups"] * work.filters, CUBE_ROWS) / t["filter_tiles"]
        columns = (whole_columns + (waves - 1) * columns) / waves
        channels = round_up(t["groups"] * work.channels, block)
        depth = waves * channels * work.taps * size  # in bytes, of all its tiles
        pixels = work.batch * loaded_pixels(work, t) / t["row_tiles"]
        elements = work.written_elements * waves / t["tiles"]
        # In a blocked layout, too few channels take the room of a whole block.
        stored = round_up(work.groups * work.channels, block) / (work.groups * work.channels)
        sizes = tuple(nbytes * stored for nbytes in work.read_bytes[:2]) + work.read_bytes[2:]
        return {
            **operand_counts(sizes, warm, positions, work.filters),
            **epilogue_counts(work.epilogue, chip, elements),
            "cores": t["cores"],
            "cube_cycles": rows * columns * depth / size / (CUBE_ROWS**2 * _depth(work, chip)),
            "l0_steps": waves * t["l0_steps"],
            "l1_steps": waves * t["l1_steps"],
            "waves": waves,
            "is_narrow": work.groups * work.channels <= _NARROW_CHANNELS,
            "unfolded_cycles": rows * depth / chip.l0a_rate,
            "weight_cycles": columns * depth / chip.l0b_rate,
            "loaded": waves * pixels * channels * size + columns * depth,
            "stored": elements * width(work.out_dtype),
            "written": work.written_bytes,
            "double_buffer": t["double_buffer"],
            "double_l0c": t["double_l0c"],
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        k, clock = chip.coefficients, chip.clock_mhz
        part = k.narrow_image_cost ** c["is_narrow"]
        c = c | {name: c[name] * part for name in _BY_CHANNELS}

        def feed(l2_rate: float, miss_us: Any) -> Any:
            return c["loaded"] / l2_rate + miss_us + k.l1_copy_cycles * c["l1_steps"] / clock

        setup = k.conv_tile_cycles * c["waves"]
        return pipeline_times(
            c | {"mte1_cycles": k.unfold_slowdown * c["unfolded_cycles"] + c["weight_cycles"] + setup},
            chip,
            cube=(c["cube_cycles"] / k.conv_efficiency + k.cube_step_cycles * c["l0_steps"] + setup) / clock,
            feed=feed,
            gm_efficiency=k.conv_gm_efficiency,
            launch_us=k.conv_launch_us,
        )


def _depth(work: Convolution, chip: Chip) -> float:
    """CANN rounds the operands of a float32 convolution to HF32, unless it is told not to."""
    return max(chip.cube_depth(work.dtype), chip.cube_depth_hf32 * (work.dtype == FLOAT32))
