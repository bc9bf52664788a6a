import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import npulab
from npulab import GraphBuilder, TensorType, estimate

CACHE, ROWS = (4, 8, 4096, 128), (4, 8, 1, 128)


def written(op):
    b = GraphBuilder()
    cache, rows = b.input("cache", "float16", CACHE), b.input("rows", "float16", ROWS)
    if op == "Attention":
        operands = rows, rows, rows, None, cache, b.input("values", "float16", CACHE)
        return b.build(*b.op(op, *operands, outputs=3))
    if op == "ScatterND":
        return b.build(b.op(op, cache, b.input("places", "int64", (*ROWS[:3], 3)), rows))
    return b.build(b.op(op, cache, rows, axis=2))


def from_jax():
    shapes = (jax.ShapeDtypeStruct(shape, "float16") for shape in (CACHE, ROWS))
    update = lambda cache, rows, at: jax.lax.dynamic_update_slice(cache, rows, (0, 0, at, 0))  # noqa: E731
    return npulab.from_jax(update, *shapes, np.int32(5))


@pytest.mark.parametrize("op", ["TensorScatter", "ScatterND", "Concat", "Attention", "dynamic_update_slice"])
def test_only_the_new_rows_of_a_cache_move(op):
    graph = from_jax() if op == "dynamic_update_slice" else written(op)
    plain, compiled = estimate(graph), estimate(graph, compiled=True)
    caches = (1 + (op == "Attention")) * TensorType("float16", CACHE).nbytes

    def stored(cost):
        return sum(kernel.cost.work.written_bytes for kernel in cost.kernels)

    assert caches <= stored(plain) < 1.01 * caches and stored(compiled) < caches / 1000
    assert compiled.memory.peak_bytes < 1.01 * caches < plain.memory.peak_bytes


def test_a_cache_that_is_still_needed_is_copied_and_one_in_place_stays_cold():
    def cost(needs_the_old):
        b = GraphBuilder()
        cache = b.input("cache", "float16", CACHE)
        new = b.op("TensorScatter", cache, b.input("rows", "float16", ROWS))
        return estimate(b.build(new, b.op("Neg", cache if needs_the_old else new)), compiled=True)

    assert cost(True).kernels[0].cost.work.written_bytes == TensorType("float16", CACHE).nbytes
    assert cost(False).kernels[1].warm == (0,)


def layers(count=3):
    b = GraphBuilder("model")
    x = b.op(
        "Gather", b.constant(TensorType("float32", (99, 256))), b.input("ids", "int64", ("n",)), name="/embed/Gather"
    )
    for at in range(count):
        w = b.op("Transpose", b.constant(TensorType("float32", (256, 256)), name=f"w{at}"), name=f"/h.{at}/Transpose")
        x = b.op("Mul", b.op("MatMul", x, w, name=f"/h.{at}/a_module_with_a_very_long_name/MatMul"), 0.5)
        x = b.op("Softmax", x, name=f"/h.{at}/odds/Softmax")
    return b.build(x)


@pytest.mark.parametrize("chip", ["910b2", "310p"])
def test_a_weight_stays_in_l2_through_folding_and_layouts(chip):
    cost = estimate(layers(), chip, {"n": 8}, ["w1"], compiled=True)
    assert [kernel.warm[1] for kernel in cost.kernels if kernel.kind == "matmul"] == [0, 1, 0]
    with pytest.raises(npulab.InputError, match="'w9', which is no value"):
        estimate(layers(), chip, {"n": 8}, ["w9"], compiled=True)


def test_tied_embeddings_are_held_once():
    b = GraphBuilder()
    table = b.constant(TensorType("float16", (4096, 256)))
    rows = b.op("Gather", table, b.input("ids", "int64", (8,)))
    cost = estimate(b.build(b.op("MatMul", rows, b.op("Transpose", table))), compiled=True)
    assert cost.memory.weight_bytes == table.type.nbytes and len(cost.kernels) == 2


def test_a_causal_mask_outlives_the_weights():
    b = GraphBuilder()
    q, k, v = (b.input(name, "float32", (1, 2, 64, 16)) for name in "qkv")
    scores = b.op("Where", np.tri(64, dtype=bool), b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2))), -np.inf)
    (node,) = estimate(b.build(b.op("MatMul", b.op("Softmax", scores), v)), compiled=True).graph.nodes
    assert node.attrs["is_causal"]


def test_sizes_that_depend_on_data_are_still_guessed():
    b = GraphBuilder()
    found = b.op("NonZero", b.op("Relu", b.op("Neg", b.input("x", "float32", ("n", 30)))))
    cost = estimate(b.build(b.op("Abs", b.op("Neg", found))), shapes={"n": 10}, compiled=True)
    assert cost.kernels[0].op == "Neg+Relu" and "depends on data" in cost.kernels[-1].trust.reason


def test_the_report_groups_layers_and_shapes_in_80_columns():
    cost = estimate(layers(12), shapes={"n": 8}, compiled=True)
    assert [(row["layer"], row["count"], row["kernels"]) for row in cost.by_layer] == [
        ("embed", 1, 1),
        ("h.0-11", 12, 2),
    ]
    assert {row["op"]: (row["count"], row["where"]) for row in cost.by_shape}["Softmax"] == (12, "h.*/odds")
    for table in (cost.by_layer, cost.by_shape):
        assert sum(row["latency_us"] for row in table) == pytest.approx(cost.latency_us)
    text = str(cost)
    assert max(map(len, text.splitlines())) <= 80 and text.count("Softmax") == 1
    for shown in (text, cost._repr_html_()):
        assert "compiled; 80% interval {:,.1f} to {:,.1f} us".format(*cost.interval_us) in shown and "h.0-11" in shown
    assert "as written" in str(estimate(layers(), shapes={"n": 8}))


def test_a_sweep_compiles_each_case():
    rows = npulab.sweep(layers(), [{"n": 8}, {"n": 64}], chips=["310p"], compiled=True)
    assert [row["latency_us"] for row in rows] == [
        estimate(layers(), "310p", {"n": n}, compiled=True).latency_us for n in (8, 64)
    ]
    assert rows[0]["latency_us"] < npulab.sweep(layers(), [{"n": 8}], chips=["310p"])[0]["latency_us"]


def test_the_command_compiles_by_default_without_jax(tmp_path):
    npulab.save(graph := npulab.load("demo:cnn"), path := tmp_path / "model.onnx")
    shape = [2 if not isinstance(size, int) else size for size in graph.inputs[0].shape]
    shapes = {graph.inputs[0].name: shape}
    script = f"""
import sys, npulab, npulab.cli
npulab.estimate(npulab.load(sys.argv[2]), shapes={shapes}, compiled=True)
try:
    npulab.cli.main()
finally:
    assert "jax" not in sys.modules"""
    option = f"{graph.inputs[0].name}={'x'.join(map(str, shape))}"
    command = [sys.executable, "-c", script, "cost", path, "--shape", option, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert found["compiled"] and found == json.loads(
        json.dumps(estimate(graph, shapes=shapes, compiled=True).to_dict())
    )
    assert found["latency_us"] < estimate(graph, shapes=shapes).latency_us


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_jaxs_attention_in_16_bits_is_one_kernel_of_the_same_meaning(kv_heads):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 24, heads, 16)).astype(np.float16) for heads in (4, kv_heads, kv_heads))
    expected = jax.nn.dot_product_attention(*(each.astype(np.float32) for each in (q, k, v)), is_causal=True)
    shapes = (jax.ShapeDtypeStruct(each.shape, "bfloat16") for each in (q, k, v))
    cost = estimate(
        npulab.from_jax(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True), *shapes), compiled=True
    )
    assert [(kernel.op, kernel.dtype) for kernel in cost.kernels] == [("Attention", "bfloat16")]
    feeds = {value.name: each.astype(value.dtype) for value, each in zip(cost.graph.inputs, (q, k, v))}
    np.testing.assert_allclose(npulab.run(cost.graph, feeds)["output"].astype(np.float32), expected, atol=0.05)


@pytest.mark.parametrize("channels", [16, 128])
def test_convolutions_with_channels_last_are_one_chain(channels):
    """As Flax writes them. The larger layers' biases have lost their data by the time that they are moved."""
    b = GraphBuilder()
    x, row = b.input("x", "float32", (1, 8, 8, channels)), np.full(channels, 2, np.float32)
    for _ in range(2):
        x = b.op("Conv", b.op("Transpose", x, perm=(0, 3, 1, 2)), np.ones((channels, channels, 1, 1), np.float32))
        x = b.op("Add", b.op("Transpose", x, perm=(0, 2, 3, 1)), row)
        x = b.op("Relu", b.op("Mul", x, b.op("Reciprocal", b.op("Sqrt", row))))
    ops = [kernel.op for kernel in estimate(b.build(b.op("Transpose", x, perm=(0, 3, 1, 2))), compiled=True).kernels]
    assert ops == ["Transpose", "TransData", "Conv+Relu", "Conv+Relu", "TransData"]


@pytest.mark.parametrize(("chip", "kinds"), [("910b2", ["matmul", "elementwise"]), ("950pr", ["matmul"])])
def test_an_activation_joins_its_matmul_where_the_cube_has_a_path_to_the_vector_unit(chip, kinds):
    b = GraphBuilder()
    y = b.op("MatMul", b.input("x", "float16", (512, 512)), b.constant(TensorType("float16", (512, 512))))
    assert [kernel.kind for kernel in estimate(b.build(b.op("Gelu", y)), chip, compiled=True).kernels] == kinds


def test_quantized_weights_cost_the_same_as_an_input_and_as_a_constant():
    def kernels(is_input):
        b, shape = GraphBuilder(), (4096, 4096)
        levels = b.input("w", "int8", shape) if is_input else b.constant(TensorType("int8", shape))
        weights = b.op("DequantizeLinear", levels, b.constant(TensorType("float16", shape[1:])))
        cost = estimate(b.build(b.op("MatMul", b.input("x", "float16", (1, 4096)), weights)), compiled=True)
        return [(kernel.kind, kernel.latency_us) for kernel in cost.kernels]

    assert kernels(True) == kernels(False) and [kind for kind, _ in kernels(True)] == ["weight-only matmul"]


def test_a_convolution_keeps_its_name_when_it_takes_in_a_normalization():
    b = GraphBuilder()
    x = b.op("Conv", b.input("x", "float32", (1, 16, 8, 8)), np.ones((16, 16, 1, 1), "f"), name="/stem/conv/Conv")
    x = b.op("Relu", b.op("BatchNormalization", x, *[np.ones(16, "f")] * 4, name="/stem/bn/BatchNormalization"))
    cost = estimate(b.build(x), compiled=True)
    assert {row["op"]: row["where"] for row in cost.by_shape}["Conv+Relu"] == "stem/conv"
    assert [row["layer"] for row in cost.by_layer] == ["stem/conv"]


def test_the_fixpipe_requantizes_an_int8_convolution():
    def convolution(quantized):
        b, step = GraphBuilder(), np.float16(0.1)
        dtype = "int8" if quantized else "float16"
        factors = b.input("x", dtype, (8, 64, 56, 56)), b.constant(TensorType(dtype, (256, 64, 3, 3)))
        y = b.op("Relu", b.op("Conv", *(b.op("DequantizeLinear", x, step) if quantized else x for x in factors)))
        cost = estimate(b.build(b.op("QuantizeLinear", y, step) if quantized else y), compiled=True)
        return next(kernel.cost for kernel in cost.kernels if kernel.kind == "convolution")

    assert "vector" not in convolution(True).pipe_us
    assert convolution(True).latency_us < 0.8 * convolution(False).latency_us


def test_onnxruntimes_attention_on_a_cache_costs_what_the_standard_op_does():
    b = GraphBuilder()
    q, k = b.input("q", "float16", (4, 1, 32 * 128)), b.input("k", "float16", (4, 1, 8 * 128))
    caches = [b.input(name, "float16", CACHE) for name in ("keys", "values")]
    lengths = b.input("lengths", "int32", (4,)), b.input("total", "int32", ())
    b.op("com.microsoft.GroupQueryAttention", q, k, k, *caches, *lengths, num_heads=32, kv_num_heads=8, outputs=3)
    b.op("Attention", q, k, k, None, *caches, q_num_heads=32, kv_num_heads=8, is_causal=1, outputs=3)
    theirs, standard = (estimate(b.build(*node.outputs), compiled=True).kernels for node in b.nodes)
    assert [kernel.cost.work for kernel in theirs[1:]] == [kernel.cost.work for kernel in standard[1:]]
    assert theirs[0].cost.work.written_bytes == standard[0].cost.work.written_bytes
