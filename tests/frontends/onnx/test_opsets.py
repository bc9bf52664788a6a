"""Old spellings come in with the newest semantics, and go out again in the opset that they came in."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.special
from onnx_oracle import assert_agree, opset_of, parse, random_feeds, round_trip, session
from op_cases import floats

import npulab
from npulab.frontends.onnx import to_onnx

IMAGE = "g (float[1,2,5,6] x) => (float[?,?,?,?] y)"
CUBE = "g (float[2,3,4] x) => (float[?,?,?] y)"
NORM = "<float[2] s = {1, 2}, float[2] b = {3, 4}, float[2] m = {0.5, -1}, float[2] v = {2, 3}>"
EACH = "<float[3,4] p = {1, 2, 3, 4, 5, 6, 7, 8, 9, 3, 2, 1}>"

OLD_SPELLINGS = [
    (9, CUBE + "{ y = Clip<min = -0.5, max = 0.25>(x) }"),
    (10, CUBE + "{ y = Clip<max = 0.25>(x) }"),
    (9, CUBE + "{ y = Pad<pads = [0, 1, 2, 0, 0, -1], value = 7.0>(x) }"),
    (10, CUBE + '{ y = Pad<pads = [0, 1, 2, 0, 1, 1], mode = "reflect">(x) }'),
    (9, CUBE + "{ y = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 2]>(x) }"),
    (9, CUBE + "{ y = Slice<starts = [1], ends = [2]>(x) }"),
    (9, CUBE + "{ y, z = Split<axis = 2, split = [1, 3]>(x) }"),
    (11, CUBE + "{ z, y = Split<axis = -1>(x) }"),
    (13, CUBE + "{ z, y, w = Split<axis = 1>(x) }"),
    (9, CUBE + "{ t = Unsqueeze<axes = [0, 4]>(x) y = Squeeze(t) }"),
    (11, CUBE + "{ t = Unsqueeze<axes = [-1]>(x) y = Squeeze<axes = [-1]>(t) }"),
    (9, CUBE + "{ y, i = TopK<k = 2, axis = 1>(x) }"),
    (12, CUBE + "{ y = ReduceSum<axes = [0, -1]>(x) }"),
    (17, CUBE + "{ y = ReduceL2<axes = [1]>(x) }"),
    (9, CUBE + "{ y = ReduceMax(x) }"),
    (13, IMAGE + "{ y = MeanVarianceNormalization<axes = [0, 2, 3]>(x) }"),
    (9, CUBE + "{ y = Softmax(x) }"),
    (11, CUBE + "{ y = Softmax<axis = 2>(x) }"),
    (12, CUBE + "{ y = LogSoftmax<axis = 0>(x) }"),
    (11, CUBE + "{ y = Hardmax<axis = -2>(x) }"),
    (13, CUBE + "{ y = Softmax<axis = 1>(x) }"),
    (9, "g (float[2,3,1] x) => (float[2,3,1] y) { y = Softmax(x) }"),
    (9, CUBE + "{ y, mask = Dropout<ratio = 0.3>(x) }"),
    (10, CUBE + "{ y = Dropout<ratio = 0.3>(x) }"),
    (13, CUBE + "<float r = {0.5}, bool t = {0}> { y = Dropout(x, r, t) }"),
    (9, CUBE + "<int64[1,1,2] i = {3, 0}, float[1,1,2] u = {8, 9}> { y = Scatter<axis = 2>(x, i, u) }"),
    (9, IMAGE + NORM + "{ y = BatchNormalization<momentum = 0.5>(x, s, b, m, v) }"),
    (15, IMAGE + NORM + "{ y = BatchNormalization<epsilon = 0.1>(x, s, b, m, v) }"),
    (7, IMAGE + "{ y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x) }"),
    (9, IMAGE + "<float[4] s = {1, 1, 2, 1.5}> { y = Upsample(x, s) }"),
    (9, IMAGE + '<float[4] s = {1, 1, 2, 1.5}> { y = Upsample<mode = "linear">(x, s) }'),
    (10, IMAGE + "<float[4] s = {1, 1, 0.6, 0.7}> { y = Resize(x, s) }"),
    (10, IMAGE + "<float[4] s = {1, 1, 0.6, 1.7}> { y = Resize(x, s) }"),
    (10, IMAGE + '<float[4] s = {1, 1, 0.6, 1.7}> { y = Resize<mode = "linear">(x, s) }'),
    (10, IMAGE + "<float[4] s = {1, 1, 0.6, 1.1}> { y = Resize(x, s) }"),
    (9, IMAGE + "<float[4] s = {1, 1, 1.1, 1.1}> { y = Upsample(x, s) }"),
    (9, IMAGE + "<float[4] s = {1, 1, 4, 2}> { t = Sqrt(s) y = Upsample(x, t) }"),
    (10, IMAGE + "<float[4] s = {1, 1, 0.4, 2}> { t = Sqrt(s) y = Resize(x, t) }"),
    (7, CUBE + EACH + "{ y = BatchNormalization<spatial = 0>(x, p, p, p, p) }"),
    (11, IMAGE + "<float[0] e = {}, int64[4] n = {1, 2, 7, 4}> { y = Resize(x, e, e, n) }"),
    (9, IMAGE + "{ y = AveragePool<kernel_shape = [2, 3], pads = [1, 0, 1, 1]>(x) }"),
    (9, IMAGE + "{ y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }"),
    (16, IMAGE + '<float[1,1,2,2] p = {0.1, 0.3, -0.6, 0.8}> { y = GridSample<mode = "bicubic">(x, p) }'),
    (10, IMAGE + "<float[1,4] r = {0.5, 0.5, 4, 3}, int64[1] i = {0}> { y = RoiAlign<output_width = 2>(x, r, i) }"),
    (17, "g (float[1,4,6,1] x) => (float[1,4,6,2] y) { y = DFT(x) }"),
    (10, CUBE + "<float s = {0.1}, int8 z = {3}> { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"),
    (15, "g (float[3] x, double[1] d) => (double[3] y) { y = CastLike(x, d) }"),
    (13, CUBE + "{ a = Constant<value_float = 2.0>() b = Constant<value_floats = [1.0]>() y = Sum(x, a, b) }"),
]


@pytest.mark.parametrize("case", OLD_SPELLINGS, ids=lambda case: f"{case[0]} {case[1].rsplit('{', 1)[1][:40]}")
def test_old_spellings(case):
    opset, text = case
    _, exported = round_trip(parse(opset, text))
    assert opset_of(exported) == opset


@pytest.mark.parametrize("opset", [7, 11])
def test_old_softmax_keeps_its_opset_and_empty_tensors_with_symbolic_sizes(opset):
    model = parse(opset, "g (float[a,b,c] x) => (float[a,b,c] y) { y = Softmax(x) }")
    shapes = (2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)
    _, exported = round_trip(model, *({"x": floats(*shape)} for shape in shapes))
    assert opset_of(exported) == opset


def test_concat_skips_an_empty_operand_of_other_sizes():
    text = "g (float[a,b,c] x) => (float[?,?,?] y) <float[1,0,1] e = {}> { y = Concat<axis = 1>(e, x) }"
    round_trip(parse(11, text), {"x": floats(2, 3, 4)})


def test_a_resize_of_opset_10_can_be_saved_in_a_later_one():
    model = parse(10, "g (float[1,2,5,6] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, s) }")
    later = to_onnx(replace(npulab.load(model), marks={"opset": 12}))
    feeds = {"x": floats(1, 2, 5, 6), "s": np.float32([1, 1, 0.7, 1.7])}
    assert_agree(session(later).run(None, feeds), session(model).run(None, feeds))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(("opset", "coordinates"), [(11, "tf_half_pixel_for_nn"), (19, "half_pixel_symmetric")])
def test_ways_to_resize_that_few_opsets_have(opset, coordinates, rounding):
    attrs = f'coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    text = IMAGE + f"<float[0] e = {{}}, int64[4] n = {{1, 2, 8, 2}}> {{ y = Resize<{attrs}>(x, e, e, n) }}"
    assert opset_of(round_trip(parse(opset, text))[1]) == opset


def test_group_norm_of_opset_18_has_a_scale_for_each_group():
    text = "g (float[2,4,3] x) => (float[2,4,3] y) <float[2] s = {2, 3}, float[2] b = {-1, 1}>"
    graph = npulab.load(parse(18, text + "{ y = GroupNormalization<num_groups = 2>(x, s, b) }"))
    feeds = random_feeds(graph)
    groups = feeds["x"].reshape(2, 2, 6)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    expected = (normal * [[2], [3]] + [[-1], [1]]).reshape(2, 4, 3).astype(np.float32)
    assert_agree(npulab.run(graph, feeds).values(), [expected])
    saved = to_onnx(graph)
    assert_agree(session(saved).run(None, feeds), [expected])
    assert opset_of(saved) == 18


def built(opset, make, dtype="float32"):
    builder = npulab.GraphBuilder()
    x = builder.input("x", dtype, ("n", 3, 4))
    graph = builder.build(y=make(builder, x))
    return npulab.Graph(graph.name, graph.inputs, graph.nodes, graph.outputs, marks={"opset": opset, "opset_limit": 99})


def int32(*entries):
    return np.array(entries, np.int32)


NEW_NODES = {
    "gelu": (11, 20, lambda b, x: b.op("Gelu", x)),
    "layer norm": (11, 17, lambda b, x: b.op("LayerNormalization", x, np.ones(4, np.float32))),
    "inner softmax": (9, 9, lambda b, x: b.op("Softmax", x, axis=1)),
    "negative axes": (9, 9, lambda b, x: b.op("Unsqueeze", b.op("Concat", x, x, axis=-1), [-1])),
    "computed bound": (9, 11, lambda b, x: b.op("Clip", x, b.op("ReduceMean", x, keepdims=0))),
    "strided slice": (9, 10, lambda b, x: b.op("Slice", x, [0], [4], [2], [2])),
    "wrapping pad": (11, 19, lambda b, x: b.op("Pad", x, [0, 0, 1, 0, 0, 1], mode="wrap")),
    "part of a shape": (11, 11, lambda b, x: b.op("Shape", x, start=-2)),
    "uneven split": (11, 11, lambda b, x: b.op("Split", x, axis=1, num_outputs=2)[1]),
    "gemm without bias": (9, 9, lambda b, x: b.op("Gemm", b.op("Flatten", x), np.ones((12, 2), np.float32))),
    "int32 shape": (13, 13, lambda b, x: b.op("Reshape", x, int32(0, 12))),
    "a true zero": (11, 14, lambda b, x: b.op("Reshape", b.op("Slice", x, [0], [0], [2]), [5, 0], allowzero=1)),
    "integer relu": (11, 14, lambda b, x: b.op("Relu", b.op("Cast", x, to="int32"))),
    "broadcast": (11, 11, lambda b, x: b.op("BroadcastTo", x, int32(-1, 2, -1, 3, -1))),
    "computed broadcast": (
        13,
        13,
        lambda b, x: b.op("BroadcastTo", b.op("ReduceSum", x), b.op("Cast", b.op("Shape", x), to="int32")),
    ),
    "broadcast by attribute": (9, 9, lambda b, x: b.op("BroadcastTo", b.op("ReduceSum", x), _shape_values=(2, 1, 5))),
    "phony ops": (
        13,
        13,
        lambda b, x: b.op("PhonyConcat", *b.op("PhonySplit", b.op("TensorMove", x), axis=2, num_outputs=2), axis=1),
    ),
}


@pytest.mark.parametrize("name", NEW_NODES)
def test_the_opset_rises_only_as_far_as_the_nodes_need(name):
    source, needed, make = NEW_NODES[name]
    graph = built(source, make)
    model = to_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    assert opset_of(model) == needed
    feeds = random_feeds(graph, n=2)
    assert_agree(session(model).run(None, feeds), list(npulab.run(graph, feeds).values()))


@pytest.mark.parametrize("op", ["Expm1", "Log1p"])
def test_ops_of_the_newest_opset_are_spelled_out_without_losing_digits(op):
    model = to_onnx(built(18, lambda b, x: b.op(op, x)))
    x = np.array([0, 1e-12, -1e-9, 1e-4, -0.3, -1, 1, 20, 80, 3e30, np.inf, np.nan], np.float32).reshape(1, 3, 4)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(session(model).run(None, {"x": x})[0], getattr(np, op.lower())(x), rtol=2e-6)
    assert opset_of(model) == 18


def test_what_no_opset_can_express_is_named_all_at_once():
    graph = built(18, lambda b, x: b.op("Cast", b.op("Abs", b.op("Neg", x)), to="float32"), "uint4")
    with pytest.raises(npulab.UnsupportedError) as refusal:
        to_onnx(graph)
    assert refusal.value.missing == ("op Abs with uint4 in ONNX", "op Neg with uint4 in ONNX")


@pytest.mark.parametrize(
    "dtype, end, tolerance", [("float16", 2.5, 1e-3), ("float32", 9, 2e-5), ("float64", 26, 1e-12)]
)
def test_erfc_is_saved_with_its_tail(dtype, end, tolerance):
    b = npulab.GraphBuilder()
    model = to_onnx(b.build(y=b.op("Erfc", b.input("x", dtype, ("n",)))))
    x = np.array([*np.linspace(-end, end, 999), np.inf, -np.inf, np.nan], dtype)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(found, scipy.special.erfc(x.astype("float64")), tolerance)


def test_a_range_of_fractions_is_as_long_as_in_onnxruntime():
    bounds = [np.float32([start, start + 1, 0.1]) for start in np.arange(10) / 10]
    model = parse(17, "g (float a, float b, float d) => (float[?] y) { y = Range(a, b, d) }")
    round_trip(model, *({name: np.asarray(number) for name, number in zip("abd", each)} for each in bounds))
