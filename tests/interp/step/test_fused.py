"""Kernels built by hand, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import npulab
from npulab.ir import GraphBuilder
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.loop_nest.nest import ELEMENTWISE, View
from npulab.ir.loop_nest.unfuse import unfused
from npulab.support.errors import ExecutionError

MODES = pytest.mark.parametrize("mode", ["step", "jit", "unfused"])


def numbers(*shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def run(graph, inputs, mode, wide=False):
    if mode == "unfused":
        npulab.verify(graph := unfused(graph))
        assert not any(node.op.startswith("kernel.") for node in graph.nodes)
    return npulab.run(graph, inputs, "jit" if mode == "jit" else "step", wide=wide)


def result(k, mode="step", wide=False, **inputs):
    (array,) = run(k.build(), inputs, mode, wide).values()
    return array


@MODES
@pytest.mark.parametrize("wide", [False, True])
def test_softmax_of_a_transposed_load(mode, wide):
    k = KernelBuilder("softmax", rows=4, cols=7)
    t = k.load(k.data("x", "float32", (7, 4)), ("cols", "rows"))
    e = k.op("Exp", k.op("Sub", t, k.reduce("Max", t, "cols")))
    k.output(k.store(k.op("Div", e, k.reduce("Sum", e, "cols"))))
    x = numbers(7, 4)
    powers = np.exp(x.T.astype(float))
    np.testing.assert_allclose(
        result(k, mode, wide, x=x), powers / powers.sum(1, keepdims=True), 1e-13 if wide else 1e-6
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_load_reads_offset_plus_index_times_stride(seed):
    random = np.random.default_rng(seed)
    sizes, strides = random.integers(1, 5, 3).tolist(), random.integers(-7, 8, 3).tolist()
    dtype = ["int32", "float16", ml_dtypes.bfloat16][seed % 3]
    k = KernelBuilder(a=sizes[0], b=sizes[1], c=sizes[2])
    k.output(k.store(k.load(k.data("x", dtype, (10, 13)), repeats=sizes, strides=strides, offset=64)))
    expected = [64 + np.dot(index, strides) for index in np.ndindex(*sizes)]
    got = result(
        k, "jit" if seed < 4 else "unfused" if seed < 10 else "step", x=np.arange(130).reshape(10, 13).astype(dtype)
    )
    assert got.shape == tuple(sizes) and got.ravel().tolist() == expected


@MODES
def test_stores_permute_and_interleave(mode):
    k = KernelBuilder(i=2, j=3)
    t = k.load(k.data("x", "float32", (2, 3)))
    k.output(k.store(t, ("j", "i")), name="transposed")
    even, odd = k.store(t, strides=(6, 2)), k.store(k.op("Neg", t), strides=(6, 2), offset=1)
    k.output(even, odd, shape=(2, 6), name="woven")
    x = numbers(2, 3)
    got = run(k.build(), {"x": x}, mode)
    np.testing.assert_array_equal(got["transposed"], x.T)
    np.testing.assert_array_equal(got["woven"], np.stack([x, -x], -1).reshape(2, 6))


@MODES
def test_a_wrong_store_stride_overwrites_and_leaves_poison(mode):
    k = KernelBuilder(i=2, j=3)
    k.output(k.store(k.load(k.data("x", "float32", (2, 3))), strides=(2, 1)), shape=(6,))
    np.testing.assert_array_equal(result(k, mode, x=np.arange(6, dtype="f").reshape(2, 3)), [0, 1, 3, 4, 5, np.nan])


@MODES
def test_a_wrong_stride_on_chip_gives_wrong_numbers(mode):
    k = KernelBuilder(i=2, j=3)
    k.output(k.store(k.op("Neg", k.load(k.data("x", "int32", (2, 3))), strides=(2, 1))))
    assert result(k, mode, x=np.arange(6, dtype="int32").reshape(2, 3)).tolist() == [[0, -1, -3], [-3, -4, -5]]


def test_tensors_line_up_by_the_names_of_their_axes():
    k = KernelBuilder(i=3, j=3)
    x = k.data("x", "float32", (3, 3))
    flipped = k.add("Load", [x], View(("j", "i"), (3, 3), (3, 1)))
    k.output(k.store(k.op("Sub", k.load(x), flipped)))
    np.testing.assert_array_equal(result(k, x=numbers(3, 3)), numbers(3, 3) - numbers(3, 3).T)


def test_each_op_rounds_to_its_dtype_unless_the_run_is_wide():
    k = KernelBuilder(i=2)
    k.output(k.store(k.op("Sub", k.op("Add", k.load(k.data("x", "float16", (2,))), 2048), 2048)))
    x = np.array([0.5, 3.5], "float16")
    assert result(k, x=x).tolist() == [0, 4]
    assert result(k, wide=True, x=x).tolist() == [0.5, 3.5]


@MODES
@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min", "Prod", "Any", "All"])
def test_reductions(mode, op):
    x = numbers(2, 3, 4) > (1 if op == "Any" else -1) if op in ("Any", "All") else numbers(2, 3, 4)
    k = KernelBuilder(a=2, b=3, c=4)
    k.output(k.store(k.reduce(op, k.load(k.data("x", x.dtype, x.shape)), ("a", "c"))))
    np.testing.assert_allclose(result(k, mode, x=x), getattr(np, op.lower())(x, (0, 2), keepdims=True), 1e-5)


@MODES
def test_masked_fill(mode):
    k = KernelBuilder(i=5)
    t = k.load(k.data("x", "float32", (5,)))
    k.output(k.store(k.op("MaskedFill", t, k.op("Less", t, 0), 9)))
    np.testing.assert_array_equal(result(k, mode, x=numbers(5)), np.where(numbers(5) < 0, 9, numbers(5)))


def test_every_elementwise_tensor_op_has_a_kernel_op_or_a_formula():
    from npulab.ir import OPS, Trait
    from npulab.passes.kernel.formulas import FORMULAS

    tensor_ops = {name for name, op in OPS.items() if Trait.ELEMENTWISE in op.traits and op.level == "graph"}
    assert set(ELEMENTWISE.values()) <= tensor_ops - {"BitCast"} <= FORMULAS.keys()


def test_division_by_zero_names_the_kernel_and_the_node():
    k = KernelBuilder("ratio", i=2)
    t = k.load(k.data("x", "int32", (2,)))
    k.output(k.store(k.op("Div", t, t, name="quotient")))
    with pytest.raises(ExecutionError, match=r"'ratio'.*'quotient'.*division by zero"):
        result(k, x=np.array([1, 0], "int32"))


@MODES
def test_a_kernel_among_tensor_ops_survives_a_file(mode, tmp_path):
    k = KernelBuilder("scale", rows=2, cols=3)
    rows, gains = k.load(k.data("x", "float32", (2, 3))), k.load(k.data("g", "float32", (3,)))
    k.output(k.store(k.op("Maximum", k.op("Mul", rows, gains), -np.inf)))
    b = GraphBuilder(level="kernel")
    x = b.input("x", "float32", (2, 2))
    npulab.save(b.build(y=k.call(b, b.op("MatMul", x, numbers(2, 3)), numbers(3))), tmp_path / "k.npug")
    got = run(npulab.load(tmp_path / "k.npug"), {"x": numbers(2, 2)}, mode)["y"]
    np.testing.assert_allclose(got, numbers(2, 2) @ numbers(2, 3) * numbers(3), 1e-5)
