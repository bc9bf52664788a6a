"""Groups of rows, each times a weight of its own, as the experts of a mixture have them.

A core takes one tile of a group's result at a time, and sweeps k. So a group's weight is read once for each tile of
rows: from global memory the first time, and again as far as L2 has lost it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.matmul.timing import misalignment
from npulab.hw_model.templates.template import Slots, Template, aligned_slots, crossed, register_template
from npulab.hw_model.templates.work import CUBE_ROWS, accumulator_bytes, block_elements, require_counts, round_up, width
from npulab.ir.core.dtypes import BITS, FLOAT16, as_dtype
from npulab.support.errors import InputError

# The sizes of the groups are not known when the kernel is tiled, and the vendor's takes no more than 128 rows.
_ROWS, _COLUMNS, _DEPTH_BLOCKS = (16, 32, 64, 128), (16, 64, 128, 256), 4


@dataclass(frozen=True)
class GroupedMatmul:
    # Counts of rows, each with how many groups have so many. Under random routing both are expected values.
    groups: tuple[tuple[float, float], ...]
    n: int
    k: int
    dtype: Any = FLOAT16  # that the cube multiplies
    out_dtype: Any = None
    transpose_b: bool = False
    packed_b: float | None = None  # as in Matmul
    fresh_rows: bool = False  # the kernel before has just written them

    def __post_init__(self) -> None:
        require_counts(self, "n", "k")
        if not self.groups or not all(rows > 0 and count > 0 for rows, count in self.groups):
            raise InputError(
                f"GroupedMatmul: groups must pair positive counts of rows and of groups, not {self.groups}"
            )
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        object.__setattr__(self, "out_dtype", as_dtype(self.dtype if self.out_dtype is None else self.out_dtype))

    @property
    def rows(self) -> float:
        return sum(rows * count for rows, count in self.groups)

    @property
    def active(self) -> float:
        """How many groups have a row."""
        return sum(count for _, count in self.groups)

    @property
    def weight_bytes(self) -> float:
        """Of one group."""
        return self.k * self.n * (self.packed_b or width(self.dtype))

    @property
    def flops(self) -> int:
        return round(2 * self.rows * self.n * self.k)

    @property
    def read_bytes(self) -> tuple[float, ...]:
        return self.rows * self.k * width(self.dtype), self.active * self.weight_bytes

    @property
    def written_bytes(self) -> float:
        return self.rows * self.n * width(self.out_dtype)


@dataclass(frozen=True)
class GroupedTiling:
    m: int
    n: int
    cores: int | None = None

    def __post_init__(self) -> None:
        require_counts(self, "m", "n", *(() if self.cores is None else ("cores",)))

    def __str__(self) -> str:
        return f"{self.m}x{self.n} in each group"


@register_template
class GroupedMatmulTemplate(Template[GroupedMatmul, GroupedTiling]):
    name = "grouped matmul"
    kinds = ("grouped matmul", "weight-only grouped matmul")
    work_type = GroupedMatmul
    tiling_type = GroupedTiling
    weight_reads = (1,)
    noise = 0.08
    transfer_error = 0.25
    coefficients: ClassVar[Mapping[str, Effect]] = {
        "grouped_launch_us": Effect(6.0, 1, 50),
        "grouped_int8_start_us": Effect(5.0, 0.01, 100),  # for the vector cores, which rescale its results
        "grouped_gm_efficiency": Effect(0.8, 0.1, 1),
        "grouped_int8_gm_efficiency": Effect(0.85, 0.1, 1),  # those weights are stored in blocks
        "grouped_l2_efficiency": Effect(0.8, 0.1, 1),
        "grouped_cube_efficiency": Effect(0.9, 0.1, 1),
        "grouped_rescale_cycles": Effect(
            10.0, 0.1, 500
        ),  # for a vector of int8 results, that the product does not hide
        "grouped_l2_share": Effect(0.5, 0.01, 2),  # of L2: so large a weight is mostly read again for more rows
        "grouped_overlap_loss": Effect(0.2, 0.001, 1),  # of the shorter of loading and multiplying
        "grouped_misaligned_rows": Effect(1.5, 0.01, 10),  # extra load time for rows that do not start on a line
    }

    def cube_flops(self, work: GroupedMatmul, chip: Chip) -> float:
        return chip.peak_flops(work.dtype)

    def group(self, work: GroupedMatmul) -> Hashable:
        return work.n, work.k

    def candidates(self, work: GroupedMatmul, chip: Chip) -> Columns:
        return crossed({"m": _ROWS}, {"n": sorted({min(n, round_up(work.n, CUBE_ROWS)) for n in _COLUMNS})})

    def trips(self, work: GroupedMatmul, chip: Chip, t: Columns) -> Columns:
        rows, counts = np.array(work.groups).T
        tiles_m, tiles_n = np.ceil(rows / t["m"][:, None]) @ counts, np.ceil(work.n / t["n"])
        tiles = np.ceil(tiles_m * tiles_n - 1e-9)
        cores = np.minimum(tiles, t.get("cores", chip.cube_cores))
        return {"tiles_m": tiles_m, "tiles_n": tiles_n, "tiles": tiles, "cores": cores}

    def slots(self, work: GroupedMatmul, chip: Chip, t: Columns) -> Slots:
        depth = _DEPTH_BLOCKS * block_elements(work.dtype) * width(work.dtype)
        return aligned_slots(
            ("a_l1", "l1", t["m"] * depth, 2),
            ("b_l1", "l1", t["n"] * depth, 2),
            ("a_l0", "l0a", t["m"] * depth, 2),
            ("b_l0", "l0b", t["n"] * depth, 2),
            ("c", "l0c", t["m"] * t["n"] * accumulator_bytes(work.dtype), 1),
        )

    def path_bytes(self, work: GroupedMatmul, chip: Chip, t: Columns) -> Columns:
        a, b = _loaded(work, t)
        way_out = ("l0c->gm",) if "l0c->gm" in chip.paths else ("l0c->ub", "ub->gm")
        return {"gm->l1": a + b, "l1->l0a": a, "l1->l0b": b, **dict.fromkeys(way_out, work.written_bytes)}

    def counts(self, work: GroupedMatmul, chip: Chip, t: Columns, warm: tuple[float, ...]) -> Columns:
        (rows, weights), size, (a, b) = work.read_bytes, width(work.dtype), _loaded(work, t)
        busiest = np.ceil(t["tiles"] / t["cores"]) / t["tiles"]  # its share of the work
        padded = sum(round_up(height, CUBE_ROWS) * count for height, count in work.groups)
        volume = padded * round_up(work.n, CUBE_ROWS) * round_up(work.k, block_elements(work.dtype))
        pitch_b = (work.k if work.transpose_b else work.n) * size
        overflow = min((rows + work.written_bytes) / chip.l2_bytes, 1)
        is_int8 = BITS[work.dtype] <= 8
        return {
            "cube_cycles": busiest * volume / (CUBE_ROWS**2 * chip.cube_depth(work.dtype)),
            "loaded": busiest * (a + b),
            "misaligned": busiest * (a * misalignment(work.k * size, chip) + b * misalignment(pitch_b, chip)),
            "cold": rows * (overflow if work.fresh_rows else 1 - warm[0]) + weights * (1 - warm[1]),
            "spilled": work.written_bytes * overflow,
            "read_again": (t["tiles_m"] - work.active) * work.weight_bytes,
            "weight_in_l2s": work.weight_bytes / chip.l2_bytes,
            "is_int8": float(is_int8),
            "rescaled_vectors": is_int8 * work.rows * work.n * 4 / chip.vector_bytes / chip.vector_cores,
            "widened_vectors": b / chip.vector_bytes / chip.vector_cores * bool(work.packed_b),
        }

    def times(self, c: Columns, chip: Chip) -> Columns:
        k, clock = chip.coefficients, chip.clock_mhz
        memory = c["cold"] + c["spilled"] - c["read_again"] * np.expm1(-c["weight_in_l2s"] / k.grouped_l2_share)
        efficiency = np.where(c["is_int8"], k.grouped_int8_gm_efficiency, k.grouped_gm_efficiency)
        loaded = c["loaded"] + k.grouped_misaligned_rows * c["misaligned"]
        widening = k.dequantize_cycles * c["widened_vectors"] / clock
        mte2 = np.maximum(
            memory / (1e3 * chip.gm_gb_per_s * efficiency),
            loaded / (chip.l2_read_rate * clock * k.grouped_l2_efficiency),
        )
        cube = c["cube_cycles"] / (clock * k.grouped_cube_efficiency)
        rescaling = k.grouped_rescale_cycles * c["rescaled_vectors"] / clock
        feed = np.maximum(mte2, widening)
        launch = k.grouped_launch_us + k.grouped_int8_start_us * np.maximum(c["is_int8"], widening > 0)
        body = np.maximum(feed, cube) + k.grouped_overlap_loss * np.minimum(feed, cube) + rescaling
        times = {"mte2": mte2, "cube": cube, "vector": rescaling + widening, "launch": launch, "latency": launch + body}
        return times | {"memory_bytes": memory}


def _loaded(work: GroupedMatmul, t: Columns) -> tuple[Any, Any]:
    """The bytes of the rows and of the weights that go into L1."""
    return work.read_bytes[0] * t["tiles_n"], work.k * work.n * width(work.dtype) * t["tiles_m"]
