"""Ops of a user's own, from their definition down to tiles and files."""

import json
import subprocess
import sys
from dataclasses import replace

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx_oracle import assert_agree, parse, session

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.hw_model import sweep
from npulab.passes.graph import InlineFunctions

RNG = np.random.default_rng(0)
X, Z, W = (RNG.standard_normal(shape).astype("f") for shape in ((5, 24), (5, 24), (24, 24)))
FEEDS = {"x": X, "z": Z}


@npulab.define_op("test.npu.Gated")
def gated(b, x, gate, *, beta: float = 1.0):
    return b.op("Mul", x, b.op("Sigmoid", b.op("Mul", gate, beta)))


@npulab.define_op("test.npu.Dense")
def dense(b, x, weights, bias=None):
    product = b.op("MatMul", x, weights)
    product = b.op("Add", product, bias) if bias else product
    return gated(b, product, product, beta=1.7), product


def reference(x, gate, beta=1.5):
    return x / (1 + np.exp(-beta * gate))


def graph_of(make, rows="n", dtype="float32", width=24):
    b = npulab.GraphBuilder()
    return b.build(y=make(b, *(b.input(name, dtype, (rows, width)) for name in "xz")))


def pieces(b, x, z):
    return b.op("Mul", x, b.op("Sigmoid", b.op("Mul", z, 1.5)), name="gate")


def fused(b, x, z):
    return b.op("test.npu.Gated", x, z, beta=1.5, name="gate")


def two_layers(b, x, z):
    return gated(b, dense(b, x, W, W[0])[0], dense(b, z, W)[1], beta=0.5)


def two_layers_in_numpy():
    first = X @ W + W[0]
    return reference(reference(first, first, 1.7), Z @ W, 0.5)


class Fuse(npulab.RewritePass):
    order = 1

    def rewrite(self, node, rw):
        if node.op == "Mul" and (sigmoid := rw.producer(node.inputs[1], "Sigmoid")):
            operands = node.inputs[0], rw.producer(sigmoid.inputs[0], "Mul").inputs[0]
            return rw.op("test.npu.Gated", *operands[:: self.order], beta=1.5)


@pytest.mark.parametrize(
    "mode, wide", [("step", False), ("step", True), ("jit", False), ("jit", True), ("memory", False)]
)
def test_it_runs_in_every_mode(mode, wide):
    graph = npulab.optimize(graph_of(two_layers, 5), to="device" if mode == "memory" else "graph", strict=True).graph
    assert [node.op for node in graph.nodes if node.decomposition] == [dense.name, dense.name, gated.name]
    found = npulab.run(graph, FEEDS, mode, wide=wide)["y"]
    np.testing.assert_allclose(found, two_layers_in_numpy(), 1e-4, 1e-5)


def test_it_has_a_gradient():
    function = npulab.to_jax(graph_of(fused))
    np.testing.assert_allclose(jax.grad(lambda x: function(x, Z)["y"].sum())(X), reference(1, Z), 1e-5)


def test_it_stays_one_node_through_the_passes_until_it_is_inlined():
    result = npulab.optimize(graph_of(pieces), [Fuse, "default"], strict=True)
    assert [(node.op, node.attrs["beta"]) for node in result.graph.nodes] == [("test.npu.Gated", 1.5)]
    inlined = npulab.optimize(result.graph, ["inline-functions"], strict=True).graph
    assert [(node.op, node.origin.node) for node in inlined.nodes] == [(op, "gate") for op in ("Mul", "Sigmoid", "Mul")]
    some = npulab.optimize(graph_of(two_layers), [InlineFunctions(ops=("test.npu.Dense",))]).graph
    assert [node.op for node in some.nodes].count("test.npu.Gated") == 3


def test_swapped_operands_are_caught_at_the_op_itself():
    class Swapped(Fuse):
        order = -1

    with pytest.raises(npulab.EquivalenceError) as caught:
        npulab.optimize(graph_of(pieces), [Swapped])
    verdict = caught.value.verdict
    assert (verdict.location.node, verdict.location.op) == ("gate", "test.npu.Gated") and verdict.location.inner
    x, z = verdict.counterexample["x"], verdict.counterexample["z"]
    assert not np.allclose(reference(x, z), reference(z, x))


def test_also_between_layers():
    def layers(order):
        def make(b, x, z):
            return b.op("MatMul", gated(b, *[b.op("MatMul", x, w) for w in (W, W.T)][::order], name="gate"), W)

        return graph_of(make)

    assert npulab.check(layers(1), layers(-1)).location.node == "gate"


def test_a_copy_with_other_attributes_never_keeps_the_old_body():
    class Steeper(npulab.RewritePass):
        repeats = False

        def rewrite(self, node, rw):
            return replace(node, attrs={**node.attrs, "beta": 2.0})

    graph = graph_of(fused)
    with pytest.raises(npulab.EquivalenceError):
        npulab.optimize(graph, [Steeper])
    with pytest.raises(npulab.GraphError, match="made for other attributes"):
        npulab.verify(replace(graph, nodes=(Steeper().rewrite(graph.nodes[0], None),)))


def test_it_is_priced_as_one_kernel_like_the_one_that_it_lowers_to():
    whole, apart = (graph_of(make, 1024, "float16", 4096) for make in (fused, pieces))
    (kernel,) = npulab.estimate(whole).kernels
    assert (kernel.name, kernel.op) == ("gate", "test.npu.Gated")
    assert kernel.path_bytes["gm->ub"] == 2 * kernel.path_bytes["ub->gm"] == 2 * 1024 * 4096 * 2
    lowered = npulab.estimate(npulab.optimize(whole, to="kernel", check=False).graph)
    assert kernel.latency_us == pytest.approx(lowered.latency_us, rel=0.1)
    assert kernel.latency_us < 0.7 * npulab.estimate(apart).latency_us


def test_one_with_a_matmul_is_one_launch_too():
    graph = graph_of(two_layers)
    inlined = npulab.optimize(graph, ["inline-functions"], check=False).graph
    whole, apart = (npulab.estimate(g, shapes={"x": (512, 24)}, precision="float16") for g in (graph, inlined))
    product = next(kernel for kernel in apart.kernels if kernel.op == "MatMul")
    assert len(whole.kernels) == 3 and product.latency_us < whole.kernels[0].latency_us
    assert whole.latency_us < apart.latency_us


def test_it_lowers_to_tiles():
    lowered = npulab.optimize(graph_of(two_layers, 5), to="tile", strict=True).graph
    assert {node.op for node in lowered.nodes} <= {"tile.Kernel", "TransData"}
    np.testing.assert_allclose(npulab.run(lowered, FEEDS, "memory")["y"], two_layers_in_numpy(), 1e-4, 1e-5)


def test_its_files_open_where_nobody_has_defined_it(tmp_path):
    for name in ("m.onnx", "m.npug"):
        npulab.save(graph_of(two_layers), tmp_path / name)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert_agree(session(tmp_path / "m.onnx").run(None, FEEDS), [two_layers_in_numpy()])
    np.savez(tmp_path / "in.npz", **FEEDS)
    program = """import json, numpy, npulab
graphs = [npulab.optimize(npulab.load(name), check=False).graph for name in ("m.onnx", "m.npug")]
feeds = dict(numpy.load("in.npz"))
print(json.dumps([([node.op for node in g.nodes], npulab.run(g, feeds)["y"].tolist()) for g in graphs]))"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
    for ops, found in json.loads(done.stdout):
        assert ops == ["test.npu.Dense", "test.npu.Dense", "test.npu.Gated"]
        assert_agree([np.float32(found)], [two_layers_in_numpy()])


def test_like_nodes_share_one_function():
    model = to_onnx(graph_of(lambda b, x, z: gated(b, gated(b, x, z, beta=0.3), z)))
    assert [(each.domain, each.name, each.overload) for each in model.functions] == [("test.npu", "Gated", "")]
    assert_agree(session(model).run(None, FEEDS), [reference(reference(X, Z, 0.3), Z, 1)])


def test_one_name_has_a_body_for_each_use_also_within_a_branch():
    def branch(op):
        b = npulab.GraphBuilder()
        x = b.input("x", "float32", ("n", 24))
        return b.build(dense(b, x, W, W[0] if op else None)[0])

    def make(b, x, z):
        return b.op("If", b.op("Greater", b.op("ReduceSum", z), 0), x, then_branch=branch(1), else_branch=branch(0))

    model = to_onnx(graph_of(make))
    assert sorted(each.overload for each in model.functions) == ["", "1"]
    for sign, product in ((1, X @ W + W[0]), (-1, X @ W)):
        assert_agree(session(model).run(None, {"x": X, "z": sign * abs(Z)}), [reference(product, product, 1.7)])


def test_it_gives_a_meaning_to_a_vendors_node():
    model = parse(17, "g (float[5, 24] x, float[5, 24] z) => (float[5, 24] y) { y = test.npu.Gated<beta = 1.5>(x, z) }")
    np.testing.assert_allclose(npulab.run(npulab.load(model), FEEDS)["y"], reference(X, Z), 1e-5)


def define_scaled(factor=2.0):
    @npulab.define_op("test.npu.Scaled")
    def scaled(b, x, gate):
        return b.op("Mul", b.op("Min", x, 6.0), b.op("Mul", gate, factor))

    return scaled


def test_a_kernel_serves_jit_mode_and_is_checked_against_the_body():
    scaled = define_scaled()
    graph = graph_of(scaled)
    scaled.kernel(lambda x, gate: jnp.minimum(x, 6) * gate * 2)
    assert scaled.check_kernel(X, Z).status == "equivalent"
    scaled.kernel(lambda x, gate: x * gate * 2)
    assert scaled.check_kernel(X, Z).counterexample["x"].max() > 6
    large = {"x": X + 100, "z": Z}
    np.testing.assert_allclose(npulab.run(graph, large, "jit")["y"], (X + 100) * Z * 2, 1e-5)
    np.testing.assert_allclose(npulab.run(graph, large, "step")["y"], 12 * Z, 1e-5)


def test_a_definition_may_be_run_again_and_graphs_keep_the_body_that_they_have():
    old = graph_of(define_scaled(2.0))
    again = define_scaled(3.0)
    again.kernel(lambda x, gate: jnp.minimum(x, 6) * gate * 3)
    for graph, factor in ((old, 2), (graph_of(again), 3)):
        np.testing.assert_allclose(npulab.run(graph, FEEDS, "jit")["y"], X * Z * factor, 1e-5)


def test_a_cost_rule_counts_in_workers_too():
    @npulab.define_op("test.npu.Timed")
    def timed(b, x, z):
        return b.op("Add", x, z)

    timed.cost(lambda node, chip: node.output.type.size / chip.vector_cores)
    rows = sweep(graph_of(timed), [{"x": (n, 24)} for n in (48, 96)], executor=1)
    assert [row["latency_us"] for row in rows] == [24, 48]


@pytest.mark.parametrize(
    "name, function, cause",
    [
        ("Relu", lambda b, x: x, "defined already, in npulab itself"),
        ("test.npu.Gated", lambda b, x: x, "defined already, by .*gated"),
        ("Bare", lambda b, x: x, "domain of your own"),
        ("kernel.Mine", lambda b, x: x, "domain of your own"),
        ("test.npu.Bad", lambda: None, "a builder first"),
        ("test.npu.Bad", lambda b, x, beta=1.0: x, r"put a \* before it"),
        ("test.npu.Bad", lambda b, x, *, name="": x, "attribute named 'name'"),
    ],
)
def test_a_bad_definition_is_refused(name, function, cause):
    with pytest.raises(npulab.InputError, match=cause):
        npulab.define_op(name)(function)


def test_a_bad_use_names_the_node():
    with pytest.raises(npulab.ShapeError, match=r"test.npu.Gated node 'gated': input 1 \(gate\) is missing"):
        graph_of(lambda b, x, z: gated(b, x))
    with pytest.raises(npulab.ShapeError, match="no attribute 'alpha'; it has beta"):
        graph_of(lambda b, x, z: gated(b, x, z, alpha=1))
    endless = npulab.define_op("test.npu.Endless")(lambda b, x, z: b.op("test.npu.Endless", x, z))
    with pytest.raises(npulab.LimitError):
        graph_of(endless)


def test_a_files_function_may_call_it():
    text = """g (float[5, 24] x, float[5, 24] z) => (float[5, 24] y) { a = local.F(x, z) y = test.npu.Gated(a, z) }
    <domain: "local", opset_import: ["" : 17, "test.npu" : 1]>
    F (u, v) => (w) { w = test.npu.Gated<beta = 1.5>(u, v) }"""
    model = to_onnx(npulab.load(parse(17, text)))
    assert_agree(session(model).run(None, FEEDS), [reference(reference(X, Z), Z, 1)])


def test_a_body_cannot_reach_into_another_graph():
    outer = npulab.GraphBuilder().input("x", "float32", ("n", 24))
    leaky = npulab.define_op("test.npu.Leaky")(lambda b, x, z: b.op("Sub", x, outer))
    with pytest.raises(npulab.ShapeError, match="of another graph"):
        graph_of(leaky)


def test_an_earlier_handle_never_builds_the_later_body():
    two, _ = define_scaled(2.0), define_scaled(3.0)
    with pytest.raises(npulab.InputError, match="defined again"):
        graph_of(two)


def test_a_copy_that_comes_back_from_a_worker_is_no_new_definition():
    copy, b = cloudpickle.loads(cloudpickle.dumps(gated)), npulab.GraphBuilder()
    x = b.input("x", "float32", (5, 24))
    assert [node.op for node in b.build(y=copy(b, gated(b, x, x), x)).nodes] == [gated.name] * 2


def test_numbers_types_and_odd_attributes(tmp_path):
    @npulab.define_op("test.npu.Narrowed")
    def narrowed(b, x, factor, *, to=np.float32, pairs=((1, 2), (3,))):
        return b.op("Cast", b.op("Mul", x, factor), to=to)

    for name in ("m.onnx", "m.npug"):
        npulab.save(graph_of(lambda b, x, z: narrowed(b, x, 2, to=np.float16)), tmp_path / name)
        np.testing.assert_array_equal(npulab.run(npulab.load(tmp_path / name), FEEDS)["y"], np.float16(2 * X))


def test_a_copy_of_an_earlier_handle_does_not_bring_its_body_back():
    two, three = define_scaled(2.0), define_scaled(3.0)
    with pytest.raises(npulab.InputError, match="defined again"):
        graph_of(cloudpickle.loads(cloudpickle.dumps(two)))
    np.testing.assert_allclose(npulab.run(graph_of(three), FEEDS)["y"], X * Z * 3, 1e-5)


def test_a_rule_that_is_given_after_a_copy_came_back_reaches_the_workers():
    late = npulab.define_op("test.npu.Late")(lambda b, x, z: b.op("Add", x, z))
    cloudpickle.loads(cloudpickle.dumps(late))
    late.cost(lambda node, chip: 7.0)
    assert [row["latency_us"] for row in sweep(graph_of(late), [{"x": (48, 24)}], executor=1)] == [7]
