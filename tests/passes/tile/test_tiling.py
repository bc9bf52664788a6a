"""The tiling pass, against NumPy and against the hardware model's own counts."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tile_graphs import CHIP, SMALL, feeds_for

import npulab
from npulab import hw_model
from npulab.interp.tile.observation import observe_tiles
from npulab.interp.tile.poison import padding_reader
from npulab.ir import Value
from npulab.ir.core.layout import stored_as, to_storage
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.tile_program.program import read_program
from npulab.passes import Context
from npulab.passes.tile import TileKernels, UnrollTiles

SIZES = st.sampled_from([1, 2, 7, 16, 17, 31, 64, 97, 131])
QUICK = settings(max_examples=14, deadline=None, derandomize=True, database=None)


def lowered(graph, chip=CHIP):
    context = Context(chip)
    result = TileKernels().run(graph, context)
    npulab.verify(result)
    return result, context.notes


def assert_tiles_right(graph, chip, reference, tolerance=2e-5):
    """Lower a graph. It must give the reference's numbers, and hold and move what the model said beforehand."""
    before = hw_model.estimate(graph, chip)
    tiled, notes = lowered(graph, chip)
    assert [node.op for node in tiled.nodes] == ["tile.Kernel"], notes
    feeds = feeds_for(graph)
    (seen,) = observe_tiles(tiled, feeds).values()
    (kernel,) = before.kernels
    assert seen.peak_bytes == kernel.peak_bytes
    assert seen.moved_bytes == kernel.path_bytes
    assert seen.buffer_bytes == chip.buffers
    assert hw_model.estimate(tiled, chip).latency_us == before.latency_us
    wanted = reference(*(x.astype(np.float64) if x.dtype.kind not in "iub" else x for x in feeds.values()))
    wanted = wanted if isinstance(wanted, tuple) else (wanted,)
    wide = npulab.run(tiled, feeds, wide=True).values()
    for narrow, precise, expected in zip(seen.results, wide, wanted, strict=True):
        scale = max(np.abs(expected).max(), 1)
        assert narrow.shape == expected.shape
        np.testing.assert_allclose(narrow.astype(np.float64), expected, rtol=0, atol=tolerance * scale)
        np.testing.assert_allclose(precise, expected, rtol=0, atol=1e-12 * scale)
    return tiled


def one_op(op, *shapes, dtype="float32", **attrs):
    b = npulab.GraphBuilder()
    return b.build(b.op(op, *(b.input(f"x{i}", dtype, shape) for i, shape in enumerate(shapes)), **attrs))


@QUICK
@given(SIZES, SIZES, SIZES, st.sampled_from([1, 3]), st.sampled_from([CHIP, SMALL, hw_model.load_chip("310p")]))
def test_matmul_holds_and_moves_what_the_model_reported(m, n, k, batch, chip):
    assert_tiles_right(one_op("MatMul", (batch, m, k), (batch, k, n)), chip, np.matmul)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 19, 37), (37, 21)),
        ((19, 37), (3, 37, 21)),
        ((2, 1, 19, 37), (3, 37, 21)),
        ((37,), (2, 37, 5)),
        ((3, 5, 37), (37,)),
        ((37,), (37,)),
    ],
)
def test_batches_broadcast_and_vectors(left, right):
    assert_tiles_right(one_op("MatMul", left, right), SMALL, lambda a, b: np.asarray(a @ b))


@pytest.mark.parametrize(("trans_a", "trans_b", "bias"), [(0, 0, (41,)), (1, 0, (1, 41)), (0, 1, ()), (1, 1, (1,))])
def test_gemm(trans_a, trans_b, bias):
    shapes = (35, 53)[:: -1 if trans_a else 1], (53, 41)[:: -1 if trans_b else 1], bias
    graph = one_op("Gemm", *shapes, transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0)
    assert_tiles_right(graph, SMALL, lambda a, b, c: 0.5 * (a.T if trans_a else a) @ (b.T if trans_b else b) - 2 * c)


@pytest.mark.parametrize("addend", [(35, 41), (35, 1)])
def test_a_gemm_that_adds_a_matrix_becomes_two_kernels(addend):
    graph = one_op("Gemm", (35, 53), (53, 41), addend, beta=3.0)
    tiled, feeds = lowered(graph, SMALL)[0], feeds_for(graph)
    assert [node.op for node in tiled.nodes] == ["tile.Kernel"] * 2
    a, b, c = feeds.values()
    np.testing.assert_allclose(*npulab.run(tiled, feeds).values(), a @ b + 3 * c, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), (ml_dtypes.bfloat16, 8e-3), ("int32", 0)])
def test_matmul_dtypes(dtype, tolerance):
    assert_tiles_right(one_op("MatMul", (19, 131), (131, 21), dtype=dtype), SMALL, np.matmul, tolerance)


def test_int8_products_add_up_in_int32():
    graph = one_op("MatMulInteger", (19, 131), (131, 21), dtype="int8")
    assert_tiles_right(graph, SMALL, lambda a, b: a.astype(np.int32) @ b.astype(np.int32), 0)


def test_a_weight_in_fractal_nz():
    weight = np.random.default_rng(1).normal(size=(37, 21)).astype(np.float32)
    stored = stored_as(Value.of("w", weight).type, "FRACTAL_NZ")
    b = npulab.GraphBuilder(level="device")
    graph = b.build(b.op("MatMul", b.input("x", "float32", (19, 37)), Value("w", stored, to_storage(weight, stored))))
    tiled = assert_tiles_right(graph, SMALL, lambda x: x @ weight.astype(np.float64))
    assert tiled.nodes[0].inputs[1].type.format == "FRACTAL_NZ"


def softmax(rows, cols, dtype="float32"):
    k = KernelBuilder("softmax", rows=rows, cols=cols)
    x = k.load(k.data("x", dtype, (rows, cols)))
    e = k.op("Exp", k.op("Sub", x, k.reduce("Max", x, "cols")))
    k.output(k.store(k.op("Div", e, k.reduce("Sum", e, "cols"))), shape=(rows, cols))
    return k.build(), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)


def norm(rows, cols, dtype="float32"):
    """With an input that runs along the rows alone, one along the columns alone, and a second, reduced output."""
    k = KernelBuilder("norm", rows=rows, cols=cols)
    x, scale = k.load(k.data("x", dtype, (rows, cols))), k.load(k.data("scale", dtype, (cols,)))
    shift = k.load(k.data("shift", dtype, (rows,)), "rows")
    mean = k.op("Add", k.reduce("Mean", x, "cols"), shift)
    centred = k.op("Sub", x, mean)
    spread = k.op("Sqrt", k.op("Add", k.reduce("Mean", k.op("Mul", centred, centred), "cols"), 0.5))
    k.output(k.store(k.op("Mul", k.op("Div", centred, spread), scale)), shape=(rows, cols))
    k.output(k.store(mean), shape=(rows,))

    def reference(x, scale, shift):
        centred = x - (mean := x.mean(1) + shift)[:, None]
        return centred / np.sqrt((centred**2).mean(1, keepdims=True) + 0.5) * scale, mean

    return k.build(), reference


def turned(rows, cols):
    k = KernelBuilder("turned", batch=3, rows=rows, cols=cols)
    x, y = (
        k.load(k.data("x", "float32", (3, rows, cols))),
        k.load(k.data("y", "float32", (cols, rows)), ("cols", "rows")),
    )
    k.output(k.store(k.op("Add", x, y), ("cols", "batch", "rows")), shape=(cols, 3, rows))
    return k.build(), lambda x, y: (x + y.T).transpose(2, 0, 1)


def reversed_copy(rows, cols):
    k = KernelBuilder("reversed", rows=rows, cols=cols)
    data = k.data("x", "float32", (rows, 2 * cols))
    k.output(
        k.store(k.load(data, repeats=(rows, cols), strides=(2 * cols, -2), offset=2 * cols - 1)), shape=(rows, cols)
    )
    return k.build(), lambda x: x[:, ::-2]


def column_minimum(rows, cols):
    k = KernelBuilder("minimum", rows=rows, cols=cols)
    k.output(k.store(k.reduce("Min", k.load(k.data("x", "int32", (rows, cols))), "rows")), shape=(cols,))
    return k.build(), lambda x: x.min(0)


def full_sum(rows, cols):
    k = KernelBuilder("sum", rows=rows, cols=cols)
    k.output(k.store(k.reduce("Sum", k.op("Abs", k.load(k.data("x", "float32", (rows, cols)))))), shape=(1,))
    return k.build(), lambda x: np.abs(x).sum().reshape(1)


@pytest.mark.parametrize("make", [softmax, norm, turned, reversed_copy, column_minimum, full_sum])
@settings(QUICK, max_examples=8)
@given(rows=SIZES, cols=SIZES, chip=st.sampled_from([SMALL, CHIP]))
def test_a_fused_kernel_holds_and_moves_what_the_model_reported(make, rows, cols, chip):
    graph, reference = make(rows, cols)
    assert_tiles_right(graph, chip, reference)


@pytest.mark.parametrize("make", [softmax, norm])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 4e-3)])
def test_rows_longer_than_the_buffer_are_swept_in_pieces(make, dtype, tolerance):
    graph, reference = make(7, 1009, dtype)
    body = assert_tiles_right(graph, SMALL, reference, tolerance).nodes[0].attrs["body"]
    assert sum(node.op == "tile.Loop" for node in body.walk()) == 4  # over the rows, and three sweeps


def test_a_stored_scalar_becomes_a_fill():
    k = KernelBuilder("fill", rows=37, cols=61)
    k.output(k.store(k.scalar(2.5)))
    k.output(k.store(k.op("Add", k.load(k.data("x", "float32", (37, 61))), k.broadcast(k.op("Neg", k.scalar(1.0))))))
    assert_tiles_right(k.build(), SMALL, lambda x: (np.full((37, 61), 2.5), x - 1))


def test_the_graph_does_not_grow_with_the_tensor():
    sizes = [len(list(lowered(one_op("MatMul", (n, n), (n, n)))[0].walk())) for n in (33, 4099)]
    assert sizes[0] == sizes[1] < 20


def test_what_stays_whole_is_listed():
    k = KernelBuilder("halves", i=8)
    x = k.load(k.data("x", "float32", (8,)))
    k.output(k.store(x), k.store(x, offset=8), shape=(16,))
    b = npulab.GraphBuilder(level="kernel")
    joined = k.call(b, b.input("x", "float32", (8,)))
    graph = b.build(b.op("MatMul", b.op("CumSum", joined, 0, name="running"), np.ones((16, 3), np.float32)))
    tiled, notes = lowered(graph)
    assert [node.op for node in tiled.nodes] == ["kernel.Fused", "CumSum", "tile.Kernel"]
    assert "'halves'" in notes[0] and "one dense Store" in notes[0]
    assert notes[1] == "left whole: 1 CumSum: 'running'"
    assert notes[2].startswith("1 of 3 kernels are tiled")


def test_tiling_twice_changes_nothing():
    once = lowered(one_op("MatMul", (19, 37), (37, 21)))[0]
    assert lowered(once)[0] is once


@pytest.mark.parametrize("graph", [one_op("Gemm", (35, 53), (53, 41), (41,)), norm(7, 211)[0]], ids=["gemm", "norm"])
def test_unrolling_keeps_the_numbers_and_the_bytes(graph):
    looped, feeds = lowered(graph, SMALL)[0], feeds_for(graph)
    flat = UnrollTiles().run(looped, Context())
    assert "tile.Loop" not in {node.op for node in flat.walk()}
    (before,), (after,) = (observe_tiles(each, feeds).values() for each in (looped, flat))
    assert (after.peak_bytes, after.moved_bytes) == (before.peak_bytes, before.moved_bytes)
    assert {core for step in after.steps for core in step.cores} == {
        core for step in before.steps for core in step.cores
    }
    for ours, theirs in zip(after.results, before.results):
        np.testing.assert_array_equal(ours, theirs)


def test_a_large_kernel_keeps_its_loops():
    looped, context = lowered(one_op("MatMul", (35, 53), (53, 41)), SMALL)[0], Context()
    assert UnrollTiles(max_nodes=10).run(looped, context) is looped
    assert "keeps its loops" in context.notes[0]


def test_the_report_lists_only_nodes_of_the_graph():
    b = npulab.GraphBuilder()
    x = b.input("x", "float16", (1, 3, 5, 5))
    context = Context(CHIP)
    TileKernels().run(b.build(b.op("Conv", x, np.ones((5, 3, 3, 3), np.float16), name="conv")), context)
    assert [note for note in context.notes if note.startswith("left whole")] == []


def test_lowered_kernels_take_no_padding_as_valid_and_so_run_once():
    b = npulab.GraphBuilder()
    scores = b.op("MatMul", b.input("x", "float32", (17, 131)), b.input("w", "float32", (131, 97)))
    graph = npulab.optimize(b.build(b.op("Softmax", scores)), to="tile", chip=SMALL, check=False).graph
    assert [padding_reader(read_program(node.attrs["body"])) for node in graph.nodes] == [None, None]
