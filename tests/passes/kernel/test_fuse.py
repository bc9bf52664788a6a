"""Fusion, against onnxruntime on the graph as it was."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import real_models

import npulab
from npulab.hw_model import estimate
from npulab.ir import GraphBuilder, specialize, verify
from npulab.ir.core.marks import NO_TASK
from npulab.ir.loop_nest.nest import FUSED, REDUCTIONS, LoopNest
from npulab.ir.loop_nest.unfuse import unfused
from npulab.passes import Context
from npulab.passes.base import schedule
from npulab.passes.kernel import ENGINES, FuseKernels, fuse, hardware_faults
from npulab.support.errors import ShapeError


def fused(graph, **options):
    after = FuseKernels(**options).run(graph, Context())
    verify(after)
    return after


def ops(graph):
    return " ".join(node.op.removeprefix("kernel.") for node in graph.nodes)


def inputs_for(graph):
    random = np.random.default_rng(0)
    return {value.name: (2 * random.normal(size=value.shape)).astype(value.dtype) for value in graph.inputs}


def assert_agrees_with_onnxruntime(before, after, folder, mode="step", tolerance=2e-5):
    npulab.save(before, folder / "before.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(folder / "before.onnx", options).run(None, inputs_for(before))
    for got, wanted in zip(npulab.run(after, inputs_for(before), mode).values(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def weights(*shape):
    return np.random.default_rng(len(shape)).uniform(0.5, 2, shape).astype("float32")


# Each takes x of shape [2, 6, 32], and comes with the sizes of the one kernel that it must become.
ONE_KERNEL = {
    "lone": (lambda b, x: b.op("Gelu", x), (384,)),
    "bias and residual": (lambda b, x: b.op("Add", b.op("Relu", b.op("Add", x, weights(32))), x), (12, 32)),
    "softmax": (lambda b, x: b.op("Softmax", b.op("Add", b.op("Div", x, 8.0), weights(2, 1, 32))), (2, 6, 32)),
    "log softmax": (lambda b, x: b.op("LogSoftmax", x), (12, 32)),
    "layer norm": (lambda b, x: b.op("LayerNormalization", x, weights(32), weights(32), outputs=3), (12, 32)),
    "rms norm": (lambda b, x: b.op("RMSNormalization", x, weights(6, 32), axis=1), (2, 192)),
    "batch norm": (lambda b, x: b.op("BatchNormalization", x, *[weights(6)] * 4), (2, 6, 32)),
    "group norm": (lambda b, x: b.op("GroupNormalization", x, weights(6), weights(6), num_groups=2), (2, 2, 3, 32)),
    "select and cast": (lambda b, x: b.op("Cast", b.op("Where", b.op("Less", x, 0), 7.0, x), to="int32"), (384,)),
    "clip": (lambda b, x: b.op("Mean", b.op("Clip", x, None, 1.0), x, b.op("Max", x, 0.0, 0.5)), (384,)),
    "heads": (
        lambda b, x: b.op("Transpose", b.op("Reshape", b.op("Add", x, weights(32)), [2, 6, 2, 16]), perm=(0, 2, 1, 3)),
        (2, 2, 6, 16),
    ),
    "slice": (lambda b, x: b.op("Neg", b.op("Slice", x, [-2, 8], [-99, 24], [1, 2], [-2, 1])), (2, 3, 16)),
    "gate": (lambda b, x: b.op("Mul", b.op("Slice", x, [0], [16], [2]), b.op("Slice", x, [16], [32], [2])), (12, 16)),
    "expand": (lambda b, x: b.op("Tanh", b.op("Expand", x, [3, 2, 6, 32])), (3, 384)),
    "full reduction": (lambda b, x: b.op("ReduceL2", b.op("Exp", x), keepdims=0), (384,)),
    "centred": (lambda b, x: b.op("Sub", x, b.op("Unsqueeze", b.op("ReduceMean", x, [2], keepdims=0), [2])), (12, 32)),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_what_becomes_one_kernel(case, tmp_path):
    build, sizes = ONE_KERNEL[case]
    b = GraphBuilder()
    results = build(b, b.input("x", "float32", (2, 6, 32)))
    before = b.build(*results) if isinstance(results, tuple) else b.build(results)
    after = fused(before)
    assert (ops(after), after.level, after.nodes[0].attrs["sizes"]) == ("Fused", "kernel", sizes)
    assert_agrees_with_onnxruntime(before, after, tmp_path, "jit" if case in ("heads", "slice", "softmax") else "step")


def random_graph(seed):
    random = np.random.default_rng(seed)
    b = GraphBuilder()
    values = [b.input("x", "float32", [(4, 4), (2, 6, 2), (3, 4, 1, 6), (4, 2, 4), (1,)][seed % 5])]

    def pick(items):
        return items[random.integers(len(items))]

    def reshaped(x):
        shape, left = [], x.type.size
        for _ in range(random.integers(3)):
            shape.append(pick([size for size in range(1, left + 1) if left % size == 0]))
            left //= shape[-1]
        return b.op("Reshape", x, [*shape, left])

    def axis(x):
        return int(random.integers(x.rank))

    makers = [
        lambda x: b.op(pick(["Tanh", "Neg", "Relu"]), x),
        lambda x: b.op(pick(["Add", "Sub", "Max"]), x, pick(values)),
        lambda x: b.op(pick(["Add", "Sub"]), pick(values[-4:]), x),
        lambda x: b.op("Mul", weights(*[pick([1, size]) for size in x.shape]), x),
        lambda x: b.op("Transpose", x, perm=random.permutation(x.rank).tolist()),
        lambda x: b.op(
            pick(["ReduceSum", "ReduceMax", "ReduceMean"]), x, [axis(x)], keepdims=int(x.rank == 1 or pick([0, 1]))
        ),
        lambda x: b.op("Softmax", x, axis=axis(x)),
        lambda x: b.op("Slice", x, [-1], [-99], [axis(x)], [pick([-1, -2])]),
        lambda x: b.op("Expand", x, [pick([1, 2]) if size == 1 else size for size in x.shape]),
        lambda x: b.op("CumSum", x, np.array(axis(x))),
        reshaped,
    ]
    while len(values) < 14:
        try:
            value = pick(makers)(pick(values[-3:]))
        except ShapeError:
            continue
        values.append(value)
    read = {value.name for node in b.nodes for value in node.operands}
    return b.build(*[value for value in values[1:] if value.name not in read or random.random() < 0.15])


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_fan_out(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(fuse, "_price", lambda nodes, chip: 0)  # fuse all that can be fused
    before = random_graph(seed)
    after = npulab.optimize(before, schedule(ENGINES), check=False).graph
    assert_agrees_with_onnxruntime(before, after, tmp_path, tolerance=1e-4)
    assert_agrees_with_onnxruntime(before, unfused(after), tmp_path, tolerance=1e-4)
    assert hardware_faults(after) == [] and FUSED in [node.op for node in after.nodes]
    for nest in (LoopNest.of(node) for node in after.nodes if node.op == FUSED):
        reduced = {nest.reduced(node) for node in nest.body.nodes if node.op in REDUCTIONS}
        assert nest.is_regular and len(reduced) <= 1
        for store in (node for node in nest.body.nodes if node.op == "kernel.Store"):
            lacking = {at for at, repeat in enumerate(nest.view(store.output).repeats) if repeat < nest.sizes[at]}
            assert not lacking.difference(*reduced)
        assert all(axes == tuple(range(len(nest.axes))[-len(axes) :]) for axes in reduced)


def test_no_cycle_forms_round_a_node_that_stays():
    b = GraphBuilder()
    a = b.op("Relu", b.input("x", "float32", (8, 8)))
    assert ops(fused(b.build(b.op("Add", a, b.op("MatMul", a, a))))) == "Fused MatMul Fused"


def test_no_cycle_forms_between_two_kernels():
    b = GraphBuilder()
    p, q = b.op("Relu", b.input("x", "float32", (8, 8))), b.op("Tanh", b.input("y", "float32", (8, 8)))
    graph = b.build(b.op("Add", p, b.op("MatMul", q, q)), b.op("Add", q, b.op("MatMul", p, p)))
    assert npulab.check(graph, fused(graph)).status == "equivalent"


def test_control_edges_and_no_task_nodes_survive():
    b = GraphBuilder(level="device")
    x = b.input("x", "float32", (8, 8))
    first, second = b.op("Relu", x, name="first"), b.op("Tanh", x, name="second", after=["first"])
    joined = b.op("Concat", b.op("Neg", first), second, axis=0, name="joined", marks={NO_TASK: True})
    before = b.build(b.op("Exp", b.op("TensorMove", joined)))
    after = fused(before)
    assert ops(after) == "Fused Fused Fused Concat TensorMove Fused"
    assert after.node("second").after == ("first",) and after.node("joined") is before.node("joined")


def test_a_small_shared_result_gets_a_kernel_of_its_own():
    b = GraphBuilder()
    mask = b.op("Mul", b.op("Neg", b.input("mask", "float32", (32,))), 9.0)
    scores = b.op("Div", b.input("x", "float32", (8, 32)), 8.0)
    after = fused(b.build(b.op("Softmax", b.op("Add", scores, mask)), mask))
    assert [node.attrs["sizes"] for node in after.nodes] == [(32,), (8, 32)]


def test_a_view_that_others_read_stays_free():
    b = GraphBuilder()
    a = b.op("Relu", b.input("x", "float32", (8, 8)))
    after = fused(b.build(a, b.op("Reshape", a, [64])))
    assert ops(after) == "Fused Reshape" and len(after.nodes[0].outputs) == 1


def test_what_is_known_at_compile_time_or_empty_stays():
    b = GraphBuilder()
    x, empty = b.input("x", "float32", (4, 6)), b.input("empty", "float32", (0, 3))
    graph = b.build(b.op("Reshape", x, b.op("Mul", b.op("Shape", x), [1, 1])), b.op("Relu", empty))
    assert fused(graph).nodes == graph.nodes


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_elementwise_ops_fuse_in_a_blocked_layout(format):
    b = GraphBuilder(level="device")
    blocked = b.op("TransData", b.input("x", "float32", (1, 5, 3, 3), format), dst_format="NC1HWC0")
    before = b.build(b.op("TransData", b.op("Exp", b.op("Add", blocked, 1.0)), dst_format=format))
    after = fused(before)
    assert ops(after) == "TransData Fused TransData" and after.nodes[1].output.type.format == "NC1HWC0"
    x = inputs_for(before)["x"]
    for graph in (after, unfused(after)):
        verify(graph)
        np.testing.assert_allclose(*npulab.run(graph, {"x": x}).values(), np.exp(x + 1), 1e-6)


def test_a_batch_norm_fuses_in_a_blocked_layout():
    b = GraphBuilder(level="device")
    blocked = b.op("TransData", b.input("x", "float32", (2, 5, 3, 3), "NCHW"), dst_format="NC1HWC0")
    normed = b.op("BatchNormalization", blocked, *[weights(5)] * 4, epsilon=0)
    after = fused(b.build(b.op("TransData", b.op("Relu", normed), dst_format="NCHW")))
    x, w = inputs_for(after)["x"], weights(5)[:, None, None]
    assert ops(after) == "TransData Fused TransData"
    np.testing.assert_allclose(*npulab.run(after, {"x": x}).values(), np.maximum((x - w) * w**0.5 + w, 0), 1e-5, 1e-6)


def test_a_group_that_does_not_pay_is_cut(monkeypatch):
    def dear_when_long(node, chip):
        return [SimpleNamespace(latency_us=100 if node.op == FUSED and len(node.attrs["body"].nodes) > 5 else 1)]

    monkeypatch.setattr(fuse, "price_node", dear_when_long)
    b = GraphBuilder()
    x = b.input("x", "float32", (64,))
    assert ops(fused(b.build(b.op("Neg", b.op("Exp", b.op("Tanh", b.op("Relu", x))))))) == "Fused Fused"


def test_a_float16_norm_still_computes_in_float32():
    b = GraphBuilder()
    before = b.build(b.op("LayerNormalization", b.input("x", "float16", (4, 64)), np.ones(64, "float16")))
    after = fused(before)
    x = (300 * inputs_for(before)["x"]).astype("float16")
    exact = (x - x.mean(1, float, keepdims=True)) / x.std(1, float, keepdims=True)
    assert ops(after) == "Fused" and hardware_faults(after) == []
    np.testing.assert_allclose(*npulab.run(after, {"x": x}).values(), exact, 1e-3, 1e-4)


def test_a_reduction_that_the_chip_lacks_stays_whole_with_a_note():
    b = GraphBuilder()
    graph = b.build(b.op("ReduceMax", b.op("Neg", b.input("x", "int64", (4, 64))), [1], name="top"))
    result = npulab.optimize(graph, [FuseKernels()])
    assert ops(result.graph) == "Fused ReduceMax" and "'top' stays whole" in result.steps[0].notes[0]


def test_fusion_lowers_the_estimate():
    b = GraphBuilder()
    x = b.input("x", "float32", (512, 768))
    before = b.build(b.op("Add", b.op("Gelu", b.op("Add", x, weights(768))), x))
    assert estimate(fused(before)).latency_us < 0.7 * estimate(before).latency_us


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    b = GraphBuilder()
    x = b.input("x", "float32", (64,))
    for _ in range(100):
        x = b.op("Tanh", x)
    assert len(fused(b.build(x), max_nodes=10).nodes) == 10


@pytest.mark.parametrize(("demo", "shape"), [("mlp", (3, 64)), ("cnn", (1, 3, 32, 32)), ("transformer", (1, 32, 64))])
def test_the_whole_pipeline_on_the_demos(demo, shape, tmp_path):
    before = npulab.load(f"demo:{demo}")
    shapes = {before.inputs[0].name: shape}
    result = npulab.optimize(before, check=False, to="kernel", shapes=shapes)
    assert result.graph.level == "kernel" and FUSED in [node.op for node in result.graph.nodes]
    for mode in ("step", "memory"):
        assert_agrees_with_onnxruntime(specialize(before, shapes), result.graph, tmp_path, mode, 1e-4)


@pytest.mark.models
def test_minilm_is_matmuls_gathers_and_kernels():
    path, feeds = real_models.path("minilm"), real_models.feeds("minilm", 2, 16)
    result = npulab.optimize(npulab.load(path), to="kernel", shapes=real_models.shapes("minilm", 2, 16))
    assert {step.outcome for step in result.steps} == {"equivalent", "unchanged"}
    assert all(step.verdict.status == "equivalent" for step in result.steps) and result.verdict
    launched = {kernel.name for kernel in estimate(result.graph).kernels}
    ops = {node.op for node in result.graph.nodes if node.name in launched}
    assert {"MatMul", "Attention", FUSED} <= ops <= {"MatMul", "Gemm", "Gather", "Attention", FUSED}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(*npulab.run(result.graph, feeds).values(), expected, atol=1e-4)
