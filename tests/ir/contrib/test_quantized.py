"""What onnxruntime's quantizers write, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from contrib_oracle import assert_as_onnxruntime, case, fed, weight

X = fed("b s 8")


def scales(shape="", dtype="float32"):
    return np.asarray(0.02 + np.abs(weight(shape)) / 50, dtype)


def zero(dtype, offset=0):
    return np.array(offset + 128 * (dtype == "uint8"), dtype)


def stored(shape, dtype, offset=3):
    return fed(shape, dtype), scales(), zero(dtype, offset)


def in_bytes(dtype):
    x, y, image = stored("b s 8", dtype), (np.float32(0.037), zero(dtype, -5)), stored("b 4 t t", dtype)
    pooled = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 2]}
    # Seven bits of weights, since onnxruntime's sums of pairs saturate on some processors.
    matrix, filters = weight("4 8", "int8") // 2, weight("4 3 3 3", "int8") // 2
    products = (np.float32(0.2), zero(dtype))
    cases = [
        ("QuantizeLinear", [X, *y], {}),
        ("QuantizeLinear", [X, scales("8"), weight("8", dtype)], {"axis": -1}),
        ("DequantizeLinear", x, {}),
        ("DequantizeLinear", [image[0], scales("4")], {"axis": 1}),
        ("QLinearAdd", [*x, *stored("8", dtype), *y], {}),
        ("QLinearMul", [*x, *stored("b 1 8", dtype), *products], {}),
        ("QLinearSigmoid", [*x, np.float32(1 / 256), zero(dtype, -128)], {}),
        ("QLinearLeakyRelu", [*x, *y], {"alpha": 0.3}),
        ("QLinearLeakyRelu", [*x[:2], None, y[0], None], {}),
        ("QLinearSoftmax", [*x, np.float32(1 / 256), zero(dtype, -128)], {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", [*x, np.float32(1 / 256), zero(dtype, -128)], {"opset": 11, "axis": 1}),
        ("QLinearSoftmax", [*x, np.float32(0.0571), zero(dtype, -100)], {"opset": 13}),
        ("QLinearConcat", [*y, *x, *stored("b p 8", dtype)], {"axis": 1}),
        ("QLinearWhere", [fed("s 1", "bool", [[1], [0], [1]]), *x, *stored("8", dtype), *y], {}),
        ("QLinearGlobalAveragePool", [*image, *y], {}),
        ("QLinearGlobalAveragePool", [*image, *y], {"channels_last": 1}),
        ("QLinearAveragePool", [*image, *y], pooled),
        ("QLinearAveragePool", [*image, *y], {**pooled, "count_include_pad": 1, "channels_last": 1}),
        ("QLinearAveragePool", [*image, *y], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("NhwcMaxPool", image[:1], pooled),
        (
            "QLinearConv",
            [*stored("b t t 3", dtype), filters, scales("4"), zero("int8"), *products],
            {"channels_last": 1},
        ),
        ("QGemm", [*stored("s 8", dtype), matrix, scales("4"), np.int8([0, 1, -2, 3])], {"transB": 1, "alpha": 0.5}),
        (
            "QGemm",
            [*stored("8 s", dtype), matrix.T, scales(), zero("int8"), weight("4", "int16").astype("i") // 9, *products],
            {"transA": 1, "alpha": 0.5},
        ),
        ("MatMulIntegerToFloat", [x[0], matrix.T, x[1], scales()], {}),
        ("MatMulIntegerToFloat", [x[0], matrix.T, x[1], scales("4"), x[2], np.int8([0, 1, -2, 3]), weight("4")], {}),
        ("MatMulIntegerToFloat", [x[0], matrix.T, scales("b s 1"), scales("4"), x[2]], {}),
        ("DynamicQuantizeMatMul", [X, weight("8 4", dtype) // 2, scales()], {}),
        ("DynamicQuantizeMatMul", [X, weight("8 4", dtype) // 2, scales("4"), weight("4", dtype), weight("4")], {}),
    ]
    return [case(op, *operands, label=dtype, **attrs) for op, operands, attrs in cases]


def n_bits(bits=4, K=40, zeros=None, g_idx=None, bias=None, dtype="float32", **attrs):
    blocks = -(-K // 16)
    shape = {"uint8": f"4 {-(-blocks * bits // 8)}", dtype: f"4 {blocks}"}.get(zeros)
    operands = fed(f"b s {K}", dtype), weight(f"4 {blocks} {2 * bits}", "uint8"), scales(f"4 {blocks}", dtype)
    rest = zeros and weight(shape, zeros), g_idx, bias
    return case("MatMulNBits", *operands, *rest, K=K, N=4, bits=bits, block_size=16, label=f"{dtype} {zeros}", **attrs)


def nibbles(shape, dtype):
    return (weight(shape, "uint8") % 16).astype(dtype)


IDS = fed("b s", "int32", [[3, 0, 6], [1, 1, 5]])
TABLES = [weight(shape, "uint8") for shape in ("7 8", "6 8", "2 8", "8", "8")]
ROWS, GATHER = fed("b s", "int64", [[3, 0, -1], [7, -8, 5]]), "GatherBlockQuantized"
CASES = [
    *in_bytes("uint8"),
    *in_bytes("int8"),
    case("QuantizeLinear", X, np.float32(1e-4), np.uint16(30000)),
    case("QuantizeLinear", X, np.float32(0.01)),
    case("DequantizeLinear", fed("b s 8", "int16"), scales(), np.int16(7)),
    case("DequantizeLinear", fed("b s 8", "int32"), scales()),
    case("DequantizeLinear", fed("b 4", "int8"), scales("4"), label="no axis"),
    case(
        "QEmbedLayerNormalization",
        *(IDS, fed("b s", "int32", [[0, 0, 1], [0, 1, 1]]), *TABLES, fed("b s", "int32", [[1, 1, 1], [1, 1, 0]])),
        *(*scales("5"), *weight("5", "uint8")),
        outputs="ym",
    ),
    *(n_bits(bits, zeros=zeros) for bits in (2, 4, 8) for zeros in (None, "uint8")),
    n_bits(zeros="float32", bias=weight("4")),
    n_bits(K=48, zeros="float32", g_idx=np.arange(48, dtype="i") % 3),
    n_bits(K=32, accuracy_level=1),
    n_bits(zeros="uint8", dtype="float16"),
    *(
        case("MatMulBnb4", fed("b s 7"), weight("18", "uint8"), scales("3"), K=7, N=5, block_size=16, quant_type=kind)
        for kind in (0, 1)
    ),
    case(GATHER, weight("7 24", "uint8"), ROWS, scales("7 3"), block_size=16),
    case(GATHER, weight("7 24", "uint8"), ROWS, scales("7 3"), weight("7 2", "uint8"), block_size=16),
    case(GATHER, weight("7 48", "uint8"), ROWS, scales("7 3"), weight("7 3", "uint8"), block_size=16, bits=8),
    case(GATHER, weight("7 12", "uint8"), ROWS, scales("7 3", "float16"), block_size=16, bits=2),
    case(GATHER, nibbles("7 40", ml_dtypes.int4), ROWS, scales("7 3"), nibbles("7 3", ml_dtypes.int4), block_size=16),
    case(GATHER, nibbles("40 7", ml_dtypes.uint4), ROWS, scales("3 7"), block_size=16, gather_axis=1, quantize_axis=0),
]


@pytest.mark.parametrize("subject", CASES)
def test_it_is_what_onnxruntime_computes(subject):
    assert_as_onnxruntime(*subject, steps=1)
