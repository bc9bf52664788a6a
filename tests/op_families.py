"""Cases for every tensor op outside the convolutions and pools, by family."""

import numpy as np
import scipy.special
from op_cases import case, flags, floats, integers, rng

X = floats(2, 3, 4)
IMAGE = floats(2, 4, 5, 6)
UNIT = rng.uniform(0.05, 0.95, (3, 4)).astype(np.float32)
WHOLE = integers(3, 4, dtype=np.int32)
BYTES = integers(2, 3, 4, low=0, high=256, dtype=np.uint8)
WEIGHTS = integers(4, 5, low=-64, high=64, dtype=np.int8)
TIES = np.float32([[1, 3, 3, 0], [2, 2, -1, -1]])
BOXES = np.concatenate([UNIT[:, :2] / 3, UNIT[:, 2:] + 1], 1)[None]


def recurrent(op, gates, *extra, ways=1, steps=4, batch=3, **attrs):
    weights = floats(ways, gates * 3, 2), floats(ways, gates * 3, 3), floats(ways, gates * 6)
    return case(op, floats(steps, batch, 2), *weights, *extra, hidden_size=3, outputs=3 if op == "LSTM" else 2, **attrs)


FAMILIES = {
    "functions": [
        *(case(op, UNIT) for op in ("Acos", "Asin", "Atanh", "Log", "Sqrt", "Reciprocal")),
        *(case(op, X) for op in ("Asinh", "Atan", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh", "Erf", "Exp")),
        *(case(op, X * 3) for op in ("Floor", "Ceil", "Sign", "Abs", "Neg")),
        case("Round", np.arange(-3, 3, 0.5, np.float32)),
        case("Acosh", UNIT + 1),
        case("Expm1", X, expected=np.expm1),
        case("Erfc", X, expected=scipy.special.erfc),
        case("Log1p", UNIT, expected=np.log1p),
        case("IsNaN", [1.0, np.nan]),
        case("IsInf", [-np.inf, 1.0, np.inf], detect_negative=0),
    ],
    "arithmetic": [
        *(case(op, X, floats(3, 1)) for op in ("Add", "Sub", "Mul", "Div", "PRelu")),
        *(case(op, X, floats(4), floats(3, 1)) for op in ("Max", "Min", "Sum", "Mean")),
        *(case(op, TIES, 2.0) for op in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
        *(case(op, WHOLE, np.int32([2, -3, 5, -1])) for op in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
        *(case(op, flags(3, 4), flags(4)) for op in ("And", "Or", "Xor")),
        case("Add", [2**62 + 1], [2]),
        case("Add", X.astype(np.float16), np.float16([0.1])),
        case("Div", X.astype(np.float64), np.float64([3])),
        case("Not", flags(3)),
        case("BitwiseNot", WHOLE),
        case("BitShift", BYTES, np.uint8([0, 1, 3, 7]), direction="RIGHT"),
        case("Mod", X, -0.7, fmod=1),
        case("Pow", UNIT, floats(4)),
        case("Pow", X, 2.0),
        case("Pow", WHOLE, np.int32([0, 1, 2, 3])),
        case("Where", flags(3, 1), X, floats(4)),
        case("Clip", X, -0.5, 0.25),
        case("Clip", WHOLE, None, np.int32(2)),
    ],
    "activations": [
        *(case(op, X * 3) for op in ("Relu", "Sigmoid", "Softplus", "Softsign", "HardSwish", "Mish", "Gelu", "Selu")),
        *(case(op, X * 3, alpha=0.75) for op in ("LeakyRelu", "Elu", "Celu", "HardSigmoid", "ThresholdedRelu")),
        case("Gelu", X, approximate="tanh"),
        case("Swish", X, alpha=0.5, expected=lambda x: x / (1 + np.exp(-x / 2))),
        case("Shrink", X, bias=0.25, lambd=0.75),
        case("Dropout", X, 0.5, False, outputs=2),
    ],
    "casts": [
        *(case("Cast", X * 30, to=code) for code in (3, 6, 7, 9, 10)),
        case("Cast", [300, -129, 2**40 + 1], to=3),
        case("Cast", flags(3), to=1),
        case("BitCast", X, to=6),
        case("BitCast", integers(4, low=10**9, high=11 * 10**8, dtype=np.int32), to=1),
    ],
    "shapes": [
        case("Shape", X, start=-2),
        case("Size", X),
        case("Identity", X),
        case("Reshape", X, [0, -1, 2]),
        case("Flatten", X, axis=-1),
        case("Squeeze", floats(1, 3, 1), [-1]),
        case("Unsqueeze", X, [-1, 0]),
        case("Expand", floats(3, 1), [2, 1, 4]),
        case("BroadcastTo", floats(3, 1), [2, -1, 4], expected=lambda x, _: np.broadcast_to(x, (2, 3, 4))),
        case("ConstantOfShape", [2, 3], value=np.float32([1.5])),
        case("Range", 10, 1, -4),
        case("Range", 0.5, 2.0, 0.25),
        case("EyeLike", UNIT, k=1),
    ],
    "movement": [
        case("Transpose", X, perm=[1, 2, 0]),
        case("Concat", X, floats(2, 1, 4), axis=-2),
        case("Split", X, [1, 3], axis=2, outputs=2),
        case("Split", floats(5), num_outputs=3, outputs=3),
        case("Slice", X, [-1, 1], [-9, 99], [2, 1], [-2, 1]),
        case("Slice", X, [2], [2**63 - 1], [2], [-1]),
        case("Gather", X, [[-1, 0], [2, 2]], axis=1),
        case("Pad", X, [0, 2, -1, 1, 0, 2], 7.0),
        *(case("Pad", X, [2, -1, 1, 2], None, [1, -1], mode=mode) for mode in ("reflect", "edge", "wrap")),
        case("Tile", X, [2, 1, 3]),
        case("Trilu", X, -1),
        case("Trilu", X, 1, upper=0),
        *(case("DepthToSpace", floats(1, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
        case("SpaceToDepth", floats(1, 2, 4, 6), blocksize=2),
    ],
    "indexing": [
        case("GatherElements", X, integers(2, 5, 3, low=-3, high=3), axis=1),
        case("GatherND", X, integers(2, 5, 1, low=-3, high=3), batch_dims=1),
        case("ScatterElements", UNIT, [[-1, 0], [1, 2]], floats(2, 2), axis=1),
        case("ScatterElements", UNIT, [[1, 1], [1, -2]], floats(2, 2), reduction="max"),
        case("ScatterND", X, [[1, -1], [0, 1]], floats(2, 4)),
        case("ScatterND", X, [[1], [1]], floats(2, 3, 4), reduction="add"),
        case("ScatterElements", UNIT, [[1, 1], [1, -2]], floats(2, 2), reduction="mul"),
        case("TensorScatter", X, floats(2, 2, 4), [2, 0], mode="circular"),
        case("ReverseSequence", X, [3, 2], batch_axis=0, time_axis=1),
        case("OneHot", [[0, -1], [2, 7]], 3, [0.25, 2.0], axis=1),
    ],
    "reductions": [
        *(case(f"Reduce{name}", X, [0, -1]) for name in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2")),
        *(case(f"Reduce{name}", UNIT, keepdims=0) for name in ("SumSquare", "LogSum", "LogSumExp")),
        case("ReduceMean", np.int32([2**31 - 1, 2**31 - 3])),
        case("ReduceL1", X, noop_with_empty_axes=1),
        case("ArgMax", TIES, axis=1, select_last_index=1),
        case("ArgMin", TIES, axis=-1, keepdims=0),
        case("CumSum", X, 1, exclusive=1, reverse=1),
        case("CumProd", X, -1, exclusive=1),
    ],
    "norms": [
        *(case(op, X, axis=1) for op in ("Softmax", "LogSoftmax", "LpNormalization")),
        case("Hardmax", TIES),
        case("LayerNormalization", X, floats(3, 4), floats(3, 4), axis=1, outputs=3),
        case("RMSNormalization", X, floats(4), epsilon=0.125),
        case("BatchNormalization", IMAGE, floats(4), floats(4), floats(4), UNIT[0]),
        case("BatchNormalization", IMAGE, floats(4), floats(4), floats(4), UNIT[0], training_mode=1, outputs=3),
        case("InstanceNormalization", IMAGE, floats(4), floats(4)),
        case("GroupNormalization", IMAGE, floats(4), floats(4), num_groups=2),
        case("LRN", IMAGE, size=3, alpha=0.5),
        case("MeanVarianceNormalization", IMAGE),
    ],
    "products": [
        case("MatMul", X, floats(4)),
        case("MatMul", floats(3, 1, 2, 3), X),
        case("Gemm", floats(4, 3), floats(5, 4), floats(5), transA=1, transB=1, alpha=0.5, beta=2.0),
        case("Einsum", X, floats(2, 5, 4), equation="...qd, ...kd -> ...qk"),
        case("Einsum", floats(3, 3, 2), floats(4), equation="iib,a"),
        case("Det", floats(2, 4, 4)),
    ],
    "quantizers": [
        case("QuantizeLinear", [0.25, 0.75, -0.25, 99.0, -99.0], 0.5, np.int8(1)),
        case("QuantizeLinear", X, UNIT[:, 0] / 50, np.uint8([0, 100, 200])),
        case("QuantizeLinear", UNIT, UNIT[:, :2] / 50, WEIGHTS[:3, :2], block_size=3),
        case("DequantizeLinear", BYTES, UNIT[0], np.uint8([0, 1, 128, 255]), axis=-1),
        case("DynamicQuantizeLinear", X, outputs=3),
        case("MatMulInteger", BYTES, WEIGHTS, np.uint8(7), WEIGHTS[0]),
        case("QLinearMatMul", BYTES, 0.02, np.uint8(7), WEIGHTS, 0.03, np.int8(-2), 0.21, np.uint8(120)),
    ],
    "resizing": [
        case("Resize", IMAGE, None, [1.0, 1.0, 1.4, 0.7]),
        case("Resize", BYTES, None, None, [2, 7, 3], nearest_mode="floor", coordinate_transformation_mode="asymmetric"),
        case("Resize", IMAGE, None, None, [2, 4, 9, 4], mode="linear", coordinate_transformation_mode="align_corners"),
        case("Resize", IMAGE, None, [1.0, 1.0, 2.0, 1.5], mode="cubic", exclude_outside=1),
        case("Resize", BYTES[None], None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
        case("Resize", IMAGE, None, [1.0, 1.0, 0.6, 1.1], mode="linear", antialias=1),
    ],
    "sampling": [
        case("GridSample", IMAGE, floats(2, 3, 2, 2)),
        case("GridSample", IMAGE, floats(2, 3, 2, 2), mode="nearest", padding_mode="reflection", align_corners=1),
        case("RoiAlign", IMAGE, [[0.5, 1, 5.2, 4.7], [-2, 0, 3, 9]], [1, 0], output_height=2, output_width=3),
        case("RoiAlign", IMAGE, [[0.5, 1, 5.2, 4.7]], [1], output_height=2, output_width=2, mode="max"),
        case("DeformConv", IMAGE, floats(2, 2, 2, 3), floats(2, 24, 2, 4), group=2, offset_group=2, strides=[2, 1]),
        case("Col2Im", floats(1, 8, 6), [3, 4], [2, 2], pads=[1, 0, 0, 0], strides=[1, 2]),
    ],
    "recurrent": [
        recurrent("RNN", 1, activations=["LeakyRelu"], activation_alpha=[0.25], direction="reverse"),
        recurrent("GRU", 3, None, floats(1, 3, 3), linear_before_reset=1, clip=0.75),
        recurrent("LSTM", 4, np.int32([4, 2, 0]), *floats(2, 2, 3, 3), floats(2, 9), ways=2, direction="bidirectional"),
        # Step mode cuts this into blocks.
        recurrent("GRU", 3, np.int32([37, 16, 17, 0, 1, 32]), steps=37, batch=6, ways=2, direction="bidirectional"),
    ],
    "spectral": [
        case("DFT", floats(2, 6, 2), 8, inverse=1),
        *(case("DFT", floats(2, length, 1)) for length in (5, 6)),
        case("STFT", floats(1, 12, 1), 3, UNIT[0]),
        case("MelWeightMatrix", 4, 16, 8192, 0.0, 4096.0),
    ],
    "selection": [
        *(case("TopK", TIES, [3], largest=largest, outputs=2) for largest in (0, 1)),
        case("Compress", X, [False, True, True], axis=1),
    ],
}

# The data decides the size of these results, so jit mode refuses them.
DATA_SIZED = [
    case("NonZero", TIES),
    case("Unique", TIES, sorted=0, outputs=4),
    case("Unique", TIES[:, [0, 1, 0, 3]], axis=1, outputs=4),
    case("NonMaxSuppression", BOXES, floats(1, 2, 3), [2], [0.6], [-1.0]),
]
