"""Matrix products."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Shape
from npulab.ir.ops.rules import broadcast, common_dtype, conflict, require, require_stretches


def product_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """The shape of NumPy's matmul."""
    if a is None or b is None:
        return None
    require(
        a and b and not conflict(a[-1], b[-2] if len(b) > 1 else b[0]),
        f"cannot multiply {dims.spell(a)} by {dims.spell(b)}",
    )
    return (*(broadcast(a[:-2], b[:-2]) or ()), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@define("MatMul", Trait.MATMUL)
def matmul(a: Value, b: Value) -> TensorType:
    return TensorType(common_dtype(a, b, among=NUMBERS), product_shape(a.shape, b.shape))


@define("Gemm", Trait.MATMUL)
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> TensorType:
    require(a.rank in (None, 2) and b.rank in (None, 2), f"it takes matrices, not {a.type} and {b.type}")
    left, right = a.shape or (None, None), b.shape or (None, None)
    shape = product_shape(left[::-1] if transA else left, right[::-1] if transB else right)
    if c is not None:
        require_stretches(c.shape, shape)
    return TensorType(common_dtype(a, b, c, among=NUMBERS), shape)
