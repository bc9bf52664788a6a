"""The matmul loop nest: candidate tilings, their slots and their bytes. These are exact, and nothing is fitted."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from npulab.hw_model.target.chip import ALIGNMENT, Chip
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.work import CUBE_ROWS, Matmul, MatmulTiling, round_up, width
from npulab.ir import Array
from npulab.support.errors import InputError

# The ladders are the same on every chip, so a larger buffer only ever adds candidates.
_EXTENTS = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256, 384, 512)
# These serve to fill the cores evenly, which needs no help along an axis of many tiles.
_FINE_EXTENTS, _MANY_TILES = (48, 80, 96, 112), 32
_L0_BLOCKS = (1, 2, 4, 8, 16, 32)
# L0 steps in one step of L1, double buffering, and double buffering in L0C.
_PIPELINES = ((1, 0, 0), *((steps, 1, double_l0c) for steps in (1, 2, 4) for double_l0c in (0, 1)))


def candidates(work: Matmul) -> Columns:
    rows, columns, depths = _extents(work.m), _extents(work.n), _depths(work)
    return {
        "m": np.repeat(rows, len(columns) * len(depths)),
        "n": np.tile(np.repeat(columns, len(depths)), len(rows)),
    } | dict(zip(("k_l1", "k_l0", "double_buffer", "double_l0c"), np.tile(depths.T, len(rows) * len(columns))))


def _extents(size: int) -> Array:
    useful = (extent for extent in _EXTENTS if extent not in _FINE_EXTENTS or size <= _MANY_TILES * extent)
    return np.array(sorted({min(extent, round_up(size, CUBE_ROWS)) for extent in useful}), float)


def _depths(work: Matmul) -> Array:
    block = work.k_block
    shallow = {min(blocks * block, round_up(work.k, block)) for blocks in _L0_BLOCKS}
    found = {
        (min(l0 * steps, round_up(work.k, l0)), l0, *doubling) for l0 in shallow for steps, *doubling in _PIPELINES
    }
    return np.array(sorted(found), float)


def columns_of(work: Matmul, tiling: MatmulTiling) -> Columns:
    steps = {"m": CUBE_ROWS, "n": CUBE_ROWS, "k_l0": work.k_block, "k_l1": tiling.k_l0}
    for name, step in steps.items():
        if getattr(tiling, name) % step:
            raise InputError(f"the tiling's {name} must be a multiple of {step}, not {getattr(tiling, name)}")
    return {name: np.array([item], float) for name, item in asdict(tiling).items() if item is not None}


def tiling_of(row: Columns) -> MatmulTiling:
    m, n, k_l1, k_l0, cores = (int(row[name]) for name in ("m", "n", "k_l1", "k_l0", "cores"))
    return MatmulTiling(m, n, k_l1, k_l0, cores, bool(row["double_buffer"]), bool(row["double_l0c"]))


def tails(work: Matmul, tiling: MatmulTiling) -> tuple[int, ...]:
    return work.m % tiling.m, work.n % tiling.n, work.k % tiling.k_l0


def all_cores(chip: Chip) -> int:
    return chip.cube_cores


def trips(work: Matmul, chip: Chip, t: Columns) -> Columns:
    """How often each loop runs."""
    tiles_m, tiles_n = np.ceil(work.m / t["m"]), np.ceil(work.n / t["n"])
    tiles = work.batch * tiles_m * tiles_n
    cores = np.minimum(tiles, t.get("cores", chip.cube_cores))
    return {
        "tiles_m": tiles_m,
        "tiles_n": tiles_n,
        "tiles": tiles,
        "cores": cores,
        "waves": np.ceil(tiles / cores),
        "l1_steps": np.ceil(work.k / t["k_l1"]),
        "l0_steps": np.ceil(work.k / t["k_l0"]),
    }


def slots(work: Matmul, chip: Chip, t: Columns) -> list[tuple[str, str, Columns]]:
    """Each slot's name, buffer, size and copies. A second copy exists only where a core would use it."""
    size, out = width(work.dtype), width(work.out_dtype)
    l1_copies = 1 + t["double_buffer"] * (t["waves"] * t["l1_steps"] > 1)
    l0_copies = 1 + t["double_buffer"] * (t["waves"] * t["l0_steps"] > 1)
    wanted = [
        ("a_l1", "l1", t["m"] * t["k_l1"] * size, l1_copies),
        ("b_l1", "l1", t["n"] * t["k_l1"] * size, l1_copies),
        ("a_l0", "l0a", t["m"] * t["k_l0"] * size, l0_copies),
        ("b_l0", "l0b", t["n"] * t["k_l0"] * size, l0_copies),
        ("c", "l0c", t["m"] * t["n"] * work.accumulator_bytes, 1 + t["double_l0c"] * (t["waves"] > 1)),
    ]
    if work.bias:
        wanted.append(("bias", "l1", t["n"] * out, 1))
    if "l0c->gm" not in chip.paths:
        wanted.append(("c_ub", "ub", t["m"] * t["n"] * out, 1))
    return [
        (name, buffer, {"nbytes": np.ceil(nbytes / ALIGNMENT[buffer]) * ALIGNMENT[buffer], "copies": copies})
        for name, buffer, nbytes, copies in wanted
    ]


def path_bytes(work: Matmul, chip: Chip, t: Columns) -> Columns:
    a = t["tiles_n"] * (work.batch * work.m * work.k * width(work.dtype))
    b = t["tiles_m"] * (work.batch * work.n * work.k * width(work.dtype))
    bias = t["tiles_m"] * (work.batch * work.n * width(work.out_dtype) * work.bias)
    way_out = ("l0c->gm",) if "l0c->gm" in chip.paths else ("l0c->ub", "ub->gm")
    inward = {"gm->l1": a / work.unfold + b + bias, "l1->l0a": a, "l1->l0b": b}
    return inward | dict.fromkeys(way_out, work.written_bytes)
