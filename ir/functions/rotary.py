"""ONNX's RotaryEmbedding."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import rank_of
from npulab.ir.contrib.parts import fixed_size, listed, size
from npulab.ir.contrib.rotary import pairs_in, turned
from npulab.ir.core.dtypes import REALS
from npulab.ir.core.graph import Value
from npulab.ir.functions.defining import standard
from npulab.ir.ops.rules import common_dtype, require, require_same


@standard("RotaryEmbedding")
def rotary_embedding(
    b: Emitter,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    """`x` is (batch, head, token, feature) or (batch, token, hidden).

    The waves are (batch, token, pair), or (position, pair) if there are `position_ids`.
    """
    common_dtype(x, cos_cache, sin_cache, among=REALS)
    require(rank_of(x) in (3, 4), f"it takes sequences or heads, not {x.type}")
    require(rotary_embedding_dim >= 0 and rotary_embedding_dim % 2 == 0, "rotary_embedding_dim must be even")
    heads = x if x.rank == 4 else _by_head(b, x, num_heads or 0)
    features = fixed_size(heads, 3)
    width = rotary_embedding_dim or features or 2 * pairs_in(cos_cache)
    require(width % 2 == 0 and width <= (features or width), f"cannot turn {width} of {features} features in pairs")
    waves = []
    for wave in cos_cache, sin_cache:
        require_same(wave, (None, width // 2) if position_ids else (None, None, width // 2))
        rows = b.op("Gather", wave, position_ids) if position_ids else wave
        waves.append(b.op("Unsqueeze", rows, [1 if x.rank == 4 else 2]))
    y = turned(b, heads, waves[0], waves[1], width // 2, interleaved)
    return y if x.rank == 4 else b.add("Reshape", [y, b.op("Shape", x)], {"allowzero": 1}).output


def _by_head(b: Emitter, x: Value, count: int) -> Value:
    """(batch, token, head, feature)."""
    require(count > 0, "a sequence needs num_heads")
    if (hidden := fixed_size(x, 2)) is None:
        return b.add("Reshape", [x, listed(b, 0, 0, count, b.op("Div", size(b, x, 2), count))]).output
    require(hidden % count == 0, f"{hidden} features do not make {count} heads")
    return b.add("Reshape", [x, [0, 0, count, hidden // count]]).output
