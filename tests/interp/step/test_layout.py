from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.ir import GraphBuilder, TensorType
from npulab.ir.analysis.inference import map_values
from npulab.ir.core.layout import stored_as, to_origin, to_storage
from npulab.support.errors import GraphError


def cdiv(a, b):
    return -(-a // b)


def by_formula(x, format, c0):
    """CANN's storage shapes and index formulas, one element at a time."""
    if format == "FRACTAL_NZ":
        *batch, rows, columns = x.shape
        shape = (*batch, cdiv(columns, c0), cdiv(rows, 16), 16, c0)
        places = [(*b, n // c0, m // 16, m % 16, n % c0) for *b, m, n in np.ndindex(x.shape)]
    elif x.ndim == 2:
        shape = (cdiv(x.shape[0], c0), cdiv(x.shape[1], 16), 16, c0)
        places = [(k // c0, n // 16, n % 16, k % c0) for k, n in np.ndindex(x.shape)]
    elif format == "NC1HWC0":
        shape = (x.shape[0], cdiv(x.shape[1], c0), *x.shape[2:], c0)
        places = [(n, c // c0, h, w, c % c0) for n, c, h, w in np.ndindex(x.shape)]
    else:
        filters, channels, height, width = x.shape
        shape = (cdiv(channels, c0) * height * width, cdiv(filters, 16), 16, c0)
        places = [((c // c0 * height + h) * width + w, n // 16, n % 16, c % c0) for n, c, h, w in np.ndindex(x.shape)]
    stored = np.zeros(shape, x.dtype)
    stored[tuple(np.transpose(places))] = x.ravel()
    return stored


def numbered(shape, dtype="float32"):
    return (1 + np.arange(np.prod(shape)) % 113).reshape(shape).astype(dtype)


@pytest.mark.parametrize("mode", ["step", "jit"])
@pytest.mark.parametrize(
    "format, shape, dtype, given_c0, c0",
    [
        ("FRACTAL_NZ", (2, 17, 35), "float16", None, 16),
        ("FRACTAL_NZ", (1, 33), "int8", None, 32),
        ("FRACTAL_NZ", (32, 16), "float32", 8, 8),
        ("NC1HWC0", (2, 19, 3, 5), "float32", None, 16),
        ("FRACTAL_Z", (18, 21, 2, 3), "bfloat16", None, 16),
        ("FRACTAL_Z", (35, 18), "int8", None, 32),
    ],
)
def test_trans_data_puts_each_element_where_cann_does(format, shape, dtype, given_c0, c0, mode):
    b = GraphBuilder(level="device")
    there = b.op("TransData", b.input("x", dtype, shape), dst_format=format, c0=given_c0)
    graph = b.build(there=there, back=b.op("TransData", there, dst_format="ND"))
    x = numbered(shape, dtype)
    out = npulab.run(graph, {"x": x}, mode)
    np.testing.assert_array_equal(out["there"], by_formula(x, format, c0), strict=True)
    np.testing.assert_array_equal(out["back"], x, strict=True)
    assert (there.shape, there.type.origin_shape, there.type.origin_format) == (out["there"].shape, shape, "ND")


def test_nhwc_origins_name_their_own_axes():
    x = numbered((2, 3, 5, 19))
    origin = TensorType("float32", x.shape, "NHWC")
    channels_first = x.transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(to_storage(x, stored_as(origin, "NCHW")), channels_first)
    blocked = stored_as(origin, "NC1HWC0")
    np.testing.assert_array_equal(to_storage(x, blocked), by_formula(channels_first, "NC1HWC0", 16))
    np.testing.assert_array_equal(to_origin(to_storage(x, blocked), blocked), x)


@pytest.mark.parametrize("mode", ["step", "jit"])
def test_ops_on_blocked_operands_keep_the_layout_and_zero_padding(mode):
    b = GraphBuilder(level="device")
    left, right = (
        b.op("TransData", b.input(name, "float32", shape), dst_format="FRACTAL_NZ")
        for name, shape in (("a", (5, 19)), ("b", (19, 33)))
    )
    graph = b.build(y=b.op("Add", b.op("MatMul", left, right), 1.0))
    a, w = numbered((5, 19)), numbered((19, 33))
    out = npulab.run(graph, {"a": a, "b": w}, mode)
    np.testing.assert_array_equal(out["y"], by_formula(a @ w + 1, "FRACTAL_NZ", 16))


def blocked_input(shape=(4, 40)):
    b = GraphBuilder(level="device")
    return b, b.op("TransData", b.input("x", "float32", shape), dst_format="FRACTAL_NZ", name="nz")


def test_the_verifier_holds_the_storage_shape_to_the_origin():
    b, nz = blocked_input()
    wrong = replace(nz, type=replace(nz.type, shape=(1, 3, 16, 16)))
    with pytest.raises(GraphError, match=r"'nz'.*storage shape \[3, ?1, ?16, ?16\]"):
        npulab.verify(map_values(b.build(nz), lambda value: wrong if value is nz else value))


def test_the_verifier_asks_for_a_missing_conversion():
    b, nz = blocked_input()
    with pytest.raises(GraphError, match=r"Reshape.*needs a TransData"):
        b.build(b.op("Reshape", nz, [160]))
    b, nz = blocked_input()
    with pytest.raises(GraphError, match="differ in layout"):
        b.build(b.op("Add", nz, b.inputs[0]))
    b, nz = blocked_input()
    with pytest.raises(GraphError, match="src_format is NC1HWC0"):
        b.build(b.op("TransData", nz, src_format="NC1HWC0", dst_format="ND"))


@pytest.mark.parametrize(
    "shape, attrs, cause",
    [
        ((8,), {"dst_format": "FRACTAL_NZ"}, "rank 1"),
        (("n", 8), {"dst_format": "FRACTAL_NZ"}, "fixed shape"),
        ((8, 8), {"dst_format": "FRACTAL_NZ", "c0": 0}, "positive"),
        ((8, 8), {"dst_format": "NZ"}, "unknown format"),
        ((1, 2, 3, 4), {"dst_format": "NHWC"}, "names no axes"),
    ],
)
def test_impossible_conversions_are_refused(shape, attrs, cause):
    b = GraphBuilder(level="device")
    with pytest.raises(GraphError, match=cause):
        b.op("TransData", b.input("x", "float32", shape), **attrs)
