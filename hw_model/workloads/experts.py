"""The experts of a mixture as five kernels, on the rows that uniform routing gives each expert."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from npulab.hw_model.templates.grouped_matmul import GroupedMatmul
from npulab.hw_model.templates.routing import Routing
from npulab.hw_model.templates.work import CUBE_ROWS, width
from npulab.hw_model.workloads.decomposed import decomposed
from npulab.hw_model.workloads.launch import Launch, describes, logical
from npulab.ir import Node, Value
from npulab.ir.contrib.experts import EXPERTS

_DEVIATIONS = 6  # on each side of the mean, beyond which a count of rows does not occur


@describes(EXPERTS)
def experts(node: Node) -> Sequence[Launch]:
    x, chosen, _, gate, up, down, gate_scale, _, down_scale = (*node.inputs, None, None, None)[:9]
    assert x and chosen and gate and up and down
    if not (chosen.type.size and gate.type.size):
        return decomposed(node)
    (held, hidden, inner), rows = logical(gate), chosen.type.size
    tokens = x.type.size // hidden
    groups = rows_of_experts(tokens, rows // tokens, node.attrs.get("total") or held, held)
    is_packed = bool(node.attrs["block_size"])

    def product(part: str, weight: Value, scale: Value | None, n: int, k: int) -> Launch:
        packed = (weight.type.nbytes + scale.type.nbytes) / weight.type.size if scale and is_packed else None
        dtype = weight.dtype if scale and not is_packed else x.dtype
        work = GroupedMatmul(groups, n, k, dtype, x.dtype, packed_b=packed, fresh_rows=True)
        # L2 holds no stack of which only a few experts were read.
        reads = [None, weight if 2 * work.active > held else None]
        return Launch("weight-only grouped matmul" if packed else "grouped matmul", work, reads, part=part)

    def routing(part: str, read: float, written: float, source: Value | None = None) -> Launch:
        return Launch("routing", Routing(rows, read, written, x.dtype, sorts=bool(source)), [source], part=part)

    opening, closing = (
        product("GateUp", gate, gate_scale, 2 * inner, hidden),
        product("Down", down, down_scale, hidden, inner),
    )
    size = width(x.dtype)
    return [
        routing("Dispatch", x.type.nbytes, rows * hidden * width(opening.work.dtype), x),
        opening,
        routing("SwiGLU", rows * 2 * inner * size, rows * inner * width(closing.work.dtype)),
        closing,
        routing("Combine", rows * hidden * size, x.type.nbytes),
    ]


@lru_cache(maxsize=256)
def rows_of_experts(tokens: int, choices: int, total: int, held: int) -> tuple[tuple[float, float], ...]:
    """For each count of blocks of rows, the mean rows of the experts that fill so many, and how many of them do.

    Each token picks an expert with the same chance, so an expert's count of rows is binomial.
    """
    if choices >= total:
        return ((tokens * choices / total, held),)
    chance = choices / total
    reach = _DEVIATIONS * (1 + math.sqrt(tokens * chance * (1 - chance)))
    rows = np.arange(max(int(tokens * chance - reach), 1), min(int(tokens * chance + reach), tokens) + 1)
    ways = math.lgamma(tokens + 1) - np.array([math.lgamma(n + 1) + math.lgamma(tokens - n + 1) for n in rows.tolist()])
    counts = held * np.exp(ways + rows * math.log(chance) + (tokens - rows) * math.log1p(-chance))
    blocks = (rows - 1) // CUBE_ROWS - (rows[0] - 1) // CUBE_ROWS
    sums = zip(np.bincount(blocks, counts * rows).tolist(), np.bincount(blocks, counts).tolist())
    return tuple((round(all_rows / count, 6), count) for all_rows, count in sums if count > 1e-9)
