"""The experts of a mixture, as the one op that vendors make of them."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.build.defining import define_decomposed
from npulab.ir.contrib.linear import Rows
from npulab.ir.contrib.parts import cast, wide
from npulab.ir.core.dtypes import INDICES, INT64, REALS
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import common_dtype, require, require_same

EXPERTS = "npulab.llm.Experts"


def experts(
    b: Emitter,
    x: Value,
    chosen: Value,
    shares: Value,
    gate: Value,
    up: Value,
    down: Value,
    gate_scale: Value | None = None,
    up_scale: Value | None = None,
    down_scale: Value | None = None,
    first: Value | None = None,
    *,
    block_size: int = 0,
    total: int = 0,
) -> Value:
    """For each token, the sum over its chosen experts of `share * (Swish(x @ gate) * (x @ up)) @ down`.

    `x` is (..., hidden), and `chosen` and `shares` are (..., choices). `gate` and `up` are (experts, hidden, inner),
    and `down` is (experts, inner, hidden). The scales of int8 weights are (experts, 1, outputs), and the rows that they
    multiply are quantized too. With a `block_size` they are (experts, blocks, outputs), and the rows stay as they are.

    A device may hold only some of a `total` of experts, from the one numbered `first` on. The others then add nothing.

    So that every shape is known, the body gives each token to each expert and keeps the chosen results. A chip
    computes only those, so the op's price is not that of its body.
    """
    require(gate.rank == down.rank == 3, f"it takes stacks of matrices, not {gate.type} and {down.type}")
    require(x.rank != 0, "it does not take a scalar")
    assert gate.shape is not None
    count, hidden, inner = gate.shape
    common_dtype(x, among=REALS)
    common_dtype(chosen, among=INDICES)
    require_same(up, gate.shape)
    require_same(down, (count, inner, hidden))
    require_same(chosen, x.shape and (*x.shape[:-1], None))
    require_same(shares, chosen.shape)
    require(bool(first) == bool(total), "first and total go together")
    require(not total or not isinstance(count, int) or total >= count, f"it holds {count} of only {total} experts")

    tokens, chosen, shares = (b.op("Flatten", each, axis=-1) for each in (x, chosen, shares))
    rows = Rows(b, tokens, "tokens")
    opened = b.op("Swish", rows.times("gate", gate, gate_scale, block_size))
    gated = b.op("Mul", opened, rows.times("up", up, up_scale, block_size))
    results = Rows(b, gated, "gated").times("down", down, down_scale, block_size)
    by_token = b.op("Transpose", results, perm=(1, 0, 2))
    places = held = b.op("Unsqueeze", cast(b, chosen, INT64), [-1])
    if first:
        places = b.op("Sub", b.op("Mod", places, total), first)
        held = b.op("Mod", places, b.op("Shape", gate, end=1))
    picked = wide(b, b.op("GatherND", by_token, held, batch_dims=1))
    if first:
        picked = b.op("Where", b.op("Equal", places, held), picked, 0.0)
    weighted = b.op("Mul", picked, b.op("Unsqueeze", cast(b, shares, picked.dtype), [-1]))
    summed = cast(b, b.op("ReduceSum", weighted, [1], keepdims=0), x.dtype)
    return b.add("Reshape", [summed, b.op("Shape", x)], {"allowzero": 1}).output


define_decomposed(EXPERTS, experts)
