"""Tells whether the second graph gives up digits on purpose."""

from __future__ import annotations

from collections import Counter

from npulab.ir import Graph, Value
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint


def narrows(before: Graph, after: Graph) -> bool:
    """Whether more of its values are floats of some dtype below float32."""

    def counted(graph: Graph) -> Counter[object]:
        kinds = (value.dtype for node in graph.walk() for value in node.outputs)
        return Counter(dtype for dtype in kinds if dtype in dtypes.FLOATS and dtype.itemsize < 4)

    return bool(counted(after) - counted(before))


def quantizes_anew(before: Graph, after: Graph) -> bool:
    """Whether it reads codes that the first graph lacks, or reads them with other scales."""

    def readers(graph: Graph) -> Counter[object]:
        nodes = (node for node in graph.walk() if any(map(_holds_codes, node.operands)))
        return Counter((node.op, *(fingerprint(value.data) for value in node.operands)) for node in nodes)

    return bool(readers(after) - readers(before))


def _holds_codes(value: Value) -> bool:
    return value.dtype.itemsize <= 2 and value.dtype not in (*dtypes.REALS, dtypes.BOOL)
