"""A write to a cache that is updated in place."""

from __future__ import annotations

from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.launch import Launch
from npulab.ir import Node, Value
from npulab.ir.core.marks import IN_PLACE


def new_rows(node: Node) -> Value | None:
    """What a scatter or a concat in place writes. Attention with a cache has its own rule."""
    if not node.marks.get(IN_PLACE) or node.decomposition:
        return None
    return node.operands[2 if node.op == "ScatterND" else 1]


def cache_write(node: Node, rows: Value) -> list[Launch]:
    """A copy of the new rows, which land in as many stretches as the cache's outer axes part them into."""
    run = 1
    for size, full in zip(rows.type.static_shape[::-1], node.output.type.static_shape[::-1]):
        run *= size
        if size != full:
            break
    store = Stream(rows.dtype, run=run if run < rows.type.size else None)
    work = VectorKernel((rows.type.size,), (Stream(rows.dtype),), (store,))
    return [Launch("movement", work, [rows])] if rows.type.size else []
