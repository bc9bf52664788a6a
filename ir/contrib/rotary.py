"""Rotary position embedding."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, rank_of, refuse
from npulab.ir.contrib.heads import merge_heads, split_heads
from npulab.ir.contrib.parts import below, cast, counting, fixed_size, listed, not_negative, part, size, wide
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require
from npulab.support.errors import UnsupportedError


def pairs_in(table: Value) -> int:
    if (count := fixed_size(table, -1)) is None:
        raise UnsupportedError(f"a {table.name} of unknown width")
    return count


def _rows(b: Emitter, table: Value, places: Value, pairs: int) -> Value:
    """onnxruntime takes a table to have rows of `pairs` entries, even one that is wider."""
    if fixed_size(table, -1) != pairs:
        places = below(b, places, size(b, table, 0), "the tables hold every position")
        starts = b.op("Unsqueeze", b.op("Mul", places, pairs), [-1])
        table, places = b.op("Reshape", table, [-1]), b.op("Add", starts, list(range(pairs)))
    return b.add("Gather", [table, places]).output


def rotated(b: Emitter, x: Value, places: Value, cos: Value, sin: Value, pairs: int, interleaved: int) -> Value:
    """Heads with their first pairs of features turned. `places` is (batch or 1, token)."""
    cos, sin = (b.op("Unsqueeze", _rows(b, table, places, pairs), [1]) for table in (cos, sin))
    return turned(b, x, cos, sin, pairs, interleaved)


def turned(b: Emitter, x: Value, cos: Value, sin: Value, pairs: int, interleaved: int) -> Value:
    """x has four axes, and the waves broadcast against the first `pairs` places of its last."""
    cos, sin = wide(b, cos), wide(b, sin)
    is_whole = fixed_size(x, 3) == 2 * pairs
    front = wide(b, x if is_whole else part(b, x, 3, 0, 2 * pairs))
    if interleaved:
        front, axis = b.op("Reshape", front, [0, 0, 0, pairs, 2]), 4
        cos, sin = b.op("Unsqueeze", cos, [axis]), b.op("Unsqueeze", sin, [axis])
    real, imaginary = b.op("Split", front, axis=-1, num_outputs=2)
    first = b.op("Sub", b.op("Mul", real, cos), b.op("Mul", imaginary, sin))
    second = b.op("Add", b.op("Mul", imaginary, cos), b.op("Mul", real, sin))
    y = cast(b, b.op("Concat", first, second, axis=-1), x.dtype)
    y = b.op("Reshape", y, [0, 0, 0, 2 * pairs]) if interleaved else y
    return y if is_whole else b.add("Concat", [y, part(b, x, 3, 2 * pairs, dims.LARGEST_SIZE)], {"axis": 3}).output


@contrib("RotaryEmbedding")
def rotary_embedding(
    b: Emitter,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """A single position is that of the first token."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    pairs, heads = rotary_embedding_dim // 2 or pairs_in(cos_cache), x
    if rank_of(x) == 3 and rotary_embedding_dim:
        heads = split_heads(b, x, num_heads)
    elif x.rank == 3:
        grouped = b.op("Reshape", x, listed(b, 0, 0, b.op("Div", size(b, x, 2), 2 * pairs), 2 * pairs))
        heads = b.op("Transpose", grouped, perm=(0, 2, 1, 3))
    if rank_of(position_ids) < 2:
        position_ids = b.op("Unsqueeze", b.op("Add", counting(b, size(b, heads, 2)), position_ids), [0])
    places = not_negative(b, position_ids, "no position is negative")
    y = rotated(b, heads, places, cos_cache, sin_cache, pairs, interleaved)
    return merge_heads(b, y) if x.rank == 3 else y
