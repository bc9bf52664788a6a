"""The time of a kernel that feeds the cube from L1 and stores its tiles from L0C: a matmul or a convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.matmul.epilogue import Epilogue
from npulab.ir.core.dtypes import FLOAT32

# The vendor's kernels give a core 128 rows, so a taller operand makes several cores wait for one tile of the other.
_ROWS_OF_ONE_CORE = 128


def operand_counts(sizes: tuple[float, ...], warm: tuple[float, ...], rows: int, columns: int) -> Columns:
    """What L2 has to do with A, with B and with whatever the epilogue reads, for a result of rows by columns."""
    shared = [min(max(reuse / _ROWS_OF_ONE_CORE - 1, 0), 1) for reuse in (columns, rows)]
    return {
        **dict(zip(("size_a", "size_b"), sizes)),
        **dict(zip(("warm_a", "warm_b"), warm)),
        **dict(zip(("shared_a", "shared_b"), shared)),
        "cold_others": sum(size * (1 - part) for size, part in zip(sizes[2:], warm[2:])),
        "read": sum(sizes),
        "reused": min(sizes[:2]) * min(shared),
    }


def epilogue_counts(epilogue: Epilogue, chip: Chip, elements: Any) -> Columns:
    """For the elements of the busiest cube core, which its share of the vector cores finishes."""
    cycles, share = epilogue.cycles(chip), elements * chip.cube_cores / chip.vector_cores
    vectors = share * (cycles > 0) * FLOAT32.itemsize / chip.vector_bytes
    return {"epilogue_cycles": share * cycles, "handed_vectors": vectors, "is_mixed": float(cycles > 0)}


def pipeline_times(c: Columns, chip: Chip, *, cube: Any, feed: Any, gm_efficiency: Any, launch_us: Any) -> Columns:
    """`cube` is how long the cube is busy, and `feed` gives MTE2's time from that of its plain loads."""
    k, clock = chip.coefficients, chip.clock_mhz
    gm_rate = chip.gm_gb_per_s * 1e3 * gm_efficiency
    l2_rate = chip.l2_read_rate * clock * k.cube_l2_efficiency
    room = chip.l2_bytes * k.cube_l2_share
    refetched = k.refetch * c["read"] * np.maximum(1 - room / np.maximum(2 * c["reused"], 1), 0)
    spilled = c["written"] * np.maximum(1 - room / (c["read"] + c["written"]), 0)
    spill_us = spilled / (gm_rate * k.spill_efficiency)
    cold_a, cold_b = (
        c[f"size_{x}"] * (1 - c[f"warm_{x}"] * np.maximum(1 - k.l2_leak * c[f"size_{x}"] / chip.l2_bytes, 0))
        for x in "ab"
    )
    misses = cold_a + cold_b + c["cold_others"] + refetched
    burst = np.minimum(misses, k.burst_mib * 2**20)
    gm_us = burst / (chip.gm_gb_per_s * 1e3) + (misses - burst) / gm_rate
    # A miss costs what global memory takes beyond a hit.
    miss_us = np.maximum(gm_us - misses / (l2_rate * c["cores"]), 0)
    mte2 = np.maximum(feed(l2_rate, miss_us), gm_us)
    mte1 = c["mte1_cycles"] / clock
    write_out = c["stored"] / (chip.l2_write_rate * clock)
    # With two buffers in L0C only the last tile's write is exposed.
    exposed = k.cube_write_exposure * write_out / np.where(c["double_l0c"], c["waves"], 1)
    stall = k.miss_stall * (cold_a * c["shared_a"] + cold_b * c["shared_b"] + refetched) / gm_rate
    busy = np.maximum(cube, mte1)
    # The first step has nothing to overlap with.
    overlapped = np.maximum(mte2, busy + stall) + np.minimum(mte2, busy) / c["l1_steps"]
    inner = np.where(c["double_buffer"], overlapped, np.maximum(mte2 + mte1 + cube, overlapped)) + exposed
    vector = (k.vector_slowdown * c["epilogue_cycles"] + k.handover_cycles * c["handed_vectors"]) / clock
    inner = np.maximum(inner, vector) + np.maximum(k.epilogue_exposure, 1 / c["waves"]) * np.minimum(inner, vector)
    # Misses and the results that L2 cannot keep share one bus.
    body = np.maximum(inner, np.maximum(write_out, spill_us + gm_us))
    busy_part = c["cores"] / chip.cube_cores
    latency = launch_us + k.mixed_start_us * c["is_mixed"] * busy_part + np.hypot(k.cube_ramp_us * busy_part, body)
    return {
        "mte2": mte2,
        "mte1": mte1,
        "cube": cube,
        "vector": vector,
        "fixpipe": np.maximum(write_out, spill_us),
        "launch": latency - body,
        "latency": latency,
        "memory_bytes": misses + spilled,
    }
