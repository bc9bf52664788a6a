"""How long a vector kernel takes."""

from __future__ import annotations

import numpy as np

from npulab.hw_model import vector_nest
from npulab.hw_model.chip import Chip
from npulab.hw_model.kernel_cost import Columns
from npulab.hw_model.work import VectorKernel


def counts(work: VectorKernel, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
    paths = vector_nest.path_bytes(work, chip, t)
    return {
        "vector": work.flops * 0.02 / t["cores"] + 25 * len(work.ops) * t["steps"],
        "moved": (paths["gm->ub"] + paths["ub->gm"]) / t["cores"] / chip.ub_rate + 100 * t["steps"],
        "cold": sum(size * (1 - part) for size, part in zip(work.read_bytes, warm)),
        "double": t["double_buffer"],
    }


def times(c: Columns, chip: Chip) -> Columns:
    k = chip.coefficients
    vector = c["vector"] / chip.clock_mhz
    load = c["moved"] / chip.clock_mhz + c["cold"] / chip.gm_gb_per_s / 1e3 / k.vector_gm_efficiency
    total = k.vector_launch_us + np.maximum(vector, load) + (1 - c["double"]) * np.minimum(vector, load)
    return {"mte2": load, "vector": vector, "launch": k.vector_launch_us, "latency": total, "memory_bytes": c["cold"]}
