"""Graphs as a user might write them. Those of `from_config` are in test_sharded_models.py."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.ir.contrib.experts import EXPERTS
from npulab.ir.sharding import SHARDED
from npulab.passes.parallel import Sharding, TensorParallel, shard

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 5, 16)).astype("float32")


def weight(*shape):
    return RANDOM.normal(0, 0.3, shape).astype("float32")


UP, DOWN, BIAS = weight(16, 24), weight(24, 16), weight(16)


def start():
    b = npulab.GraphBuilder()
    return b, b.input("x", "float32", ("batch", "length", 16))


def mlp(activation="Relu"):
    b, x = start()
    return b.build(y=b.op("Add", x, b.op("MatMul", b.op(activation, b.op("MatMul", x, UP)), DOWN)))


def exchanges(sharding):
    found = [node for node in sharding.program.nodes if node.op.startswith(("All", "ReduceScatter"))]
    return [node.attrs.get("reduction", "gather") for node in found]


def assert_same(whole, sharding, **feed):
    npulab.verify(sharding.device())
    expected, found = (npulab.run(graph, feed or {"x": X}) for graph in (whole, sharding.graph()))
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-5, strict=True)


def test_a_pair_of_layers_is_cut_by_columns_and_then_by_rows():
    result = npulab.optimize(mlp(), [TensorParallel(4)])
    assert result.verdict.status == "equivalent" and [node.op for node in result.graph.nodes] == [SHARDED]
    for mode in "step", "jit":
        y = npulab.run(result.graph, {"x": X}, mode=mode)["y"]
        np.testing.assert_allclose(y, X + np.maximum(X @ UP, 0) @ DOWN, atol=1e-5)
    third = Sharding.of(result.graph).device(2)
    assert [node.op for node in third.nodes] == ["MatMul", "Relu", "MatMul", "AllReduce", "Add"]
    up, down = (value.data for value in third.constants.values())
    assert np.array_equal(up, UP[:, 12:18]) and np.array_equal(down, DOWN[12:18])
    with pytest.raises(npulab.ExecutionError, match="needs all 4 devices"):
        npulab.run(third, {"x": X})


def test_shards_in_the_wrong_order_are_caught():
    sharding = shard(mlp(), 2)
    *others, rows = sharding.operand_cuts
    swapped = replace(sharding, operand_cuts=(*others, rows._replace(spans=rows.spans[::-1])))
    assert npulab.check(mlp(), swapped.graph()).status == "different"


def test_an_output_that_differs_between_devices_is_refused():
    sharding = shard(mlp(), 2)
    nodes = [replace(n, op="Identity", attrs={}) if n.op == "AllReduce" else n for n in sharding.program.nodes]
    with pytest.raises(npulab.GraphError, match="AllReduce or an AllGather is missing"):
        replace(sharding, program=replace(sharding.program, nodes=nodes)).graph()


def test_a_reduce_scatter_and_an_all_gather_make_an_all_reduce():
    sharding = shard(mlp(), 2)
    *before, total, last = sharding.program.nodes
    b = npulab.GraphBuilder()
    piece = b.op("ReduceScatter", total.inputs[0], devices=2, axis=-1)
    b.op("AllGather", piece, devices=2, axis=-1)
    nodes = [*before, b.nodes[0], replace(b.nodes[1], outputs=total.outputs), last]
    assert_same(mlp(), replace(sharding, program=replace(sharding.program, nodes=nodes)))


def test_a_bias_is_added_once_and_the_last_layer_is_gathered():
    b = npulab.GraphBuilder()
    x = b.op("Tanh", b.op("Gemm", b.input("x", "float32", ("rows", 16)), UP.T, weight(24), transB=1))
    x = b.op("Gemm", x, DOWN, BIAS, alpha=0.5, beta=2.0)
    graph = b.build(y=b.op("Softmax", b.op("Gemm", x, weight(16, 8), weight(8))))
    sharding = shard(graph, 4)
    assert exchanges(sharding) == ["sum", "gather"]
    assert_same(graph, sharding, x=X[0])


def test_attention_that_is_spelled_out_with_computed_shapes_and_a_bias_for_each_head():
    b, x = start()

    def heads(perm):
        y = b.op("MatMul", x, weight(16, 32))
        features = b.op("Div", b.op("Shape", y, start=2), 4)
        target = b.op("Concat", b.op("Shape", y, end=2), [4], features, axis=0)
        return b.op("Transpose", b.op("Reshape", y, target), perm=perm)

    scores = b.op("MatMul", heads((0, 2, 1, 3)), heads((0, 2, 3, 1)))
    slopes = b.op("Pad", b.op("ReduceSum", b.op("Slice", x, [0], [1], [0])), [0, 0, 0, 3, 0, 0])
    y = b.op("MatMul", b.op("Softmax", b.op("Add", scores, slopes)), heads((0, 2, 1, 3)))
    y = b.op("Reshape", b.op("Transpose", y, perm=(0, 2, 1, 3)), [0, 0, -1])
    graph = b.build(y=b.op("MatMul", y, weight(32, 16)))
    sharding = shard(graph, 2)
    assert exchanges(sharding) == ["sum"]
    assert_same(graph, sharding)


def test_a_fused_projection_is_cut_part_by_part():
    b, x = start()
    sizes = [32, 8, 8]
    fused = b.op("Concat", *(weight(16, size) for size in sizes), axis=1)
    q, k, v = b.op("Split", b.op("MatMul", x, fused), sizes, axis=-1)
    y, key, _ = b.op("Attention", q, k, v, q_num_heads=8, kv_num_heads=2, is_causal=1, outputs=3)
    graph = b.build(y=b.op("MatMul", y, weight(32, 16)), key=key)
    sharding = shard(graph, 4)
    assert exchanges(sharding) == ["sum"]
    assert [value.shape for value in sharding.device().constants.values()][:3] == [(16, 8), (16, 4), (16, 4)]
    assert_same(graph, sharding)


def four_bit(block_size, *shape):
    steps = RANDOM.integers(-7, 8, shape).astype("int8").astype("int4")
    return steps, weight(*shape[:-2], shape[-2] // block_size, shape[-1]) / 4


def test_four_bit_layers_are_cut_between_their_blocks():
    b, x = start()
    up, down = (b.op("DequantizeLinear", *four_bit(4, *w.shape), axis=0, block_size=4) for w in (UP, DOWN))
    graph = b.build(y=b.op("MatMul", b.op("Relu", b.op("MatMul", x, up)), down))
    assert_same(graph, shard(graph, 3))
    with pytest.raises(npulab.InputError, match=r"DequantizeLinear.* 6 does not divide"):
        shard(graph, 4)


@pytest.mark.parametrize(("block_size", "held"), [(4, (4, 16, 4)), (8, (2, 16, 8))])
def test_experts_are_cut_inside_or_else_handed_out_whole(block_size, held):
    b, x = start()
    shares, chosen = b.op("TopK", b.op("MatMul", x, weight(16, 4)), [2])
    steps, scales = zip(*(four_bit(block_size, 4, *shape) for shape in [(16, 8), (16, 8), (8, 16)]))
    graph = b.build(y=b.op(EXPERTS, x, chosen, shares, *steps, *scales, block_size=block_size))
    sharding = shard(graph, 2)
    assert exchanges(sharding) == ["sum"] and sharding.device().node("experts").inputs[3].shape == held
    assert_same(graph, sharding)


@npulab.define_op("test.sharding.Gated")
def gated(b, x, both, down=None, bias=None):
    gate, up = b.op("Split", b.op("MatMul", x, both), axis=-1, num_outputs=2)
    y = b.op("Mul", b.op("Swish", gate), up)
    y = b.op("MatMul", y, down) if down else y
    return b.op("Add", y, bias) if bias else y


@pytest.mark.parametrize("inside", [0, 1, 2])
def test_an_op_of_the_user_stays_one_node_unless_it_needs_a_collective_inside(inside):
    b, x = start()
    y = gated(b, x, weight(16, 48), *(DOWN, BIAS)[:inside])
    graph = b.build(y=y if inside else b.op("MatMul", y, DOWN))
    sharding = shard(graph, 3)
    assert exchanges(sharding) == ["sum"]
    assert (sharding.program.nodes[0].op == "test.sharding.Gated") == (inside < 2)
    assert_same(graph, sharding)


def test_a_layer_whose_columns_are_needed_together_stays_whole_and_the_step_says_so():
    (step,) = npulab.optimize(mlp("Softmax"), [TensorParallel(2)], check=False).steps
    assert "'matmul' stays whole" in step.notes[0] and "Softmax" in step.notes[0]
    sharding = Sharding.of(step.graph)
    assert exchanges(sharding) == ["gather"]
    assert_same(mlp("Softmax"), sharding)


def test_what_cannot_be_sharded_is_refused():
    with pytest.raises(npulab.InputError, match=r"over 5 devices: MatMul node 'matmul' .* 24 does not divide"):
        shard(mlp(), 5)
    with pytest.raises(npulab.InputError, match="sharded already"):
        shard(shard(mlp(), 2).graph(), 2)
    b, x = start()
    with pytest.raises(npulab.InputError, match="no linear layer"):
        shard(b.build(b.op("Relu", x)), 2)
    for devices in 0, 2.0, True:
        with pytest.raises(npulab.InputError, match="whole number"):
            TensorParallel(devices)
    with pytest.raises(npulab.PrecheckError, match="is sharded"):
        npulab.optimize(shard(mlp(), 2).graph(), to="device", shapes={"x": X.shape}, check=False)


def test_a_sharded_graph_is_saved_and_opened(tmp_path):
    npulab.save(shard(mlp(), 2).graph(), path := tmp_path / "sharded.npug")
    assert_same(mlp(), Sharding.of(npulab.load(path)))
    with pytest.raises(npulab.InputError, match="ONNX has no collectives"):
        npulab.save(npulab.load(path), tmp_path / "sharded.onnx")


def test_the_cut_of_the_last_layer_does_not_spread_back_along_a_residual():
    b, x = start()
    for _ in range(3):
        x = b.op("Sub", x, b.op("ReduceMean", x, [-1]))
    graph = b.build(y=b.op("Add", x, b.op("MatMul", b.op("Softmax", x), weight(16, 16))))
    sharding = shard(graph, 2)
    assert exchanges(sharding) == ["gather"]
    assert_same(graph, sharding)


def test_an_empty_input_gives_the_shape_that_it_does_in_the_whole_graph():
    b, x = start()
    flat = b.op("MatMul", b.op("Reshape", x, [-1, 16]), UP)
    graph = b.build(y=b.op("Reshape", flat, b.op("Concat", b.op("Shape", x, end=2), [24], axis=0)))
    for given in X, X[:0, :0]:
        assert_same(graph, shard(graph, 2), x=given)
