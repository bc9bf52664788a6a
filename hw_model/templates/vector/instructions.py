"""What each op asks of the vector unit, as counts of a few kinds of instruction."""

from collections import Counter
from functools import cache

from npulab.ir import DType
from npulab.ir.core.dtypes import BFLOAT16

# Cycles for 256 bytes of float32 on a 910B, from the fits in hicann/ge's autofuse tiler (ATT).
# Casts and reductions are assumed, and so is the scalar unit, whose cycles are for one element.
CYCLES = {"simple": 1.3, "cast": 1.0, "special": 2.0, "divide": 2.9, "reduce": 2.0, "scalar": 4.0}
CALL_CYCLES = 25.0

_RECIPES = {
    "simple": "Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Fill Greater GreaterOrEqual IsNaN "
    "LeakyRelu Less LessOrEqual Max Min Mul Neg Not Or Relu Rescale Sub Sum Where Xor",
    "cast": "Cast BitCast Ceil Floor Round",
    "special": "Exp Log Reciprocal Sqrt",
    "divide": "Div",
    "reduce": "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceLogSum",
    "scalar": "Index",
    "2 simple": "Clip IsInf Mean PRelu Square ThresholdedRelu",
    "4 simple": "HardSigmoid Shrink Sign",
    "5 simple": "HardSwish",
    "simple, special": "Expm1 Log1p Rsqrt",
    "2 simple, divide": "Softsign",
    "2 simple, special, divide": "Sigmoid",
    "3 simple, special, divide": "Swish Sinh Cosh",
    "4 simple, special, divide": "Tanh Atanh",
    "5 simple, special": "Elu Celu Selu",
    "3 simple, 2 special": "Softplus Acosh Asinh",
    "9 simple, special, divide": "Gelu",
    "12 simple, 3 special, 2 divide": "Mish",
    "2 simple, cast, divide": "Mod",
    "26 simple, divide": "Erf Erfc",
    "26 simple, 2 special": "Pow",
    "simple, reduce": "ReduceL1 ReduceL2 ReduceSumSquare",
    "2 simple, 2 reduce": "ArgMax ArgMin CumSum",
    "simple, special, 2 reduce": "ReduceLogSumExp",
    "simple, 2 cast, divide": "QuantizeLinear",
    "2 simple, cast": "DequantizeLinear",
    "simple, 2 cast, divide, 2 reduce": "DynamicQuantizeLinear",
    "20 simple, 2 cast": "Sin Cos Tan Asin Acos Atan",
    "simple, special, divide, 2 reduce": "Softmax LogSoftmax",
    "3 simple, reduce": "RMSNormalization LpNormalization Hardmax",
    "5 simple, 2 reduce": "LayerNormalization GroupNormalization",
}
_BY_OP = {op: recipe for recipe, ops in _RECIPES.items() for op in ops.split()}
# For an op that has no recipe.
_GUESS = "4 simple"
# The ops whose vendor kernels were measured, each with the coefficient that corrects its recipe.
FACTORS = {
    "Gelu": "gelu_factor",
    "Mish": "mish_factor",
    "Softmax": "softmax_factor",
    "LogSoftmax": "softmax_factor",
    "RMSNormalization": "row_norm_factor",
    "LayerNormalization": "row_norm_factor",
    "GroupNormalization": "group_norm_factor",
}
# A transpose in UB; one whose sides are no multiples of 16; and the two kinds of run that transposes leave.
TRANSPOSE, RAGGED_TRANSPOSE, SHORT_RUN, ROW_MOVE = TRANSPOSING = "Transpose", "RaggedTranspose", "ShortRun", "RowMove"
# The vendor's kernels that change a layout: of images, of filters, and of filters whose groups then share blocks.
TRANS_DATA, TRANS_FILTERS, PACK_GROUPS = CONVERTING = "TransData", "TransFilters", "PackGroups"


def is_known(op: str) -> bool:
    return op in _BY_OP


@cache
def instructions(op: str) -> Counter[str]:
    parts = (part.rpartition(" ") for part in _BY_OP.get(op, _GUESS).split(", "))
    return Counter({kind: int(count or 1) for count, _, kind in parts})


@cache
def cycles(op: str, dtype: DType, vector_bytes: int) -> float:
    """For one element. Only a lone instruction runs on narrow elements as they are; the rest widen to 32 bits."""
    recipe = instructions(op)
    if "scalar" in recipe:
        return CYCLES["scalar"]
    narrow = recipe.total() == 1 and dtype != BFLOAT16 and "reduce" not in recipe
    total = sum(count * CYCLES[kind] for kind, count in recipe.items())
    return total * max(dtype.itemsize, 2 if narrow else 4) / vector_bytes
