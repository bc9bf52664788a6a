"""How long a matmul takes. `counts` is free of coefficients, so that a fit need only call `times` again."""

from __future__ import annotations

import math

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.work import CUBE_ROWS, Matmul, round_up, width
from npulab.ir.core.dtypes import BITS

# The vendor's kernels give a core 128 rows, so a taller operand makes several cores wait for one tile of the other.
_ROWS_OF_ONE_CORE = 128
_ALIASING_BYTES = 32 * 1024
_BURST_CYCLES = 0.25
_THIN_COLUMNS = 1024


def counts(work: Matmul, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
    """What the busiest core does, and what the whole kernel asks of global memory."""
    size = width(work.dtype)
    m, n, k = round_up(work.m, CUBE_ROWS), round_up(work.n, CUBE_ROWS), round_up(work.k, work.k_block)
    # Its first tile is a whole one, and the others are of the average size.
    rows, columns, later = m / t["tiles_m"], n / t["tiles_n"], t["waves"] - 1
    first_rows, first_columns = np.minimum(t["m"], m), np.minimum(t["n"], n)
    area = first_rows * first_columns + later * rows * columns
    all_rows, all_columns = first_rows + later * rows, first_columns + later * columns
    a, b = all_rows * (work.m / m * work.k * size / work.unfold), all_columns * (work.n / n * work.k * size)
    pitch_a, pitch_b = (work.m if work.transpose_a else work.k) * size, (work.k if work.transpose_b else work.n) * size
    # Each row in memory is a burst of its own, unless the operand is stored in blocks.
    bursts_a = t["waves"] * work.k if work.transpose_a else all_rows * (work.m / m) * t["l1_steps"]
    bursts_b = all_columns * (work.n / n) * t["l1_steps"] if work.transpose_b else t["waves"] * work.k
    operands = [(a, pitch_a, bursts_a)] * (not work.blocked_a) + [(b, pitch_b, bursts_b)] * (not work.blocked_b)
    shared = [min(max(reuse / _ROWS_OF_ONE_CORE - 1, 0), 1) for reuse in (work.n, work.m)]
    return {
        "cores": t["cores"],
        "cube_cycles": area * k / (CUBE_ROWS**2 * chip.cube_depth(work.dtype)),
        "is_int8": float(BITS[work.dtype] <= 8),
        "l0_steps": t["waves"] * t["l0_steps"],
        "l1_steps": t["waves"] * t["l1_steps"],
        "waves": t["waves"],
        "mte1_cycles": k * size * (all_rows / chip.l0a_rate + all_columns / chip.l0b_rate),
        "loaded": a + b,
        "bursts": sum(bursts for _, _, bursts in operands),
        "misaligned": sum(nbytes * _misalignment(pitch, chip) for nbytes, pitch, _ in operands),
        "aliased": sum(nbytes for nbytes, pitch, _ in operands if pitch % _ALIASING_BYTES == 0),
        "thin_depth": work.k * min(work.n / _THIN_COLUMNS, 1) * (work.m < CUBE_ROWS and not work.blocked_b),
        "stored": area * (work.m / m) * (work.n / n) * width(work.out_dtype),
        **dict(zip(("size_a", "size_b"), work.read_bytes)),
        **dict(zip(("warm_a", "warm_b"), warm)),
        **dict(zip(("shared_a", "shared_b"), shared)),
        "read": sum(work.read_bytes),
        "reused": min(work.read_bytes) / work.batch * min(shared),
        "written": work.written_bytes,
        "double_buffer": t["double_buffer"],
        "double_l0c": t["double_l0c"],
    }


def _misalignment(pitch: float, chip: Chip) -> float:
    """The part of the rows that start in the middle of a line. Rows within one line lie together anyway."""
    line = chip.gm_line_bytes
    return 0.0 if pitch <= line else (1 - math.gcd(int(pitch), line) / line) ** 2


def times(c: Columns, chip: Chip) -> Columns:
    """Microseconds for each pipe and in all."""
    k, clock = chip.coefficients, chip.clock_mhz
    gm_rate = chip.gm_gb_per_s * 1e3 * k.cube_gm_efficiency
    l2_rate = chip.l2_read_rate * clock * k.cube_l2_efficiency
    room = chip.l2_bytes * k.cube_l2_share
    refetched = k.refetch * c["read"] * np.maximum(1 - room / np.maximum(2 * c["reused"], 1), 0)
    spilled = c["written"] * np.maximum(1 - room / (c["read"] + c["written"]), 0)
    cold_a, cold_b = (
        c[f"size_{x}"] * (1 - c[f"warm_{x}"] * np.maximum(1 - k.l2_leak * c[f"size_{x}"] / chip.l2_bytes, 0))
        for x in "ab"
    )
    misses = cold_a + cold_b + refetched
    burst = np.minimum(misses, k.burst_mib * 2**20)
    gm_us = burst / (chip.gm_gb_per_s * 1e3) + (misses - burst) / gm_rate
    # A miss costs what global memory takes beyond a hit.
    miss_us = np.maximum(gm_us - misses / (l2_rate * c["cores"]), 0)
    loaded = c["loaded"] + k.misaligned_rows * c["misaligned"] + k.aliased_rows * c["aliased"]
    issue = k.l1_copy_cycles * c["l1_steps"] + _BURST_CYCLES * c["bursts"]
    mte2 = np.maximum(loaded / l2_rate + miss_us + issue / clock, k.thin_depth_cycles * c["thin_depth"] / clock)
    mte1 = c["mte1_cycles"] / clock
    efficiency = k.cube_efficiency * k.int8_efficiency ** c["is_int8"]
    cube = (c["cube_cycles"] / efficiency + k.cube_step_cycles * c["l0_steps"]) / clock
    fixpipe = np.maximum(c["stored"] / (chip.l2_write_rate * clock), spilled / gm_rate + gm_us * (spilled > 0))
    write_out = c["stored"] / (chip.l2_write_rate * clock)
    # With two buffers in L0C only the last tile's write is exposed.
    exposed = k.cube_write_exposure * write_out / np.where(c["double_l0c"], c["waves"], 1)
    stall = k.miss_stall * (cold_a * c["shared_a"] + cold_b * c["shared_b"] + refetched) / gm_rate
    busy = np.maximum(cube, mte1)
    # The first step has nothing to overlap with.
    overlapped = np.maximum(mte2, busy + stall) + np.minimum(mte2, busy) / c["l1_steps"]
    inner = np.where(c["double_buffer"], overlapped, np.maximum(mte2 + mte1 + cube, overlapped))
    ramp = k.cube_ramp_us * c["cores"] / chip.cube_cores
    body = np.maximum(inner + exposed, fixpipe)
    latency = k.cube_launch_us + np.hypot(ramp, body)
    return {
        "mte2": mte2,
        "mte1": mte1,
        "cube": cube,
        "fixpipe": fixpipe,
        "launch": latency - body,
        "latency": latency,
        "memory_bytes": misses + spilled,
    }
