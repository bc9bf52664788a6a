"""The attention loop nest: candidate tilings, their slots and their bytes. Nothing here is fitted."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.attention.work import Attention, AttentionTiling
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.template import Slots, Template, aligned_slots, crossed, joined, select, table
from npulab.hw_model.templates.work import CUBE_ROWS, accumulator_bytes, round_up, width
from npulab.support.errors import InputError

# The ladders are the same on every chip, so a larger buffer only ever adds candidates.
_ROWS = (16, 32, 64, 96, 128, 256)
_KEYS = (16, 32, 64, 128, 256, 512)


class AttentionNest(Template[Attention, AttentionTiling]):
    work_type = Attention
    tiling_type = AttentionTiling

    def candidates(self, work: Attention, chip: Chip) -> Columns:
        """Where a head has too few queries to fill a block of the cube, heads that share their keys are stacked."""
        stacks = [count for count in range(1, min(work.sharing, max(_ROWS)) + 1) if work.sharing % count == 0]
        rows = [(1, min(count, work.queries)) for count in _ROWS]
        rows += [(count, work.queries) for count in stacks if work.queries < CUBE_ROWS]
        keys = table("keys", (min(count, round_up(work.keys, CUBE_ROWS)) for count in _KEYS))
        t = crossed(table("heads queries", rows), keys, {"double_buffer": [1, 0]}, {"split_keys": [1]})
        if work.queries >= CUBE_ROWS:
            return t
        spare = np.maximum(chip.cube_cores // (work.batch * work.heads / t["heads"]), 1)
        steps = np.ceil(work.seen_keys / t["keys"])
        split = np.ceil(steps / np.ceil(steps / spare))
        return joined(t, select(t | {"split_keys": split}, split > 1))

    def columns_of(self, work: Attention, tiling: AttentionTiling) -> Columns:
        if work.sharing % tiling.heads:
            raise InputError(f"the tiling's heads must divide the {work.sharing} that share their keys")
        if tiling.keys % CUBE_ROWS:
            raise InputError(f"the tiling's keys must be a multiple of {CUBE_ROWS}, not {tiling.keys}")
        if tiling.queries > work.queries or (tiling.queries < work.queries and tiling.heads * tiling.split_keys > 1):
            raise InputError(
                f"a tile has at most the {work.queries} queries, and all if it stacks heads or splits keys"
            )
        steps = np.ceil(work.seen_keys / tiling.keys)
        if (runs := np.ceil(steps / np.ceil(steps / tiling.split_keys))) != tiling.split_keys:
            raise InputError(f"steps of {tiling.keys} cut the keys into {runs:.0f} runs, not {tiling.split_keys}")
        return super().columns_of(work, tiling)

    def tails(self, work: Attention, tiling: AttentionTiling) -> tuple[int, ...]:
        return work.queries % tiling.queries, work.keys % tiling.keys

    def trips(self, work: Attention, chip: Chip, t: Columns) -> Columns:
        """`waves` counts the tiles of the busiest core. `steps` and the sums over steps are for the whole kernel."""
        stacks, blocks = work.batch * work.heads / t["heads"], np.ceil(work.queries / t["queries"])
        tiles = stacks * blocks * t["split_keys"]
        cores = np.minimum(tiles, t.get("cores", chip.cube_cores))
        cuts = list(zip(t["queries"].tolist(), t["keys"].tolist()))
        sums = {cut: _swept(work, *cut) for cut in set(cuts)}
        steps, loaded_keys, row_steps, scores = np.array([sums[cut] for cut in cuts], float).T * stacks
        return {
            "tiles": tiles,
            "cores": cores,
            "waves": np.ceil(tiles / cores),
            "steps": steps,
            "loaded_keys": loaded_keys,
            "row_steps": row_steps * t["heads"],
            "scores": scores * t["heads"],
        }

    def slots(self, work: Attention, chip: Chip, t: Columns) -> Slots:
        """The two products take turns in L0. A mask passes through the slot of the narrowed weights."""
        size, wide = width(work.dtype), accumulator_bytes(work.dtype)
        narrow = size * (size < wide)
        rows, keys = round_up(t["heads"] * t["queries"], CUBE_ROWS), t["keys"]
        head, value = round_up(work.head_size, CUBE_ROWS), round_up(work.value_size, CUBE_ROWS)
        copies = 1 + t["double_buffer"] * (t["steps"] > t["cores"])
        return aligned_slots(
            ("q_l1", "l1", rows * head * size, 1),
            ("k_l1", "l1", keys * head * size, copies),
            ("v_l1", "l1", keys * value * size, copies),
            ("p_l1", "l1", rows * keys * size, 1),
            ("a_l0", "l0a", rows * np.maximum(head, keys) * size, 1),
            ("b_l0", "l0b", keys * max(head, value) * size, 1),
            ("c", "l0c", rows * np.maximum(keys, value) * wide, 1),
            ("scores", "ub", rows * np.maximum(keys, value) * wide, 1),
            ("weights", "ub", rows * np.maximum(keys * max(work.mask_width, narrow), value * narrow), 1),
            ("bias", "ub", rows * keys * wide * (1 < work.mask_width < wide), 1),  # a mask of narrow floats, widened
            ("result", "ub", rows * value * wide, 1),
            *((name, "ub", rows * wide, 1) for name in ("maxima", "sums", "largest", "shift", "decay")),
        )

    def path_bytes(self, work: Attention, chip: Chip, t: Columns) -> Columns:
        size, wide, rows = width(work.dtype), accumulator_bytes(work.dtype), work.batch * work.heads * work.queries
        keys = t["loaded_keys"] * (work.head_size + work.value_size) * size
        products, weights = (t["scores"] + t["row_steps"] * work.value_size) * wide, t["scores"] * size
        pieces = rows * (work.value_size + 2) * wide * t["split_keys"] * (t["split_keys"] > 1)
        paths = Counter(
            {
                "gm->l1": work.read_bytes[0] * t["split_keys"] + keys,
                "l1->l0a": t["row_steps"] * work.head_size * size + weights,
                "l1->l0b": keys,
                "gm->ub": t["scores"] * work.mask_width + pieces,
                "ub->gm": work.written_bytes + pieces,
            }
        )
        paths.update(dict.fromkeys(("l0c->ub",) if "l0c->ub" in chip.paths else ("l0c->gm", "gm->ub"), products))
        paths.update(dict.fromkeys(("ub->l1",) if "ub->l1" in chip.paths else ("ub->gm", "gm->l1"), weights))
        return dict(paths)


def _swept(work: Attention, queries: float, keys: float) -> tuple[Any, ...]:
    """Over the tiles of one head: the steps, the keys that they load, the rows of each step, and the scores."""
    starts = np.arange(0, work.queries, queries)
    rows = np.minimum(queries, work.queries - starts)
    visible = np.clip(starts + rows + (work.keys if work.diagonal is None else work.diagonal), 1, work.keys)
    steps = np.ceil(visible / keys)
    loaded = np.minimum(steps * keys, work.keys)
    return steps.sum(), loaded.sum(), steps @ rows, loaded @ rows
