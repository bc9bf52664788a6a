"""The vector kernels around a mixture's matmuls: sorting rows by expert, the activation, and summing them by token."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.collective import Untiled
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import Template, register_template


@dataclass(frozen=True)
class Routing:
    """A pass over a row for each choice of each token. Shapes are fixed, so rows of experts elsewhere count too."""

    rows: int
    read: float  # bytes
    written_bytes: float
    dtype: Any
    sorts: bool = False

    @property
    def flops(self) -> int:
        return int(self.read // self.dtype.itemsize)

    @property
    def read_bytes(self) -> tuple[float, ...]:
        return (self.read,)


@register_template
class RoutingTemplate(Template[Routing, Untiled]):
    name = "routing"
    work_type = Routing
    tiling_type = Untiled
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "routing_launch_us": Effect(6.0, 1, 100),
        "routing_sort_cycles": Effect(5.0, 0.01, 500),  # for each row, which no other core shares
        "routing_l2_efficiency": Effect(0.6, 0.05, 1),
        "routing_gm_efficiency": Effect(0.8, 0.1, 1),
    }

    def all_cores(self, chip: Chip) -> int:
        return chip.vector_cores

    def candidates(self, work: Routing, chip: Chip) -> Columns:
        return {"cores": np.array([chip.vector_cores], float)}

    def trips(self, work: Routing, chip: Chip, t: Columns) -> Columns:
        rows = np.array([work.rows], float)
        return {"tiles": rows, "cores": np.minimum(rows, t.get("cores", chip.vector_cores))}

    def path_bytes(self, work: Routing, chip: Chip, t: Columns) -> Columns:
        return {"gm->ub": work.read, "ub->gm": work.written_bytes}

    def counts(self, work: Routing, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        """It reads what the kernel before has written, and L2 keeps that as far as it fits."""
        moved = work.read + work.written_bytes
        return {
            "sorted": work.rows * work.sorts,
            "moved": moved * np.ceil(work.rows / t["cores"]) / work.rows,
            "missed": moved * min(moved / chip.l2_bytes, 1),
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        k, clock = chip.coefficients, chip.clock_mhz
        mte2 = np.maximum(
            c["moved"] / (chip.ub_rate * clock * k.routing_l2_efficiency),
            c["missed"] / (1e3 * chip.gm_gb_per_s * k.routing_gm_efficiency),
        )
        vector = k.routing_sort_cycles * c["sorted"] / clock
        latency = k.routing_launch_us + vector + mte2
        return {
            "mte2": mte2,
            "vector": vector,
            "launch": k.routing_launch_us,
            "latency": latency,
            "memory_bytes": c["missed"],
        }
