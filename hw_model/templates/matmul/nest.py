"""The matmul loop nest: candidate tilings, their slots and their bytes. These are exact, and nothing is fitted."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.matmul.work import Matmul, MatmulTiling
from npulab.hw_model.templates.template import Slots, Template, aligned_slots, crossed, joined, select, table
from npulab.hw_model.templates.work import CUBE_ROWS, accumulator_bytes, round_up, width
from npulab.support.errors import InputError

# The ladders are the same on every chip, so a larger buffer only ever adds candidates.
_EXTENTS = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256, 384, 512)
# These serve to fill the cores evenly, which needs no help along an axis of many tiles.
_FINE_EXTENTS, _MANY_TILES = (48, 80, 96, 112), 32
_L0_BLOCKS = (1, 2, 4, 8, 16, 32)
# L0 steps in one step of L1, double buffering, and double buffering in L0C.
_PIPELINES = ((1, 0, 0), *((steps, 1, double_l0c) for steps in (1, 2, 4) for double_l0c in (0, 1)))


class MatmulNest(Template[Matmul, MatmulTiling]):
    work_type = Matmul
    tiling_type = MatmulTiling

    def candidates(self, work: Matmul, chip: Chip) -> Columns:
        t = crossed({"m": extents(work.m)}, {"n": extents(work.n)}, _depths(work))
        # Most overfill L0, and are dropped before anything else is worked out. The smallest names the cause.
        depth = t["k_l0"] * width(work.dtype)
        fits = (t["m"] * depth <= chip.l0a_bytes) & (t["n"] * depth <= chip.l0b_bytes)
        fits &= t["m"] * t["n"] * accumulator_bytes(work.dtype) <= chip.l0c_bytes
        fits[0] = True
        t = select(t, fits)
        t |= dict.fromkeys(("split_k", "keep_a", "keep_b"), np.ones_like(t["m"]))
        # Only a pipeline that is deep already can gain from the other forms.
        deep = select(t, (t["double_buffer"] > 0) & (t["k_l1"] >= np.minimum(4 * t["k_l0"], work.k)))
        return joined(t, *_variants(work, chip, deep))

    def columns_of(self, work: Matmul, tiling: MatmulTiling) -> Columns:
        steps = {"m": CUBE_ROWS, "n": CUBE_ROWS, "k_l0": work.k_block, "k_l1": tiling.k_l0}
        for name, step in steps.items():
            if getattr(tiling, name) % step:
                raise InputError(f"the tiling's {name} must be a multiple of {step}, not {getattr(tiling, name)}")
        if (pieces := _pieces(np.ceil(work.k / tiling.k_l1), tiling.split_k)) != tiling.split_k:
            raise InputError(f"steps of {tiling.k_l1} cut k = {work.k} into {pieces:.0f} runs, not {tiling.split_k}")
        return super().columns_of(work, tiling)

    def tails(self, work: Matmul, tiling: MatmulTiling) -> tuple[int, ...]:
        return work.m % tiling.m, work.n % tiling.n, work.k % tiling.k_l0

    def trips(self, work: Matmul, chip: Chip, t: Columns) -> Columns:
        """`waves` counts the tiles of the busiest core, and the steps are those of its longest tile."""
        tiles_m, tiles_n = np.ceil(work.m / t["m"]), np.ceil(work.n / t["n"])
        # How often each part of A is loaded, and each part of B.
        loads_a, loads_b = np.ceil(tiles_n / t["keep_a"]), np.ceil(tiles_m / t["keep_b"])
        runs = work.batch * loads_a * loads_b * t["split_k"]
        cores = np.minimum(runs, t.get("cores", chip.cube_cores))
        l1_steps = np.ceil(np.ceil(work.k / t["k_l1"]) / t["split_k"])
        depth = np.minimum(l1_steps * t["k_l1"], work.k)
        run = np.minimum(t["keep_a"], tiles_n) * np.minimum(t["keep_b"], tiles_m)
        return {
            "tiles_m": tiles_m,
            "tiles_n": tiles_n,
            "loads_a": loads_a,
            "loads_b": loads_b,
            "tiles": work.batch * tiles_m * tiles_n * t["split_k"],
            "cores": cores,
            "waves": np.ceil(runs / cores) * run,
            "depth": depth,
            "l1_steps": l1_steps,
            "l0_steps": np.ceil(depth / t["k_l0"]),
        }

    def slots(self, work: Matmul, chip: Chip, t: Columns) -> Slots:
        """A second copy exists only where a core would use it."""
        size, out, wide = width(work.dtype), width(work.out_dtype), accumulator_bytes(work.dtype)
        l1_copies = 1 + t["double_buffer"] * (t["waves"] * t["l1_steps"] > 1)
        l0_copies = 1 + t["double_buffer"] * (t["waves"] * t["l0_steps"] > 1)
        is_split = t["split_k"] > 1

        def in_l1(name: str, extent: Any, is_kept: Any) -> tuple[str, str, Any, Any]:
            depth = np.where(is_kept, t["l1_steps"] * t["k_l1"], t["k_l1"])
            return name, "l1", extent * depth * size, np.where(is_kept, 1, l1_copies)

        wanted = [
            in_l1("a_l1", t["m"], t["keep_a"] > 1),
            in_l1("b_l1", t["n"], t["keep_b"] > 1),
            ("a_l0", "l0a", t["m"] * t["k_l0"] * size, l0_copies),
            ("b_l0", "l0b", t["n"] * t["k_l0"] * size, l0_copies),
            ("c", "l0c", t["m"] * t["n"] * wide, 1 + t["double_l0c"] * (t["waves"] > 1)),
        ]
        if work.bias:
            wanted.append(("bias", "l1", t["n"] * out, 1))
        if "l0c->gm" not in chip.paths:
            wanted.append(("c_ub", "ub", t["m"] * t["n"] * np.where(is_split, wide, out), 1))
        if work.packed_b:
            wanted.append(("b_ub", "ub", CUBE_ROWS * t["n"] * (work.packed_b + size), 2))
        if np.any(is_split):
            wanted += [(name, "ub", CUBE_ROWS * t["n"] * wide * is_split, 1) for name in ("piece", "sum")]
        return aligned_slots(*wanted, *work.epilogue.slots(chip, t["n"]))

    def path_bytes(self, work: Matmul, chip: Chip, t: Columns) -> Columns:
        a, b = (work.batch * extent * work.k * width(work.dtype) for extent in (work.m, work.n))
        bias = t["tiles_m"] * (work.batch * work.n * width(work.out_dtype) * work.bias)
        paths = Counter({"gm->l1": a * t["loads_a"] + bias, "l1->l0a": a * t["tiles_n"], "l1->l0b": b * t["tiles_m"]})
        if not work.packed_b:
            paths.update({"gm->l1": b * t["loads_b"]})
        elif "ub->l1" in chip.paths:
            paths.update({"gm->ub": b / width(work.dtype) * work.packed_b * t["loads_b"], "ub->l1": b * t["loads_b"]})
        else:  # it is widened once, and the two units meet in L2
            stored = work.read_bytes[1]
            paths.update({"gm->ub": stored, "ub->gm": stored / work.packed_b * width(work.dtype)})
            paths.update({"gm->l1": b * t["loads_b"]})
        if t["split_k"] == 1:
            paths.update(work.epilogue.way_out(chip, work.accumulated_bytes, work.written_bytes))
        else:
            pieces = work.accumulated_bytes * t["split_k"]
            paths.update(dict.fromkeys(("l0c->gm",) if "l0c->gm" in chip.paths else ("l0c->ub", "ub->gm"), pieces))
            paths.update({"gm->ub": pieces + sum(work.epilogue.read_bytes), "ub->gm": work.written_bytes})
        return dict(paths)


def extents(size: int) -> list[int]:
    """The sides of a tile to try along an axis of a cube kernel's result."""
    useful = (extent for extent in _EXTENTS if extent not in _FINE_EXTENTS or size <= _MANY_TILES * extent)
    return sorted({min(extent, round_up(size, CUBE_ROWS)) for extent in useful})


def _depths(work: Matmul) -> Columns:
    block = work.k_block
    shallow = {min(blocks * block, round_up(work.k, block)) for blocks in _L0_BLOCKS}
    rows = ((min(l0 * steps, round_up(work.k, l0)), l0, *doubling) for l0 in shallow for steps, *doubling in _PIPELINES)
    return table("k_l1 k_l0 double_buffer double_l0c", rows)


def _variants(work: Matmul, chip: Chip, t: Columns) -> list[Columns]:
    """Too few tiles are split until they fill the cores. Of many, each core takes one run."""
    tiles_m, tiles_n = np.ceil(work.m / t["m"]), np.ceil(work.n / t["n"])
    spare = np.maximum(chip.cube_cores // (work.batch * tiles_m * tiles_n), 1)
    choices = {"split_k": _pieces(np.ceil(work.k / t["k_l1"]), spare)}
    for name, extent, panels, along in (("keep_a", t["m"], tiles_m, tiles_n), ("keep_b", t["n"], tiles_n, tiles_m)):
        run = np.ceil(along / np.maximum(chip.cube_cores // (work.batch * panels), 1))
        choices[name] = np.where(extent * work.k * width(work.dtype) < chip.l1_bytes, run, 1)
    return [select(t | {name: counts}, counts > 1) for name, counts in choices.items()]


def _pieces(steps: Any, wanted: Any) -> Any:
    """Into how many runs the steps fall, so that none is empty."""
    return np.ceil(steps / np.ceil(steps / wanted))
