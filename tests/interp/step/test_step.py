"""Step mode's shared programs against NumPy, its determinism, and its cache."""

import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from scipy import special

import npulab
from npulab.interp import run_node, running
from npulab.interp.backend.xla import executable
from npulab.interp.step import nodes as step

RNG = np.random.default_rng(0)


def graph_of(op, *arrays, constants=(), **attrs):
    b = npulab.GraphBuilder()
    inputs = [b.input(f"x{at}", array.dtype, [None] * array.ndim) for at, array in enumerate(arrays)]
    return b.build(y=b.op(op, *inputs, *constants, **attrs))


def run(op, *arrays, **options):
    return npulab.run(graph_of(op, *arrays, **options), {f"x{at}": array for at, array in enumerate(arrays)})["y"]


def draw(*shape, dtype="float32"):
    return (RNG.normal(size=shape) * 5).astype(dtype)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((3, 1, 4, 5), (7, 5, 2)),
        ((4, 5), (1, 1, 5, 2)),
        ((2, 3, 40), (40, 6)),
        ((3, 600), (600, 7)),
        ((300, 300), (300, 9)),
        ((9, 300), (300, 300)),
        ((300, 20), (20, 30)),
        ((2, 0), (0, 3)),
        ((0, 2, 3), (3, 4)),
    ],
)
def test_products_of_every_form(a, b, dtype):
    a, b = draw(*a, dtype=dtype), draw(*b, dtype=dtype)
    np.testing.assert_allclose(run("MatMul", a, b), np.asarray(a @ b), 1e-9, strict=True)


def test_padding_never_meets_an_infinity():
    a = np.array([[np.inf, 1], [2, 3]], "float32")
    np.testing.assert_array_equal(run("MatMul", a, a), [[np.inf, np.inf], [np.inf, 11]])


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 2**15])
def test_arithmetic_is_as_written_at_every_size(size):
    x, scale = draw(size, 1), draw(1, 1)
    np.testing.assert_array_equal(run("Div", x, constants=[3.0]), x / np.float32(3))
    np.testing.assert_array_equal(run("Gemm", x, scale, x, alpha=0.3, beta=0.7), x * scale * 0.3 + x * 0.7)
    half = x.astype("float16")
    np.testing.assert_array_equal(run("Mul", half, half), half * half, strict=True)


@pytest.mark.parametrize(
    ("a", "b"), [((3, 5000), (5000,)), ((2, 70_000), (2, 1)), ((2, 9, 100, 90), (9, 1, 1)), ((400, 1), (1, 300))]
)
def test_broadcasts_across_chunks(a, b):
    a, b = draw(*a), draw(*b)
    np.testing.assert_array_equal(run("Sub", a, b), a - b, strict=True)


@pytest.mark.parametrize("shape", [(3, 1, 2), (70, 17, 16), (2, 300, 3), (2, 130, 130)])
def test_reductions_ignore_their_padding(shape):
    x = -np.abs(draw(*shape, dtype="float64"))
    np.testing.assert_allclose(run("Softmax", x, axis=1), special.softmax(x, 1), 1e-12)
    np.testing.assert_allclose(run("ReduceMean", x, constants=[[0, 1]], keepdims=0), x.mean((0, 1)), 1e-12)
    np.testing.assert_array_equal(run("ReduceMax", x, constants=[[1]], keepdims=0), x.max(1))


@pytest.mark.parametrize("rows", [6, 200])
def test_bits_do_not_depend_on_memory_layout(rows):
    x, w = draw(rows, 200), draw(200, 200)

    def unaligned(array):
        moved = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
        moved[...] = array
        return moved

    layouts = np.asfortranarray, unaligned, lambda array: array[::-1].copy()[::-1]
    for op, arrays in ("MatMul", [x, w]), ("Softmax", [x]), ("Tanh", [x]), ("LayerNormalization", [x, w[0]]):
        (node,) = graph_of(op, *arrays).nodes
        with running():
            results = [run_node(node, list(map(layout, arrays)))[0].tobytes() for layout in (np.array, *layouts)]
        assert len(set(results)) == 1, op


def test_a_chain_of_large_nodes_gives_the_bits_of_each_node_alone():
    b, x = npulab.GraphBuilder(), draw(2, 96, 200)
    y = b.op("Div", b.op("MatMul", b.input("x", x.dtype, x.shape), draw(200, 200)), draw(200))
    graph = b.build(b.op("Reshape", b.op("Tanh", y), b.op("Shape", y)))
    values = {name: value.data for name, value in graph.constants.items()} | {"x": x}
    with running():
        for node in graph.nodes:
            (values[node.output.name],) = run_node(node, [values[value.name] for value in node.inputs])
    for name, array in npulab.run(graph, {"x": x}, keep=list(graph.producers)).items():
        np.testing.assert_array_equal(array, values[name], strict=True)
    np.testing.assert_allclose(values["div"], x @ values["const"] / values["const_1"], 1e-3, 0.1)


def test_small_shapes_share_their_programs():
    def work(rows, width):
        x = draw(rows, width)
        run("LayerNormalization", run("Softmax", run("Gemm", x, x, transA=1)), x[0])

    work(2, 3)
    before = executable.cache_info().misses
    for rows, width in (1, 2), (7, 16), (30, 5):
        work(rows, width)
    assert executable.cache_info().misses == before


def test_the_users_jax_settings_change_nothing():
    x = draw(3, 7)
    with jax.disable_jit(), jax.debug_nans(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        graph = graph_of("LayerNormalization", x, constants=[np.full(7, np.nan, "float32")])
        assert all(np.isnan(npulab.run(graph, {"x0": x}, mode)["y"]).all() for mode in ("step", "jit"))


def test_wide_weights_are_freed_with_their_graph():
    gc.collect()
    x, room = draw(3), step._WIDENED.room
    graph = graph_of("Add", x, constants=[x])
    npulab.run(graph, {"x0": x}, wide=True)
    assert step._WIDENED.room == room
    npulab.run(graph, {"x0": x}, wide=True)
    assert step._WIDENED.room == room - 2 * x.nbytes
    del graph
    gc.collect()
    assert step._WIDENED.room == room


def test_a_recurrent_op_takes_one_program_for_all_batches_and_lengths():
    weights = draw(1, 8, 3), draw(1, 8, 2)
    run("LSTM", draw(5, 2, 3), constants=weights, hidden_size=2)
    programs = executable.cache_info().misses
    for steps, batch in ((1, 1), (17, 9), (40, 4)):
        run("LSTM", draw(steps, batch, 3), constants=weights, hidden_size=2)
    assert executable.cache_info().misses == programs


def test_threads_do_not_share_chunks():
    def sums_are_right(seed):
        a, b = np.random.default_rng(seed).normal(size=(2, 3, 30_000)).astype(np.float32)
        return all(np.array_equal(run("Add", a, b), a + b) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(sums_are_right, range(4)))
