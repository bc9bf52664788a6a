"""Convolutions and pools against onnxruntime, on seeded random attributes."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import npulab
from npulab.ir import specialize


def build(op, arrays, outputs=1, **attrs):
    b = npulab.GraphBuilder("g")
    x = b.input("0", arrays[0].dtype, ("n", arrays[0].shape[1], *(f"s{axis}" for axis in range(2, arrays[0].ndim))))
    return b.build(*b.add(op, [x, *arrays[1:]], attrs, outputs=outputs).outputs)


def agree(op, arrays, outputs=1, **attrs):
    names, results = [str(index) for index in range(len(arrays))], ["y", "z"][:outputs]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in zip(names, arrays)
    ]
    node = helper.make_node(op, names, results, **attrs)
    proto = helper.make_graph([node], "g", inputs, list(map(helper.make_empty_tensor_value_info, results)))
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(zip(names, arrays)))
    graph = build(op, arrays, outputs, **attrs)
    sizes = {"n": len(arrays[0])} | {f"s{axis}": size for axis, size in enumerate(arrays[0].shape)}
    assert tuple(npulab.ir.dims.substitute(size, sizes) for size in graph.outputs[0].shape) == expected[0].shape
    assert specialize(graph, {"0": arrays[0].shape}).outputs[0].shape == expected[0].shape
    for mode, wide in (("step", False), ("step", True), ("jit", False)):
        for got, want in zip(npulab.run(graph, {"0": arrays[0]}, mode, wide=wide).values(), expected, strict=True):
            assert got.dtype == (np.float64 if wide and want.dtype.kind == "f" else want.dtype)
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=f"{mode} {wide} {attrs}")
    return expected


def draw(seed):
    rng = np.random.default_rng(seed)
    rank = (2, 1, 3, 2)[seed % 4]
    kernel = rng.integers(1, 4, rank)
    attrs = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if seed % 3 == 2:
        attrs["auto_pad"] = ("SAME_UPPER", "SAME_LOWER", "VALID")[seed // 3 % 3]
        attrs["strides"] = np.minimum(attrs["strides"], kernel).tolist()
    else:
        attrs |= {"pads": rng.integers(0, np.tile(kernel, 2)).tolist(), "dilations": rng.integers(1, 3, rank).tolist()}
    return rng, rng.normal(size=(2, 6, *rng.integers(5, 9, rank))).astype(np.float32), attrs


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op, seed):
    rng, x, attrs = draw(seed)
    group = (1, 2, 6, 1, 3)[seed % 5]
    channels = (2 * group, 6 // group) if op == "Conv" else (6, 2)
    w, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((*channels, *attrs["kernel_shape"]), 2 * group))
    if op == "ConvTranspose" and "pads" in attrs:
        attrs["output_padding"] = rng.integers(0, attrs["strides"]).tolist()
    agree(op, [x, w, bias][: 2 + seed % 2], group=group, **attrs)


@pytest.mark.parametrize("size", [8, 10])
def test_a_transposed_convolution_pads_itself_to_its_output_shape(size):
    x, w = np.random.default_rng(0).normal(size=(2, 2, 2, 3, 3)).astype(np.float32)
    agree("ConvTranspose", [x, w], strides=[3, 2], output_shape=[size, 6])


@pytest.mark.parametrize("seed", range(6))
def test_pools(seed):
    _, x, attrs = draw(seed)
    attrs["ceil_mode"] = int(seed % 2 and "pads" in attrs)
    agree("MaxPool", [x.round()], outputs=1 + seed % 2, storage_order=seed // 3 % 2, **attrs)
    agree("AveragePool", [x], **attrs)
    agree("AveragePool", [x], count_include_pad=1, **{key: attrs[key] for key in attrs.keys() - {"dilations"}})
    agree("LpPool", [x], p=1 + seed % 3, **attrs)


@pytest.mark.parametrize(("size", "kernel", "stride"), [(1, 2, 2), (2, 3, 2), (1, 3, 2), (1, 4, 2), (2, 4, 3)])
def test_a_pool_longer_than_its_axis(size, kernel, stride):
    x, attrs = draw(0)[1][..., :size, :4], {"kernel_shape": [kernel, 2], "strides": [stride, 2]}
    agree("MaxPool", [x], outputs=2, **attrs)
    agree("AveragePool", [x], count_include_pad=size - 1, **attrs)
    agree("LpPool", [x], **attrs)


def test_a_transposed_convolution_that_cuts_more_than_its_window():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((1, 2, 2, 5), (2, 2, 2, 4)))
    agree("ConvTranspose", [x, w], strides=[2, 1], pads=[1, 4, 2, 2])


def test_a_transposed_convolution_does_not_pad_for_a_stride_longer_than_its_window():
    x, w = np.random.default_rng(0).normal(size=(2, 2, 2, 2, 2)).astype(np.float32)
    agree("ConvTranspose", [x, w], strides=[3, 2], auto_pad="SAME_UPPER")


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("GlobalAveragePool", {}),
        ("GlobalMaxPool", {}),
        ("GlobalLpPool", {"p": 3}),
        ("LRN", {"size": 3, "alpha": 0.5, "bias": 2.0}),
        ("MaxPool", {"kernel_shape": [9, 9], "pads": [4] * 4}),
    ],
)
def test_wide_windows(op, attrs):
    agree(op, [draw(0)[1]], **attrs)


def test_an_average_on_which_onnx_and_onnxruntime_disagree_is_refused():
    x = np.ones((1, 1, 6), np.float32)
    graph = build("AveragePool", [x], kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1, count_include_pad=1)
    with pytest.raises(npulab.UnsupportedError, match="overhanging"):
        npulab.run(graph, {"0": x})


def test_unpooling_inverts_pooling():
    x, attrs = draw(0)[1][..., :4, :4], {"kernel_shape": [2, 2], "strides": [2, 2]}
    largest, indices = agree("MaxPool", [x], outputs=2, **attrs)
    agree("MaxUnpool", [largest, indices], **attrs)
    with pytest.raises(npulab.ExecutionError, match="out of range"):
        npulab.run(build("MaxUnpool", [largest, indices + x.size], **attrs), {"0": largest})


def test_quantized_convolutions():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (1, 4, 6, 6), np.uint8), rng.integers(0, 256, (6, 2, 3, 3), np.uint8)
    zero, scale, attrs = np.array(120, np.uint8), np.array(2**-6, np.float32), {"pads": [1, 0, 1, 2], "group": 2}
    agree("ConvInteger", [x, w, zero, zero], **attrs)
    scales, bias = 2 ** -np.arange(7, 13, dtype=np.float32), rng.integers(-999, 999, 6, np.int32)
    agree("QLinearConv", [x, scale, zero, w, scales, zero.repeat(6), scale, zero, bias], **attrs)


@pytest.mark.parametrize("mode", ["step", "jit"])
def test_an_empty_batch_and_nan_pass_through(mode):
    x, w = np.zeros((0, 2, 4, 4), np.float32), np.ones((3, 2, 3, 3), np.float32)
    assert npulab.run(build("Conv", [x, w]), {"0": x}, mode)["conv"].shape == (0, 3, 2, 2)
    pool = build("MaxPool", [x], kernel_shape=[2, 2], strides=[2, 2])
    assert npulab.run(pool, {"0": x}, mode)["maxpool"].shape == (0, 2, 2, 2)
    x = np.zeros((1, 2, 4, 4), np.float32)
    x[0, 1, 2, 0] = np.nan
    assert np.argwhere(np.isnan(npulab.run(pool, {"0": x}, mode)["maxpool"])).tolist() == [[0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"group": 2}, "take 4 channels, not 2"),
        ({"strides": [0, 1]}, "strides must be at least 1"),
        ({"pads": [1, 1]}, "pads must have 4 entries"),
        ({"kernel_shape": [2, 2]}, "does not fit"),
        ({"auto_pad": "same"}, "auto_pad must be"),
    ],
)
def test_attributes_that_do_not_fit_are_named(attrs, message):
    with pytest.raises(npulab.ShapeError, match=message):
        build("Conv", [np.ones((1, 2, 4, 4), np.float32), np.ones((4, 2, 3, 3), np.float32)], **attrs)
