import json
import os
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import real_models

import npulab
from npulab.passes.precision.report import Conversion, Kept


@pytest.fixture
def cli(command):
    return lambda *arguments: command("opt", *arguments)


def save_example(name="norm/square"):
    b, random = npulab.GraphBuilder(), np.random.default_rng(0)
    h = b.op("MatMul", b.input("x", "float32", ("n", 16)), random.standard_normal((16, 16), "float32"))
    size = b.op("ReduceMean", b.op("Mul", h, h, name=name), [-1], name="norm/mean")
    npulab.save(b.build(y=b.op("Sqrt", size, name="norm/root")), "m.onnx")
    np.savez("in.npz", x=random.standard_normal((4, 16), "float32") * 200)
    return "m.onnx", "--precision", "float16", "-o", "out.onnx", "--keep-list", "keep.txt"


def test_the_terminal_the_json_and_the_list_name_the_same_nodes(cli, tmp_path):
    call, names = (*save_example(), "--inputs", "in.npz"), ["norm/square", "norm/mean", "norm/root"]
    status, out, _ = cli(*call, "--report", "page.html")
    assert status == 0 and "norm/square      Mul         its result reaches" in out and "weak evidence" not in out
    assert "us after, at x=4x16" in out and "no estimate" not in out
    page = (tmp_path / "page.html").read_text()
    assert "norm/square" in page and "<b>Within 0.005</b>" in page and "out.onnx, keep.txt" in page
    assert out.endswith("  wrote     out.onnx, keep.txt, page.html\n")
    assert (tmp_path / "keep.txt").read_bytes() == "".join(f"{name}\n" for name in names).encode()
    found = json.loads(cli(*call, "--json")[1])["precision"]
    assert [(each["name"], each["cause"]) for each in found["kept"]] == [(name, "overflow") for name in names]
    assert found["keep_list"] == names and 0 < found["error"] < found["max_error"] == 5e-3


def test_random_inputs_are_called_weak_evidence_and_keep_to_their_range(cli):
    status, out, _ = cli(*save_example())
    assert status == 0 and "random inputs are weak evidence" in out and "norm/square" not in out
    assert "norm/square" in cli(*save_example(), "--range", "x=300:400")[1]


@pytest.mark.parametrize("more", [(), ("--json",)])
def test_nothing_is_written_if_the_error_cannot_be_met(cli, more):
    status, out, err = cli(*save_example(), "--inputs", "in.npz", "--max-error", "1e-7", *more)
    assert more or "different" not in out
    assert status == 1 and "cannot meet an error of 1e-07: it reaches" in err
    assert sorted(os.listdir()) == ["in.npz", "m.onnx"]


def test_a_list_that_cannot_be_written_stops_the_model_too(cli):
    for call, cause in [
        ((*save_example("two\nlines"), "-i", "in.npz"), "one name on each line"),
        (("m.onnx", "-o", "out.onnx", "--keep-list", "keep.txt"), "needs --precision"),
        (("m.onnx", "--precision", "float16", "-i", "in.npz", "--keep-list", "in.npz"), "an input"),
    ]:
        status, _, err = cli(*call)
        assert status == 2 and cause in err and sorted(os.listdir()) == ["in.npz", "m.onnx"]


@pytest.mark.models
@pytest.mark.parametrize("name", ["flan_t5_small_ts", "minilm", "resnet50_ts"])
def test_real_models_hold_on_other_inputs(cli, name):
    source = real_models.path(name)
    np.savez("in.npz", **real_models.feeds(name, 1, 32))
    call = source, "--precision", "float16", "-i", "in.npz", "--max-error", "5e-3", "-o", "out.onnx"
    assert cli(*call, "--keep-list", "keep.txt")[0] == 0
    graph, feeds = npulab.load("out.onnx"), real_models.feeds(name, 2, 48, seed=1)
    expected, found = (onnxruntime.InferenceSession(str(path)).run(None, feeds)[0] for path in (source, "out.onnx"))
    for result in (found, *npulab.run(graph, feeds).values()):
        assert np.linalg.norm(result - expected) < 1e-2 * np.linalg.norm(expected)
    assert np.mean([node.output.dtype == "float16" for node in graph.nodes if node.op in ("MatMul", "Conv")]) >= 0.7
    assert os.path.getsize("out.onnx") <= 0.65 * os.path.getsize(source)
    with open("keep.txt") as listed:
        assert set(listed.read().splitlines()) <= {node.name for node in onnx.load(source).graph.node}


def test_a_long_list_of_kept_nodes_is_cut_to_a_few_of_each_cause():
    kept = [Kept(f"node{at}", "Add", "accuracy" if at else "overflow", "a reason", ()) for at in range(40)]
    conversion = Conversion("float16", 1e-3, 5e-3, 1, False, tuple(kept), 0, 0, 2, {}, None, None)
    names = [line.split("  ")[0] for line in str(conversion).splitlines()[1:6]]
    assert names == ["node0", "node1", "node2", "and 37 more for accuracy", ""] and "list them all" in str(conversion)
    assert "node9" in str(replace(conversion, kept=tuple(kept[:10])))


def test_each_step_is_priced_in_its_own_dtypes_and_a_chip_may_lack_them():
    b = npulab.GraphBuilder()
    graph = b.build(b.op("MatMul", b.input("x", "float32", (64, 256)), np.eye(256, dtype=np.float32)))
    result = npulab.optimize(graph, ["identities"], check=False, precision="float16")
    before, after = (step.estimate.latency_us for step in result.steps)
    assert before == npulab.estimate(graph).latency_us == result.precision.latency_before_us
    assert after == npulab.estimate(result.graph).latency_us == result.precision.latency_us
    assert before < after and "the Casts take longer than float16 saves" in str(result)
    lacking = npulab.optimize(graph, check=False, precision="bfloat16", chip="310p", to="kernel")
    assert lacking.graph.level == "kernel" and "no estimate for the last graph: 310p has no bfloat16" in str(lacking)
