"""How long a matmul takes."""

from __future__ import annotations

import numpy as np

from npulab.hw_model import matmul_nest
from npulab.hw_model.chip import Chip
from npulab.hw_model.kernel_cost import Columns
from npulab.hw_model.work import Matmul


def counts(work: Matmul, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
    paths = matmul_nest.path_bytes(work, chip, t)
    return {
        "cube": t["waves"] * t["m"] * t["n"] * t["l0_steps"] * t["k_l0"] / 256 / chip.cube_depth(work.dtype),
        "loaded": paths["gm->l1"] / t["cores"],
        "cold": sum(size * (1 - part) for size, part in zip(work.read_bytes, warm)),
        "steps": t["waves"] * (t["l0_steps"] * 10 + t["l1_steps"] * 50),
        "double": t["double_buffer"],
    }


def times(c: Columns, chip: Chip) -> Columns:
    k = chip.coefficients
    cube = (c["cube"] / k.cube_efficiency + c["steps"]) / chip.clock_mhz
    load = c["loaded"] / chip.l2_read_rate / chip.clock_mhz + c["cold"] / chip.gm_gb_per_s / 1e3 / k.cube_gm_efficiency
    total = k.cube_launch_us + np.maximum(cube, load) + (1 - c["double"]) * np.minimum(cube, load)
    return {"mte2": load, "cube": cube, "launch": k.cube_launch_us, "latency": total, "memory_bytes": c["cold"]}
