"""Graphs whose weights have a type and no data."""

import numpy as np
import pytest
from onnx_oracle import parse

import npulab

SHAPES = {"demo:cnn": {"image": (2, 3, 32, 32)}, "demo:transformer": {"x": (2, 32, 64)}}


@pytest.fixture(params=SHAPES)
def model(request, tmp_path):
    """A model whose file of weights is gone, with the graph that it held."""
    npulab.save(npulab.load(request.param), path := tmp_path / "m.onnx", external_data=True)
    whole = npulab.load(path)
    (tmp_path / "m.onnx.data").unlink()
    return path, whole, SHAPES[request.param]


@pytest.mark.parametrize("level", ["graph", "device", "tile"])
def test_it_is_rewritten_and_costed_as_with_its_weights(model, level):
    path, whole, shapes = model
    bare, full = (
        npulab.optimize(g, to=level, shapes=shapes, check=False) for g in (npulab.load(path, weights=False), whole)
    )
    assert [node.op for node in bare.graph.nodes] == [node.op for node in full.graph.nodes]
    assert bare.original_estimate.latency_us == full.original_estimate.latency_us
    assert bare.steps[-1].estimate.latency_us == full.steps[-1].estimate.latency_us
    assert bare.steps[-1].estimate.peak_bytes == full.steps[-1].estimate.peak_bytes


def test_it_is_not_run_or_saved_as_onnx(model, tmp_path):
    path, whole, _ = model
    with pytest.raises(npulab.InputError, match="does not exist"):
        npulab.load(path)
    bare = npulab.load(path, weights=False)
    npulab.save(bare, tmp_path / "m.npug")
    again = npulab.load(tmp_path / "m.npug")
    assert again.digest == bare.digest
    calls = npulab.run, npulab.to_jax, lambda g: npulab.check(g, lambda feeds: feeds)
    for call in (*calls, lambda g: npulab.save(g, tmp_path / "o.onnx")):
        with pytest.raises(npulab.InputError, match="needs the weights"):
            call(again)
    assert npulab.check(whole, again).status == npulab.check(again, whole).status == "inconclusive"
    assert npulab.viz.draw(bare).svg == npulab.viz.draw(whole).svg and not (tmp_path / "o.onnx").exists()


def test_two_weights_without_data_are_never_taken_for_equal():
    branch = (
        "{0} = If(c) <then_branch = t () => (float[2, 2] p) <float[2, 2] w = {{1, 2, 3, {1}}}> {{ p = Add(x, w) }},"
    )
    branch += "else_branch = e () => (float[2, 2] q) {{ q = Neg(x) }}>"
    text = f"""g (float[2, 2] x, bool c) => (float[2, 2] y)
      <float[2, 2] u = {{1, 2, 3, 4}}, float[2, 2] v = {{5, 6, 7, 8}}> {{
      a = MatMul(x, u) b = MatMul(x, v) {branch.format("d", 4)} {branch.format("e", 5)} y = Sum(a, b, d, e) }}"""
    graph = npulab.optimize(npulab.load(parse(17, text), weights=False), check=False).graph
    assert [node.op for node in graph.nodes] == ["MatMul", "MatMul", "If", "If", "Sum"]


def test_a_builder_makes_one_from_a_type():
    b = npulab.GraphBuilder()
    weights = b.constant(npulab.TensorType("float16", (65536, 65536)))
    graph = b.build(y=b.op("MatMul", b.input("x", np.float16, (1, 65536)), b.op("Transpose", weights)))
    folded = npulab.optimize(graph, ["fold-constants"], check=False).graph
    assert len(folded.nodes) == 1 and npulab.estimate(folded).peak_bytes["gm"] > 2**33
