"""The rules against JAX on every pair of edge values, in step mode and in onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import npulab
from npulab.files import save

TABLE = np.arange(1, 25, dtype="float32").reshape(8, 3)
Preset = lax.DotAlgorithmPreset


def edge_pairs(dtype):
    """Two arrays of shape [64, 4] in which each of 16 values meets each, in a seeded order."""
    if dtype == "bool":
        edges = np.arange(16) % 3 == 0
    elif "int" in dtype:
        info = jnp.iinfo(dtype)
        numbers = [0, 1, -1, 2, -2, 3, 7, -8, -9, info.bits - 1, info.bits, 100]
        edges = np.array([*np.array(numbers).astype(dtype), info.min, info.min + 1, info.max - 1, info.max], dtype)
    else:
        largest = float(jnp.finfo(dtype).max)
        numbers = [
            0.0,
            -0.0,
            np.nan,
            -np.nan,
            np.inf,
            -np.inf,
            1,
            -1,
            0.5,
            -2.5,
            3,
            128,
            -129,
            300.7,
            largest,
            -largest,
        ]
        edges = np.array(numbers).astype(dtype)
    order = np.random.default_rng(0).permutation(256)
    return [grid.ravel()[order].reshape(64, 4) for grid in np.meshgrid(edges, edges)]


def moderate(x):
    """Without the values on which the order of a sum matters."""
    return jnp.where(abs(x) < 4, x, 1)


def functions(a, b):
    unary = lax.abs, lax.atanh, lax.erf, lax.erfc, lax.expm1, lax.floor, lax.log1p, lax.logistic, lax.round, lax.rsqrt
    activations = jax.nn.elu, jax.nn.hard_silu, jax.nn.mish, jax.nn.soft_sign, jax.nn.softmax
    return (
        *(f(a) for f in (*unary, *activations, lax.is_finite)),
        *(f(a, b) for f in (lax.atan2, lax.div, lax.max, lax.min, lax.ne, lax.pow, lax.rem)),
        *(lax.integer_pow(a, y) for y in (0, 3, -1, -2)),
        lax.platform_dependent(a, cpu=lax.neg, default=lax.abs),
    )


def narrow_functions(a, b):
    return lax.cbrt(a), jax.nn.softplus(a), lax.integer_pow(lax.sign(a), -2049), lax.pow(lax.sign(a), np.int32(2049))


def signs_of_zero(a, b):
    return [1 / f(a) for f in (lax.sign, lax.cbrt, jax.nn.relu, lambda x: jax.nn.relu(x * b))]


def integers(a, b):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    return (
        *(f(a, b) for f in (lax.div, lax.rem, *shifts)),
        *(f(a, np.array(divisor).astype(a.dtype)) for f in (lax.div, lax.rem) for divisor in (0, -1, 3)),
        *(a // b, a % b, lax.integer_pow(a, 70)),
    )


def totals(a, b):
    return lax.reduce_sum(a, (1,)), lax.reduce_sum(a, (0, 1)), lax.reduce_prod(a, (1,)), (a > b).sum(0)


def casts(a, b):
    return [lax.convert_element_type(a, to) for to in ("bool", "int8", "uint16", "int32", "uint32", "int64", "uint64")]


def precisions(a, b):
    return [1e8 * lax.reduce_precision(a * 1e-5, *bits) for bits in ((5, 10), (8, 23), (11, 52))]


def extremes(a, b):
    rows = np.arange(64) // 2
    shifted = a - a.max(1, keepdims=True)
    return a.argmax(1), a.T.argmin(0), a.max(1), a.min(1), shifted, a.at[rows].max(b), a.at[rows].min(b)


def orders(a, b):
    return (
        *(*lax.top_k(a, 3), *lax.top_k(a, 64, axis=0), *lax.sort((a, b), 0, num_keys=2)),
        *(jnp.argsort(a, 0), jnp.argsort(a, 1, descending=True)),
    )


def flags(a, b):
    return *lax.top_k(a, 2), jnp.argsort(a), a.argmax(1), a.at[np.arange(64) // 2].max(b), jnp.where(a, b, ~b)


def lookups(a, b):
    rows = lax.GatherDimensionNumbers((2,), (0,), (0,))
    return (
        *(lax.gather(TABLE, a[..., None], rows, (1, 3), mode=mode) for mode in ("clip", "fill", "promise_in_bounds")),
        *(jnp.asarray(TABLE)[a], jnp.take(TABLE, a, 1), jnp.take(TABLE.astype("int32"), a, 0)),
        *(jnp.take(TABLE * a[0, 0], np.array([-9, 2, 8]), 0), jnp.asarray(TABLE).at[a, b].add(1)),
        jax.vmap(lambda at: lax.dynamic_slice(TABLE, (at, at), (2, 2)))(a[:, 0]),
    )


def products(a, b):
    large, small = moderate(a) * 2**17, moderate(b) * 2**-10
    image, kernel = (abs(each[:, None]).astype("bfloat16") for each in (large, small[:2]))
    return (
        lax.dot(large, abs(small[:4]) * lax.sign(large[:1].T), preferred_element_type="float16"),
        lax.conv(image, kernel, (1,), "VALID", preferred_element_type="float16"),
        lax.dot(moderate(a), moderate(b)[:4], preferred_element_type="int32"),
        lax.dot(moderate(a), moderate(b)[:4], precision=Preset.F32_F32_F32),
    )


def empty_axes(a, b):
    return (
        *(*lax.top_k(a, 0), a[:0].sum(0), a[:0].max(0, initial=-np.inf), a[:, :0] @ b[:0], a[:0].argmax(1)),
        *lax.scan(lambda total, row: (total + row, total), a[0], b[:0]),
        lax.reduce_window(a, -np.inf, lax.max, (1, 6), (1, 3), "VALID"),
        lax.conv_general_dilated(a[:, None, :0], b[:1, None], (1,), [(3, 3)]),
    )


CASES = {
    functions: "float32",
    narrow_functions: "float16 bfloat16",
    signs_of_zero: "float32",
    integers: "int32 int8 uint16 int64",
    totals: "int32 int64",
    casts: "float32 float16 float64",
    precisions: "float32",
    extremes: "float32 float16",
    orders: "float32 float64 bfloat16",
    flags: "bool",
    lookups: "int32 int64 uint64",
    products: "float32",
    empty_axes: "float32",
}


@pytest.mark.parametrize(("function", "dtype"), [(f, dtype) for f, names in CASES.items() for dtype in names.split()])
def test_agrees_with_jax(function, dtype, tmp_path):
    a, b = edge_pairs(dtype)
    with jax.enable_x64(True):
        expected = jax.jit(function, compiler_options={"xla_allow_excess_precision": False})(a, b)
        graph = npulab.from_jax(function, a, b)
    runs = {"step mode": npulab.run(graph, {"a": a, "b": b}).values()}
    if dtype != "bfloat16":  # for which onnxruntime has few kernels
        save(graph, tmp_path / "model.onnx")
        runs["onnxruntime"] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"a": a, "b": b})
    for runtime, results in runs.items():
        for number, (got, want) in enumerate(zip(results, map(np.asarray, expected), strict=True)):
            label = f"result {number} in {runtime}"
            assert (got.dtype, got.shape) == (want.dtype, want.shape), label
            if jnp.issubdtype(want.dtype, jnp.floating):
                close = max(2 * float(jnp.finfo(want.dtype).eps), 1e-5)
                np.testing.assert_allclose(got.astype(float), want.astype(float), close, close / 10, err_msg=label)
            else:
                np.testing.assert_array_equal(got, want, label)


@pytest.mark.parametrize(
    ("function", "dtype", "named"),
    [
        (lambda x: lax.dot(x, x, precision=Preset.BF16_BF16_F32), "float32", "BF16_BF16_F32 on float32"),
        (lambda x: lax.dot(x, x, precision=Preset.TF32_TF32_F32), "float32", "TF32_TF32_F32"),
        (lambda x: lax.dot(x, x, precision=lax.DotAlgorithm(*[jnp.float16] * 3)), "float32", "dot algorithm"),
        (lambda x: x.astype("float8_e8m0fnu"), "float32", "to float8_e8m0fnu"),
        (lambda x: x.astype("int32"), "float4_e2m1fn", "float4_e2m1fn to int32"),
        (lambda x: lax.shift_right_logical(x, x), "int4", "shift_right_logical on int4"),
    ],
)
def test_what_would_differ_is_refused_by_name(function, dtype, named):
    with pytest.raises(npulab.UnsupportedError, match=named):
        npulab.from_jax(function, jax.ShapeDtypeStruct((2, 2), dtype))
