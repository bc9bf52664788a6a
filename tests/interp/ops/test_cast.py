"""Conversions to and from the narrow types, against onnxruntime and ONNX's helpers."""

import numpy as np
import onnx
import pytest
from op_cases import case, graph_of, onnx_node, session

import npulab
from npulab.ir.core import dtypes

MODES = pytest.mark.parametrize("mode", ["step", "jit"])
VALUES = np.float32([0, -0.0, 0.3, 0.75, 1, 1.0625, -1.5, 2.5, 5, 17, 250, 448, 470, -1e3, 6e4, 1e9, np.inf, np.nan])


def bits(array):
    array = array.astype(np.float32)
    return np.where(np.isnan(array), np.nan, array).tobytes()


def run(cases, mode):
    return list(npulab.run(*graph_of(*cases), mode=mode).values())


@MODES
def test_float8_saturates_as_in_onnxruntime(mode):
    settings = [{"to": code, "saturate": saturate} for code in (17, 18, 19, 20) for saturate in (0, 1)]
    for attrs, actual in zip(settings, run([case("Cast", VALUES, **attrs) for attrs in settings], mode)):
        there_and_back = [onnx_node("Cast", ["x"], ["y"], attrs), onnx_node("Cast", ["y"], ["z"], {"to": 1})]
        (expected,) = session(there_and_back, {"x": VALUES}, ["z"]).run(None, {"x": VALUES})
        assert actual.dtype == dtypes.BY_CODE[attrs["to"]]
        assert bits(actual) == bits(expected), attrs


@MODES
@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_e8m0_rounds_as_onnx_does(round_mode, mode):
    x = np.float32([0, 1e-30, 0.3, 0.75, 1, 1.4, 1.5, 17, 3e38, np.nan])
    (actual,) = run([case("Cast", x, to="float8_e8m0fnu", round_mode=round_mode)], mode)
    assert bits(actual) == bits(onnx.numpy_helper.to_float8e8m0(x, True, round_mode))


@MODES
def test_every_dtype_converts_to_every_other(mode):
    # XLA has no float6, and compiling every pair takes long.
    sources = [dtype for dtype in dtypes.CODES if mode == "step" or dtypes.BITS[dtype] != 6]
    targets = sources if mode == "step" else [dtypes.FLOAT16, dtypes.INT64]
    pairs = [pair for source in sources for target in targets for pair in ((source, target), (target, source))]
    results = run([case("Cast", np.ones(2).astype(source), to=target) for source, target in pairs], mode)
    assert [(each.dtype, each.astype(float).tolist()) for each in results] == [(to, [1, 1]) for _, to in pairs]


@MODES
def test_narrow_integers_wrap_and_float4_saturates(mode):
    wrapped, small = run([case("Cast", [7, 8, -9, 200], to="int4"), case("Cast", VALUES[:10], to=23)], mode)
    assert wrapped.astype(int).tolist() == [7, -8, 7, -8]
    assert small.astype(float).tolist() == [0, 0, 0.5, 1, 1, 1, -1.5, 2, 4, 6]


@MODES
def test_floats_wrap_into_four_bits_as_in_onnxruntime(mode):
    (wrapped,) = run([case("Cast", [-9.0, -8.0, 7.0, 8.0, 15.0], to="int4")], mode)
    assert wrapped.astype(int).tolist() == [7, -8, 7, -8, -1]


def test_a_float_that_does_not_fit_gives_the_same_integer_in_both_modes():
    cases = [case("Cast", np.append(VALUES, [5e9, -1e19]), to=dtype) for dtype in dtypes.INTEGERS]
    for step, jit in zip(run(cases, "step"), run(cases, "jit")):
        np.testing.assert_array_equal(step, jit)


@MODES
@pytest.mark.parametrize(("dtype", "expected"), [("int4", [-8, -1, 1, 3, 7]), ("uint2", [0, 0, 1, 3, 3])])
def test_narrow_quantizers_round_to_even_and_saturate(dtype, expected, mode):
    one = np.ones(()).astype(dtype)
    (stored,) = run([case("QuantizeLinear", [-99, -0.75, 0.25, 1.25, 99], 0.5, one)], mode)
    (restored,) = run([case("DequantizeLinear", stored, 0.5, one)], mode)
    assert stored.astype(int).tolist() == expected
    assert restored.tolist() == [(step - 1) / 2 for step in expected]
