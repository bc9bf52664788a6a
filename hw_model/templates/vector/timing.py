"""How long a vector kernel takes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import register_template
from npulab.hw_model.templates.vector import instructions as isa
from npulab.hw_model.templates.vector.nest import VectorNest, moved_bytes
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.templates.work import BLOCK_BYTES, width
from npulab.ir import DType

# To start one copy, from the Add example of hicann/asc-devkit at two tile sizes. The other two are assumed.
_COPY_CYCLES = 80.0
_RUN_CYCLES = 4.0
_TRANSPOSE_CYCLES_A_BYTE = 0.125
_FACTORS = tuple(dict.fromkeys(isa.FACTORS.values()))


@register_template
class VectorTemplate(VectorNest):
    name = "vector"
    kinds = ("elementwise", "reduction", "normalization", "quantizer", "pooling", "transpose", "movement", "fused")
    noise = 0.15
    transfer_error = 0.65
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "vector_launch_us": Effect(1.4, 1.0, 30),
        "vector_core_start_us": Effect(0.03, 0.001, 1),
        "vector_gm_efficiency": Effect(0.85, 0.1, 1),
        "vector_core_gm_rate": Effect(25, 2, 256),  # bytes a cycle that one core alone gets from global memory
        "vector_l2_share": Effect(0.6, 0.05, 1),
        "overlap_loss": Effect(0.1, 0.01, 1),  # of the shorter of copying and arithmetic, that is not hidden
        "ragged_row_cycles": Effect(30, 0.5, 1000),  # to copy a row that is no multiple of 32 bytes
        "vector_slowdown": Effect(1.0, 0.3, 10),  # all arithmetic, against the published cycles
        "gelu_factor": Effect(1.0, 0.1, 20),  # these five: the vendor's kernel against our recipe for it
        "mish_factor": Effect(1.0, 0.1, 20),
        "softmax_factor": Effect(1.0, 0.1, 20),
        "row_norm_factor": Effect(1.0, 0.1, 20),
        "group_norm_factor": Effect(1.0, 0.1, 20),
        "int64_factor": Effect(4.0, 0.5, 200),  # 64-bit arithmetic is emulated
        "reduce_setup_us": Effect(2.0, 0.01, 50),
        "reduce_row_cycles": Effect(20, 0.5, 2000),  # to finish each row of a reduction
        "outer_reduce_factor": Effect(1.5, 0.3, 30),  # for reducing an axis that is not the last
        "transpose_setup_us": Effect(5.0, 0.01, 100),
        "transpose_factor": Effect(1.0, 0.05, 30),
        "ragged_transpose_factor": Effect(1.5, 0.3, 30),  # where a side is no multiple of 16
        "ragged_half_factor": Effect(1.0, 0.1, 20),  # on top of that, for 16-bit elements
        "byte_transpose_factor": Effect(2.0, 0.1, 200),  # for 8-bit elements
        "short_run_cycles": Effect(10, 0.1, 1000),  # for each run that a transpose of three or more axes leaves
        "row_move_cycles": Effect(10, 0.1, 1000),  # for each row of a transpose that keeps the last axis
        "trans_data_setup_us": Effect(4.0, 0.01, 100),
        "trans_data_factor": Effect(1.0, 0.05, 30),
        "trans_filters_factor": Effect(2.0, 0.05, 100),
        "pack_groups_us": Effect(10, 0.01, 200),
        "norm_row_cycles": Effect(20, 0.5, 2000),  # in place of reduce_row_cycles, in a layer or RMS norm
        "quantize_factor": Effect(1.0, 0.1, 20),  # these four: a quantizer that finds a scale for each row
        "quantize_setup_us": Effect(2.0, 0.01, 50),
        "quantize_row_cycles": Effect(200, 0.5, 5000),
        "quantize_core_start_us": Effect(0.1, 0.001, 2),
    }

    def dtypes(self, work: VectorKernel) -> list[DType]:
        return [stream.dtype for stream in (*work.reads, *work.writes)]

    def group(self, work: VectorKernel) -> Hashable:
        return work.shape

    def counts(self, work: VectorKernel, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        """What the busiest core does, and what the whole kernel asks of global memory."""
        last = len(work.shape) - 1
        tile = math.prod(t[str(axis)] for axis in range(last + 1))
        # The busiest core's part of the work. Its first tile is a whole one, and the others are of the average size.
        part = np.minimum(tile / math.prod(work.shape) + (t["steps"] - 1) / t["tiles"], 1)
        loads = [(stream, part * moved_bytes(work, stream, t)) for stream in work.reads]
        stores = [(stream, part * moved_bytes(work, stream, t, written=True)) for stream in work.writes]
        columns: Columns = dict.fromkeys(("plain", "int64", *_FACTORS, *isa.TRANSPOSING, *isa.CONVERTING), 0.0)
        calls, turned_width = 0, 0.0
        for op, stream in work.ops:
            amount = part * stream.count(work.shape)
            if op in (isa.TRANSPOSE, isa.RAGGED_TRANSPOSE):
                turned_width = width(stream.dtype)
                columns[op] += amount * turned_width * _TRANSPOSE_CYCLES_A_BYTE
            elif op in isa.CONVERTING:
                columns[op] += amount * width(stream.dtype) * _TRANSPOSE_CYCLES_A_BYTE
            elif op in isa.TRANSPOSING:
                columns[op] += amount
            else:
                is_wide = stream.dtype.itemsize == 8 and op not in ("Index", "Fill")
                effect = "int64" if is_wide else isa.FACTORS.get(op, "plain")
                columns[effect] += amount * isa.cycles(op, stream.dtype, chip.vector_bytes)
                calls += isa.instructions(op).total()
        reductions = sum(isa.instructions(op)["reduce"] for op, _ in work.ops)
        for name, moves, sweeps in (("load", loads, t["sweeps"]), ("store", stores, 1)):
            runs = [_runs(work, stream, nbytes, t) for stream, nbytes in moves]
            columns[f"{name}_bytes"] = sum(nbytes for _, nbytes in moves)
            columns[f"{name}_cycles"] = _COPY_CYCLES * len(moves) * t["steps"] * sweeps + _RUN_CYCLES * sum(
                n for n, _ in runs
            )
            columns[f"{name}_ragged"] = sum(count * is_ragged for count, is_ragged in runs)
        return columns | {
            "cores": t["cores"],
            "steps": t["steps"],
            "part": part,
            "call_cycles": isa.CALL_CYCLES * calls * t["steps"],
            "reduced_rows": reductions * t["steps"] * tile / t[str(last)] * (last in work.reduced),
            "reduces": float(bool(work.reduced) and not work.quantizes),
            "quantizes": float(work.quantizes),
            "reduces_outer": float(bool(work.reduced) and last not in work.reduced),
            # A kernel that does nothing but transpose is the vendor's general one, which is slow to set up.
            "transposes": float(bool(work.ops) and all(op in isa.TRANSPOSING for op, _ in work.ops)),
            "turns_bytes": float(0 < turned_width <= 1),
            "turns_halves": float(turned_width == 2),
            "cold": sum(stored * (1 - held) for stored, held in zip(work.read_bytes, warm)),
            "read": sum(work.read_bytes),
            "written": work.written_bytes,
            "double_buffer": t["double_buffer"],
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        """Microseconds for each pipe and in all."""
        k, clock = chip.coefficients, chip.clock_mhz
        gm_rate = chip.gm_gb_per_s * 1e3 * k.vector_gm_efficiency
        # The vector cores share the ports of L2, whose rates are given for each cube core.
        ports = chip.cube_cores / c["cores"]
        hit_rate = np.minimum(chip.ub_rate, chip.l2_read_rate * ports) * clock
        write_rate = np.minimum(chip.ub_rate, chip.l2_write_rate * ports) * clock
        spilled = c["written"] * np.maximum(1 - chip.l2_bytes * k.vector_l2_share / (c["read"] + c["written"]), 0)
        bus = (c["cold"] + spilled) / gm_rate
        own_misses = np.minimum(c["cold"] * c["part"], c["load_bytes"])
        missing = np.maximum(own_misses / np.minimum(k.vector_core_gm_rate * clock, hit_rate), bus * (c["cold"] > 0))
        loading = (c["load_bytes"] - own_misses) / hit_rate + missing
        mte2 = loading + (c["load_cycles"] + k.ragged_row_cycles * c["load_ragged"]) / clock
        storing = np.maximum(c["store_bytes"] / write_rate, spilled / gm_rate)
        mte3 = storing + (c["store_cycles"] + k.ragged_row_cycles * c["store_ragged"]) / clock

        arithmetic = c["plain"] + k.int64_factor * c["int64"] + sum(getattr(k, name) * c[name] for name in _FACTORS)
        arithmetic = k.vector_slowdown * arithmetic * k.outer_reduce_factor ** c["reduces_outer"]
        ragged = k.ragged_transpose_factor * k.ragged_half_factor ** c["turns_halves"]
        turning = k.transpose_factor * (c[isa.TRANSPOSE] + ragged * c[isa.RAGGED_TRANSPOSE])
        turning = turning * k.byte_transpose_factor ** c["turns_bytes"]
        filters = c[isa.TRANS_FILTERS] + c[isa.PACK_GROUPS]
        turning = turning + k.trans_data_factor * c[isa.TRANS_DATA] + k.trans_filters_factor * filters
        arithmetic = arithmetic * k.quantize_factor ** c["quantizes"]
        row_cycles = np.where(c["row_norm_factor"] > 0, k.norm_row_cycles, k.reduce_row_cycles)
        rows = np.where(c["quantizes"], k.quantize_row_cycles, row_cycles) * c["reduced_rows"]
        rows = rows + k.short_run_cycles * c[isa.SHORT_RUN] + k.row_move_cycles * c[isa.ROW_MOVE]
        vector = (arithmetic + turning + rows + c["call_cycles"]) / clock

        copying = np.maximum(mte2, mte3)
        longest, serial = np.maximum(copying, vector), mte2 + vector + mte3
        # With two buffers only one tile's worth of the other pipes is exposed, and what they lose to each other.
        steady = longest + k.overlap_loss * np.minimum(copying, vector)
        inner = np.where(c["double_buffer"], steady + (serial - steady) / c["steps"], serial)
        setup = k.reduce_setup_us * c["reduces"] + k.transpose_setup_us * c["transposes"]
        setup = (
            setup
            + k.trans_data_setup_us * (c[isa.TRANS_DATA] + filters > 0)
            + k.pack_groups_us * (c[isa.PACK_GROUPS] > 0)
        )
        setup = setup + k.quantize_setup_us * c["quantizes"]
        core_start = k.vector_core_start_us + k.quantize_core_start_us * c["quantizes"]
        launch = k.vector_launch_us + core_start * c["cores"] + setup
        return {
            "mte2": mte2,
            "vector": vector,
            "mte3": mte3,
            "launch": launch,
            "latency": launch + inner,
            "memory_bytes": c["cold"] + spilled,
        }


def _runs(work: VectorKernel, stream: Stream, nbytes: Any, t: Columns) -> tuple[Any, Any]:
    """In how many unbroken runs the bytes move, and whether those are no multiple of 32 bytes."""
    last, size = len(work.shape) - 1, width(stream.dtype)
    if stream.run is not None:
        return nbytes / (stream.run * size), stream.run * size % BLOCK_BYTES > 0
    if not stream.along(last) or not any(map(stream.along, range(last))):
        return 0.0, False
    row = t[str(last)]
    is_ragged = (row * size % BLOCK_BYTES > 0) | (work.shape[last] * size % BLOCK_BYTES > 0)
    return nbytes / (row * size) * (is_ragged | (row < work.shape[last])), is_ragged
