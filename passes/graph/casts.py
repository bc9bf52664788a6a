"""Shortens chains of casts."""

from __future__ import annotations

from dataclasses import dataclass

from npulab.ir import DType, Node
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import BOOL, INTEGERS, REALS
from npulab.passes.graph.matching import WIDE_FLOATS, with_attrs
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter


@dataclass(frozen=True)
class Casts(TensorRewrite):
    """Skip a cast through a type that holds every value of the source."""

    name = "casts"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        inner = rw.producer(node.operands[0], "Cast") if node.op == "Cast" else None
        if inner is None:
            return None
        x, via, target = inner.operands[0], inner.output.dtype, node.output.dtype
        if not _holds(via, x.dtype) or target not in {BOOL, *INTEGERS, *REALS}:
            return None
        if target == x.dtype:
            return x
        # An integer wraps into a narrower one where a float does not, and a narrow float may be reached in two steps.
        is_same_way = (x.dtype in REALS) == (via in REALS) and (via != dtypes.FLOAT64 or target not in REALS)
        return with_attrs(rw, node, [x]) if is_same_way or target in WIDE_FLOATS or x.dtype == BOOL else None


def _holds(wide: DType, narrow: DType) -> bool:
    if wide not in INTEGERS | REALS or narrow not in INTEGERS | REALS:
        return narrow == BOOL and wide in INTEGERS | REALS
    outer, inner = dtypes.info(wide), dtypes.info(narrow)
    if wide in INTEGERS:
        return bool(narrow in INTEGERS and int(outer.min) <= int(inner.min) and int(inner.max) <= int(outer.max))
    if narrow in INTEGERS:
        return bool(int(inner.max) < 2 ** (outer.nmant + 1))
    return bool(outer.nmant >= inner.nmant and outer.nexp >= inner.nexp)
