"""How long a matmul takes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.matmul.nest import MatmulNest
from npulab.hw_model.templates.matmul.pipeline import epilogue_counts, operand_counts, pipeline_times
from npulab.hw_model.templates.matmul.work import Matmul
from npulab.hw_model.templates.template import register_template
from npulab.hw_model.templates.work import CUBE_ROWS, accumulator_bytes, round_up, width
from npulab.ir.core.dtypes import BITS

_ALIASING_BYTES = 32 * 1024
_BURST_CYCLES = 0.25
_THIN_COLUMNS = 1024


@register_template
class MatmulTemplate(MatmulNest):
    name = "matmul"
    kinds = ("matmul", "weight-only matmul")
    weight_reads = (1,)
    noise = 0.06
    transfer_error = 0.2
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "cube_launch_us": Effect(2.5, 1.0, 30),
        "cube_ramp_us": Effect(3.0, 0.01, 30),  # to get all cores going, which a long kernel hides
        "cube_efficiency": Effect(0.98, 0.2, 1),
        "int8_efficiency": Effect(0.9, 0.1, 1),  # on top of that, as results are rescaled
        "float32_efficiency": Effect(1.0, 0.1, 1),  # the same for float32
        "cube_step_cycles": Effect(10, 2, 500),  # to issue one multiply from L0
        "l1_copy_cycles": Effect(50, 10, 3000),  # to start the copies of one step into L1
        "cube_l2_efficiency": Effect(0.9, 0.1, 1),
        "cube_gm_efficiency": Effect(0.8, 0.1, 1),
        "burst_mib": Effect(16, 0.1, 100),  # of a kernel's misses, that come at the data sheet's bandwidth
        "l2_leak": Effect(0.3, 0.001, 5),  # the part of a resident tensor that is lost, for each L2 of its size
        "cube_l2_share": Effect(0.6, 0.05, 1),  # of L2, that a kernel's tensors can really keep
        "miss_stall": Effect(0.5, 0.01, 2),  # how much of a miss the cube waits out, where cores share the tile
        "refetch": Effect(0.5, 0.01, 10),  # how often the part of the operands that overflows L2 is read again
        "misaligned_rows": Effect(1.5, 0.01, 3),  # extra load time for rows that do not start on a line
        "aliased_rows": Effect(0.1, 0.001, 5),  # the same for rows a large power of two apart, which collide
        "thin_depth_cycles": Effect(4.0, 0.01, 50),  # for each element of k, with under one block of rows
        "cube_write_exposure": Effect(0.5, 0.01, 3),  # of writing a tile out, where L0C has a single buffer
        "spill_efficiency": Effect(1.0, 0.1, 1),  # of writing the results that L2 cannot keep, against reading
        "blocked_gm_efficiency": Effect(0.9, 0.1, 1),  # for weights that are stored in blocks
        "split_k_us": Effect(5.0, 0.5, 50),  # for the cores to meet before their pieces are added up
        "mixed_start_us": Effect(3.0, 0.01, 30),  # to start the vector cores of a cube kernel
        "handover_cycles": Effect(4.0, 0.1, 100),  # to pass a vector of sums from the cube to an epilogue
        "epilogue_exposure": Effect(0.2, 0.01, 1),  # of the shorter of the product and its epilogue
        "dequantize_start_us": Effect(5.0, 0.01, 50),  # these two: where the vector unit widens packed weights
        "dequantize_cycles": Effect(5.0, 0.5, 100),  # for a vector of results
    }

    def cube_flops(self, work: Matmul, chip: Chip) -> float:
        return chip.peak_flops(work.dtype)

    def group(self, work: Matmul) -> Hashable:
        return work.n, work.k

    def is_batched(self, work: Matmul) -> bool:
        return work.batch > 1

    def counts(self, work: Matmul, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        """What the busiest core does, and what the whole kernel asks of global memory."""
        size, depth, is_split = width(work.dtype), t["depth"], t["split_k"] > 1
        m, n, k = round_up(work.m, CUBE_ROWS), round_up(work.n, CUBE_ROWS), round_up(depth, work.k_block)
        # Its first tile is a whole one, and the others are of the average size.
        rows, columns, later = m / t["tiles_m"], n / t["tiles_n"], t["waves"] - 1
        first_rows, first_columns = np.minimum(t["m"], m), np.minimum(t["n"], n)
        area = first_rows * first_columns + later * rows * columns
        all_rows, all_columns = first_rows + later * rows, first_columns + later * columns
        loaded_rows = all_rows * (work.m / m) * t["loads_a"] / t["tiles_n"]
        loaded_columns = all_columns * (work.n / n) * t["loads_b"] / t["tiles_m"]
        a, b = loaded_rows * depth * size, loaded_columns * depth * size
        pitch_a = (work.m if work.transpose_a else work.k) * size
        pitch_b = (work.k if work.transpose_b else work.n) * size
        # Each row in memory is a burst of its own, unless the operand is stored in blocks.
        bursts_a = t["waves"] * depth / t["keep_a"] if work.transpose_a else loaded_rows * t["l1_steps"]
        bursts_b = loaded_columns * t["l1_steps"] if work.transpose_b else t["waves"] * depth / t["keep_b"]
        is_b_plain = not (work.blocked_b or work.packed_b)  # widened weights come in blocks
        operands = [(a, pitch_a, bursts_a)] * (not work.blocked_a) + [(b, pitch_b, bursts_b)] * is_b_plain
        elements = area * (work.m / m) * (work.n / n)
        l2_counts = operand_counts(work.read_bytes, warm, work.m, work.n)
        widened = work.read_bytes[1] / work.packed_b * size if work.packed_b else 0.0
        return {
            **l2_counts,
            **epilogue_counts(work.epilogue, chip, elements / t["split_k"]),
            "reused": l2_counts["reused"] / work.batch,
            "cores": t["cores"],
            "cube_cycles": area * k / (CUBE_ROWS**2 * chip.cube_depth(work.dtype)),
            "is_int8": float(BITS[work.dtype] <= 8),
            "is_float32": float(BITS[work.dtype] >= 32),
            "l0_steps": t["waves"] * t["l0_steps"],
            "l1_steps": t["waves"] * t["l1_steps"],
            "waves": t["waves"],
            "mte1_cycles": k * size * (all_rows / chip.l0a_rate + all_columns / chip.l0b_rate),
            "loaded": a + b,
            "bursts": sum(bursts for _, _, bursts in operands),
            "misaligned": sum(nbytes * misalignment(pitch, chip) for nbytes, pitch, _ in operands),
            "aliased": sum(nbytes for nbytes, pitch, _ in operands if pitch % _ALIASING_BYTES == 0),
            "thin_depth": depth * min(work.n / _THIN_COLUMNS, 1) * (work.m < CUBE_ROWS and is_b_plain) * t["split_k"],
            "stored": elements * np.where(is_split, accumulator_bytes(work.dtype), width(work.out_dtype)),
            "written": work.written_bytes,
            "blocked_part": work.blocked_b * work.read_bytes[1] / sum(work.read_bytes),
            "widened_vectors": widened / chip.vector_bytes / chip.vector_cores,
            "piece_bytes": is_split * t["split_k"] * work.accumulated_bytes,
            "double_buffer": t["double_buffer"],
            "double_l0c": t["double_l0c"],
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        k, clock = chip.coefficients, chip.clock_mhz
        widening = k.dequantize_cycles * c["widened_vectors"] / clock

        def feed(l2_rate: float, miss_us: Any) -> Any:
            loaded = c["loaded"] + k.misaligned_rows * c["misaligned"] + k.aliased_rows * c["aliased"]
            issue = k.l1_copy_cycles * c["l1_steps"] + _BURST_CYCLES * c["bursts"]
            slowest = np.maximum(k.thin_depth_cycles * c["thin_depth"] / clock, widening)
            return np.maximum(loaded / l2_rate + miss_us + issue / clock, slowest)

        efficiency = k.cube_efficiency * k.int8_efficiency ** c["is_int8"] * k.float32_efficiency ** c["is_float32"]
        adding = k.split_k_us * (c["piece_bytes"] > 0) + c["piece_bytes"] / (chip.l2_read_rate * clock * c["cores"])
        times = pipeline_times(
            c,
            chip,
            cube=(c["cube_cycles"] / efficiency + k.cube_step_cycles * c["l0_steps"]) / clock,
            feed=feed,
            gm_efficiency=k.cube_gm_efficiency + (k.blocked_gm_efficiency - k.cube_gm_efficiency) * c["blocked_part"],
            launch_us=k.cube_launch_us + k.dequantize_start_us * (widening > 0) + adding,
        )
        return times | {"vector": np.maximum(times["vector"], widening)}


def misalignment(pitch: float, chip: Chip) -> float:
    """The part of the rows that start in the middle of a line. Rows within one line lie together anyway."""
    line = chip.gm_line_bytes
    return 0.0 if pitch <= line else (1 - math.gcd(int(pitch), line) / line) ** 2
