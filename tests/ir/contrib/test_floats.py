"""Activations, products, norms and the twins of standard ops, against onnxruntime."""

import numpy as np
import pytest
from contrib_oracle import assert_as_onnxruntime, case, fed, model_of, weight
from onnx_oracle import parse, session

X, SKIP, GAMMA, BETA, BIAS = fed("b s 8"), fed("b s 8"), weight("8"), weight("8"), weight("8")
HALF, IMAGE, FILTERS = fed("b s 8", "float16"), fed("b 4 t t"), weight("4 2 3 3")
WINDOW = {"group": 2, "pads": [1, 1, 1, 1]}
IDS, SEGMENTS = fed("b s", "int32", [[3, 0, 6], [1, 1, 5]]), fed("b s", "int32", [[0, 0, 1], [0, 1, 1]])
TABLES, MASK = (weight("7 8"), weight("6 8"), weight("2 8")), fed("b s", "int32", [[1, 0, 1], [2, 1, 0]])
EMBED = "EmbedLayerNormalization"

CASES = [
    case("Gelu", X),
    case("BiasGelu", X, BIAS),
    case("BiasGelu", HALF, np.float16(BIAS), label="half"),
    case("FastGelu", X),
    case("FastGelu", X, BIAS),
    case("QuickGelu", X),
    case("QuickGelu", HALF, alpha=0.7),
    case("FusedMatMul", X, weight("8 4")),
    case("FusedMatMul", X, SKIP, transB=1, alpha=0.25),
    case("FusedMatMul", HALF, HALF, transA=1, alpha=0.25),
    case("FusedMatMul", fed("8"), weight("4 8"), transA=1, transB=1, label="vector"),
    case("FusedMatMul", X, fed("8"), transB=1, label="vector"),
    case("FusedMatMul", fed("s b 2 8"), fed("b 2 8 4"), transBatchA=1),
    case("FusedMatMul", fed("8 b 2 s"), fed("4 b 2 8"), transBatchA=1, transA=1, transBatchB=1, transB=1),
    case("TransposeMatMul", X, SKIP, transA=1, alpha=3.0),
    case(
        "FusedGemm", fed("8 b"), weight("4 8"), weight("4"), transA=1, transB=1, alpha=0.5, beta=2.0, activation="Relu"
    ),
    *(
        case("FusedGemm", fed("b 8"), weight("8 8"), activation=name, **{f"activation_{k}": v for k, v in more.items()})
        for name, more in {
            **{name: {} for name in ("Tanh", "Sigmoid", "Softplus", "Softsign")},
            **{name: {"alpha": 0.3} for name in ("LeakyRelu", "Elu", "ThresholdedRelu")},
            "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
            "Selu": {"alpha": 0.3, "gamma": 0.4},
        }.items()
    ),
    case("FusedConv", IMAGE, FILTERS, strides=[2, 1], dilations=[1, 2], group=2, activation="Tanh"),
    case("FusedConv", IMAGE, FILTERS, weight("4"), fed("b 4 t t"), **WINDOW, activation="Relu"),
    case("FusedConv", IMAGE, FILTERS, None, fed("b 4 t t"), **WINDOW),
    case("FusedConv", IMAGE, FILTERS, **WINDOW, activation="Sigmoid"),
    *(
        case("FusedConv", IMAGE, FILTERS, **WINDOW, activation=name, activation_params=numbers)
        for name, numbers in {"Clip": [-0.5, 2.0], "HardSigmoid": [0.1, 0.3], "LeakyRelu": [0.3]}.items()
    ),
    case(".LayerNormalization", X, GAMMA, BETA, epsilon=0.1, outputs="ymi"),
    case(".LayerNormalization", X, GAMMA, epsion=0.1, outputs="y-i"),
    case(".LayerNormalization", fed("b 3 8"), weight("3 8"), weight("3 8"), axis=1),
    case(".LayerNormalization", HALF, np.float16(GAMMA), np.float16(BETA), outputs="ymi", label="half"),
    case(".SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1, outputs="yi"),
    case(".SimplifiedLayerNormalization", fed("b 3 8"), weight("3 8"), axis=1, outputs="yi"),
    case(".SimplifiedLayerNormalization", HALF, np.float16(GAMMA), label="half"),
    case(".SimplifiedLayerNormalization", HALF, GAMMA, label="mixed"),
    case("SkipLayerNormalization", X, SKIP, GAMMA),
    case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, epsilon=0.1, outputs="ymis"),
    case("SkipLayerNormalization", X, fed("s 8"), GAMMA, None, BIAS, outputs="y--s"),
    case("SkipLayerNormalization", HALF, HALF, *np.float16([GAMMA, BETA, BIAS]), outputs="y--s", label="half"),
    case("SkipSimplifiedLayerNormalization", X, fed("1 s 8"), GAMMA),
    case("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, epsilon=0.1, outputs="ymis"),
    case("SkipSimplifiedLayerNormalization", HALF, HALF, np.float16(GAMMA), outputs="y--s", label="half"),
    case(EMBED, IDS, SEGMENTS, *TABLES, GAMMA, BETA, MASK, epsilon=0.1, outputs="yms"),
    case(EMBED, IDS, None, *TABLES[:2], None, GAMMA, BETA, outputs="ym"),
    case(EMBED, IDS, SEGMENTS, *TABLES, GAMMA, BETA, None, fed("1 s", "int32", [[5, 0, 2]]), mask_index_type=0),
    case(EMBED, IDS, SEGMENTS, *map(np.float16, (*TABLES, GAMMA, BETA)), MASK, SEGMENTS, outputs="ym", label="half"),
    case("GatherND", X, fed("2 2", "int32", [[1, -1], [0, 1]])),
    case("Trilu", X, np.int64(1), upper=0),
    case("Range", fed("", "int32", 2), fed("1", "int32", [7])),
    case("Pad", X, np.int64([0, 1, 0, 0, 0, 2]), np.float32([3])),
    case("ExpandDims", X, np.int32(-2)),
    case("GridSample", IMAGE, fed("b s s 2"), mode="bicubic", padding_mode="border", align_corners=1),
    case("MatMulInteger16", fed("s 8", "int16"), weight("8 4", "int16")),
]


@pytest.mark.parametrize("subject", CASES)
def test_it_is_what_onnxruntime_computes(subject):
    assert_as_onnxruntime(*subject)


def norm_of(total, more=""):
    return f"""{total} c = Transpose<perm = [0, 3, 1, 2]>(s) n = GroupNormalization<num_groups = 2>(c, x1, x2)
      {"t" if more else "y"} = Transpose<perm = [0, 2, 3, 1]>(n) {more}"""


PIXELS, SILU = fed("b s s 8"), "g = Sigmoid(t) y = Mul(t, g)"
WITHOUT_A_CPU_KERNEL = [
    ("BiasAdd", [X, BIAS, SKIP], {}, "y = Sum(x0, x1, x2)"),
    ("BiasDropout", [X, BIAS, SKIP, np.float32(0.5), np.False_], {}, "y = Sum(x0, x1, x2)"),
    (
        "BiasSplitGelu",
        [X, BIAS],
        {},
        "s = Add(x0, x1) l, r = Split<axis = 2, num_outputs = 2>(s) g = Gelu(r) y = Mul(l, g)",
    ),
    ("BiasSoftmax", [X, fed("b 1 8")], {"axis": 2, "is_inner_broadcast": 1}, "s = Add(x0, x1) y = Softmax(s)"),
    ("BiasSoftmax", [X, fed("1 s 8")], {"axis": 2, "is_inner_broadcast": 0}, "s = Add(x0, x1) y = Softmax(s)"),
    (
        "QLinearReduceMean",
        [fed("b s 8", "uint8"), np.float32(0.02), np.uint8(131), np.float32(0.037), np.uint8(123)],
        {"axes": [1], "keepdims": 0},
        """a = Constant<value_ints = [1]>() r = DequantizeLinear(x0, x1, x2)
        m = ReduceMean<keepdims = 0>(r, a) y = QuantizeLinear(m, x3, x4)""",
    ),
    (
        "GemmFastGelu",
        [X, weight("8 8"), BIAS],
        {},
        'm = MatMul(x0, x1) s = Add(m, x2) y = Gelu<approximate = "tanh">(s)',
    ),
    ("GroupNorm", [PIXELS, GAMMA, BETA], {"groups": 2, "activation": 1}, norm_of("s = Identity(x0)", SILU)),
    (
        "SkipGroupNorm",
        [PIXELS, GAMMA, BETA, fed("b 8"), BIAS],
        {"groups": 2, "activation": 0},
        norm_of("a = Constant<value_ints = [1, 2]>() u = Unsqueeze(x3, a) s = Sum(x0, u, x4)"),
    ),
    (
        "NhwcConv",
        [PIXELS, weight("4 2 1 8")],
        {},
        """x = Transpose<perm = [0, 3, 1, 2]>(x0) w = Transpose<perm = [0, 3, 1, 2]>(x1)
        c = Conv(x, w) y = Transpose<perm = [0, 2, 3, 1]>(c)""",
    ),
]


@pytest.mark.parametrize("op, operands, attrs, meaning", WITHOUT_A_CPU_KERNEL, ids=[x[0] for x in WITHOUT_A_CPU_KERNEL])
def test_an_op_without_a_cpu_kernel_is_what_onnxruntime_makes_of_its_standard_form(op, operands, attrs, meaning):
    (model, feeds), (standard, _) = model_of(op, operands, attrs=attrs), model_of(op, operands, opset=21)
    del standard.graph.node[:]
    standard.graph.node.extend(parse(21, f"g () => (y) {{ {meaning} }}").graph.node)
    assert_as_onnxruntime(model, feeds, session(standard).run(None, feeds))
