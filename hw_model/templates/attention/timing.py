"""How long fused attention takes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.attention.nest import AttentionNest
from npulab.hw_model.templates.attention.work import Attention
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import register_template
from npulab.hw_model.templates.vector import instructions as isa
from npulab.hw_model.templates.work import CUBE_ROWS, accumulator_bytes, round_up, width
from npulab.ir.core.dtypes import FLOAT32

# What the vector unit does to each score.
_SOFTMAX = ("Mul", "ReduceMax", "Sub", "Exp", "ReduceSum", "Cast")
_SOFTCAP = ("Mul", "Tanh")


@register_template
class AttentionTemplate(AttentionNest):
    name = "attention"
    noise = 0.08
    transfer_error = 0.35
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "attention_launch_us": Effect(15, 1, 100),
        "attention_fill_us": Effect(10, 0.01, 200),  # of its work, that runs at half speed while the pipes fill
        "attention_cube_efficiency": Effect(0.9, 0.1, 1),
        "attention_l2_efficiency": Effect(0.8, 0.1, 1),
        "attention_gm_efficiency": Effect(0.8, 0.1, 1),
        "interleaved_heads": Effect(0.1, 0.001, 2),  # extra time to fetch one of several key heads for shared use
        "attention_tile_cycles": Effect(1000, 10, 30000),  # to start and to finish a tile
        "decode_tile_cycles": Effect(1000, 10, 30000),  # the same in the vendor's other kernel, for a few queries
        "attention_step_cycles": Effect(50, 1, 5000),  # for the two units to hand over, in each step
        "attention_row_cycles": Effect(30, 0.1, 500),  # of the vector unit, to start and to finish a row
        "attention_softmax_factor": Effect(1.0, 0.1, 10),  # the vendor's arithmetic against our recipe for it
        "attention_overlap_loss": Effect(0.2, 0.001, 1),  # of the shorter of loads and arithmetic
        "causal_skip_keys": Effect(256, 16, 4096),  # the vendor's kernel skips masked keys in runs of this many
    }

    def cube_flops(self, work: Attention, chip: Chip) -> float:
        return chip.peak_flops(work.dtype)

    def group(self, work: Attention) -> Hashable:
        return work.heads, work.kv_heads, work.head_size

    def counts(self, work: Attention, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        """What the busiest core does, and what the whole kernel asks of global memory."""
        part, size = t["waves"] / t["tiles"], width(work.dtype)
        rows = work.batch * work.heads * work.queries
        padding = round_up(t["heads"] * t["queries"], CUBE_ROWS) / (t["heads"] * t["queries"])
        depth = round_up(work.head_size, CUBE_ROWS) + round_up(work.value_size, CUBE_ROWS)
        is_masked = bool(work.mask_bytes) or work.visible_scores < work.queries * work.keys
        ops = _SOFTMAX + _SOFTCAP * work.softcap + ("Where",) * is_masked
        units = chip.vector_cores / chip.cube_cores
        keys = t["loaded_keys"] * (work.head_size + work.value_size) * size
        pieces = rows * work.value_size * accumulator_bytes(work.dtype) * (t["split_keys"] - 1)
        sizes = work.read_bytes
        cold = [nbytes * (1 - held) for nbytes, held in zip(sizes, warm)]
        return {
            "cores": t["cores"],
            "waves": t["waves"],
            "decodes": work.queries < CUBE_ROWS,
            "steps": part * t["steps"],
            "rows": part * rows * t["split_keys"] / units * max(work.value_size / (chip.vector_bytes / 2), 0.5),
            "cube_cycles": part * t["scores"] * padding * depth / (CUBE_ROWS**2 * chip.cube_depth(work.dtype)),
            "mte1_cycles": part * keys / chip.l0b_rate,
            "vector_cycles": part * t["scores"] * sum(isa.cycles(op, FLOAT32, chip.vector_bytes) for op in ops) / units,
            "loaded": part * (keys + sizes[0] * t["split_keys"] + t["scores"] * work.mask_width + pieces),
            "stored": part * (work.written_bytes + pieces),
            # For a row: the keys that it sees, those that this tiling computes, and all there are.
            "visible": work.visible_scores / work.queries,
            "computed": t["scores"] / rows,
            "keys": work.seen_keys,
            "cold": sum(cold),
            "interleaved": sum(cold[1:3]) * (1 < work.kv_heads < work.heads),
            "read": sum(sizes),
            "written": work.written_bytes,
            "double_buffer": t["double_buffer"],
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        k, clock = chip.coefficients, chip.clock_mhz
        coarse = np.minimum(c["visible"] + k.causal_skip_keys / 2, c["keys"])
        unskipped = np.maximum(coarse / c["computed"], 1)
        cube = unskipped * c["cube_cycles"] / k.attention_cube_efficiency / clock
        mte1 = c["mte1_cycles"] / clock
        vector = unskipped * k.attention_softmax_factor * c["vector_cycles"] + k.attention_row_cycles * c["rows"]
        vector = vector / clock
        spilled = c["written"] * np.maximum(1 - chip.l2_bytes * k.cube_l2_share / (c["read"] + c["written"]), 0)
        traffic = c["cold"] + k.interleaved_heads * c["interleaved"] + spilled
        bus = traffic / (chip.gm_gb_per_s * 1e3 * k.attention_gm_efficiency)
        mte2 = np.maximum(c["loaded"] / (chip.l2_read_rate * clock * k.attention_l2_efficiency), bus)
        tile_cycles = np.where(c["decodes"], k.decode_tile_cycles, k.attention_tile_cycles)
        waiting = (tile_cycles * c["waves"] + k.attention_step_cycles * c["steps"]) / clock
        arithmetic = np.maximum(np.maximum(cube, mte1), vector) + waiting
        loss = np.where(c["double_buffer"], k.attention_overlap_loss, 1)
        body = np.maximum(arithmetic, mte2) + loss * np.minimum(arithmetic, mte2)
        launch = k.attention_launch_us + k.attention_fill_us * np.tanh(body / k.attention_fill_us)
        return {
            "mte2": mte2,
            "mte1": mte1,
            "cube": cube,
            "vector": vector,
            "mte3": c["stored"] / (chip.l2_write_rate * clock),
            "launch": launch,
            "latency": launch + body,
            "memory_bytes": c["cold"] + spilled,
        }
