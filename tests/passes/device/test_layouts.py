import random

import numpy as np
import onnxruntime
import pytest
from device_graphs import apply, assert_same_results, count, feeds_for, notes

import npulab
from npulab import hw_model
from npulab.files import load, save
from npulab.ir import GraphBuilder
from npulab.passes.device import CancelTransData, ChooseLayouts, FixShapes, PlanMemory, ZeroCopy
from npulab.support.errors import NpulabError


def weight(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("f") / 8


def small_network():
    b = GraphBuilder()
    x = b.op("Conv", b.input("x", "float32", (1, 3, 12, 12)), weight(32, 3, 3, 3), weight(32), pads=[1] * 4)
    x = b.op("MaxPool", b.op("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    branch = b.op("Add", b.op("Conv", x, weight(32, 32, 1, 1)), x)
    x = b.op("Concat", b.op("Mul", branch, weight(1, 32, 1, 1)), b.op("Sigmoid", x), axis=1, name="join")
    x = b.op("GlobalAveragePool", b.op("Conv", x, weight(20, 64, 3, 3)))
    return b.build(y=b.op("Gemm", b.op("Flatten", x), weight(7, 20), weight(7), transB=1))


def formats(graph, op):
    return [tuple(value.type.format for value in node.operands[:2]) for node in graph.nodes if node.op == op]


def test_a_chain_of_convolutions_is_converted_at_its_ends_only(tmp_path):
    graph = small_network()
    result = apply(graph).graph
    assert formats(result, "Conv") == [("NC1HWC0", "FRACTAL_Z")] * 3 and count(result, "TransData") == 2
    assert formats(result, "Gemm") == [("ND", "FRACTAL_NZ")] and result.node("join").marks["_no_task"]
    assert result.node("join").output.type.origin_shape == (1, 64, 6, 6)
    assert hw_model.estimate(result).latency_us < hw_model.estimate(graph).latency_us
    save(graph, tmp_path / "model.onnx")
    save(result, tmp_path / "device.npug")
    feeds = feeds_for(graph)
    (wanted,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    for mode in ("step", "jit", "memory"):
        found = npulab.run(load(tmp_path / "device.npug"), feeds, mode)["y"]
        assert abs(found - wanted).max() <= 1e-4 * abs(wanted).max()


def test_a_chain_stays_plain_where_padding_would_cost_more():
    b = GraphBuilder()
    x = b.op("Conv", b.input("x", "float32", (1, 16, 512, 512)), weight(1, 16, 1, 1))
    for _ in range(8):
        x = b.op("Tanh", x)
    graph = b.build(x)
    result = apply(graph, ChooseLayouts())
    assert formats(result.graph, "Tanh") == [("ND",)] * 8 and "costs more" in notes(result)
    forced = apply(graph, ChooseLayouts(force=True)).graph
    assert hw_model.estimate(forced).latency_us > hw_model.estimate(result.graph).latency_us


def two_matmuls():
    b = GraphBuilder()
    x = b.op("MatMul", b.input("x", "float32", (2, 5, 19)), weight(19, 33))
    return b.build(b.op("MatMul", b.op("Relu", x), weight(33, 7)))


@pytest.mark.parametrize("force, activations, conversions", [(False, "ND", 0), (True, "FRACTAL_NZ", 2)])
def test_matmuls(force, activations, conversions):
    graph = two_matmuls()
    result = apply(graph, ChooseLayouts(force), PlanMemory()).graph
    assert formats(result, "MatMul") == [(activations, "FRACTAL_NZ")] * 2
    assert count(result, "TransData") == conversions and apply(result, ChooseLayouts(force)).graph is result
    assert_same_results(graph, result)
    assert_same_results(graph, result, wide=True)


@pytest.mark.parametrize("chip, c0", [("310p", 16), ("910b2", 8), ("950pr", 8)])
def test_the_chip_sets_c0(chip, c0):
    result = apply(two_matmuls(), ChooseLayouts(force=True), chip=chip).graph
    assert {value.shape[-1] for value in result.constants.values()} == {c0}


def test_a_weight_is_never_held_twice():
    b = GraphBuilder()
    tied, shared = b.constant(weight(32, 32)), b.constant(weight(32, 32) + 1)
    x = b.op("MatMul", b.op("Gather", tied, b.input("ids", "int64", (4,))), tied)
    result = apply(b.build(b.op("MatMul", b.op("MatMul", x, shared), shared))).graph
    assert [value.type.format for value in result.constants.values()] == ["ND", "FRACTAL_NZ"]


@pytest.mark.parametrize(
    "chain, left",
    [
        ([("FRACTAL_NZ", None), ("ND", None)], 0),
        ([("NC1HWC0", None), ("FRACTAL_NZ", None), ("FRACTAL_Z", None), ("ND", None)], 0),
        ([("NC1HWC0", None), ("ND", None), ("NC1HWC0", None)], 1),
        ([("NC1HWC0", None), ("ND", None), ("NC1HWC0", 8)], 1),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_conversions_cancel(chain, left, is_constant):
    b = GraphBuilder(level="device")
    x = b.constant(weight(2, 19, 3, 5)) if is_constant else b.input("x", "float32", (2, 19, 3, 5))
    for format, c0 in chain:
        x = b.op("TransData", x, dst_format=format, c0=c0)
    graph = b.build(b.op("Neg", x))
    result = apply(graph, CancelTransData()).graph
    assert count(result, "TransData") == (0 if is_constant else left)
    assert_same_results(graph, result, "step")


def test_shapes_are_fixed_and_folded():
    b = GraphBuilder()
    x = b.input("x", "float32", ("n", 6))
    graph = b.build(b.op("Reshape", x, b.op("Concat", b.op("Mul", b.op("Shape", x, end=1), 2), [3], axis=0)))
    result = apply(graph, FixShapes(), shapes={"x": (5, 6)}).graph
    assert (result.level, [node.op for node in result.nodes], result.outputs[0].shape) == (
        "device",
        ["Reshape"],
        (10, 3),
    )
    assert_same_results(graph, result, "step")
    with pytest.raises(NpulabError, match="dimension n of input 'x' is unbound"):
        apply(graph)


def random_network(rng):
    b = GraphBuilder()
    pool = [b.input("x", "float32", (rng.choice([1, 2]), rng.choice([3, 16]), 4, 4))]
    for _ in range(rng.randrange(3, 10)):
        x, kind = rng.choice(pool[-3:]), rng.randrange(8)
        peer = rng.choice([each for each in pool if each.shape == x.shape])
        if kind < 2:
            y = b.op("Conv", x, weight(rng.choice([1, 3, 16]), min(x.shape[1], 16), 1, 1)) if x.shape[1] < 17 else x
        elif kind == 2:
            y = b.op("Where", b.op("Less", x, peer), x, 0.5)
        elif kind == 3:
            y = b.op("Mul", x, weight(*rng.choice([(4,), (1, 1, 4, 4), (1, x.shape[1], 1, 1), (1,)])))
        elif kind == 4:
            y = b.op("Concat", x, peer, axis=1)
        elif kind == 5:
            y = b.op("Cast", b.op("Cast", x, to=rng.choice(["float16", "int8"])), to="float32")
        else:
            y = b.op("MatMul", x, peer) if kind == 6 else b.op("Transpose", x, perm=[0, 1, 3, 2])
        pool.append(y)
    return b.build(*dict.fromkeys([pool[-1], rng.choice(pool)]))


@pytest.mark.parametrize("seed", range(12))
def test_forced_layouts_change_no_bit(seed):
    graph = random_network(random.Random(seed))
    result = apply(graph, ChooseLayouts(force=True), CancelTransData(), ZeroCopy(), PlanMemory()).graph
    assert_same_results(graph, result)
