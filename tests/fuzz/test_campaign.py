import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_oracle import session

import npulab
from npulab.fuzz import run_campaign

DROPS_ABS = """
def drop_abs(model):
    print("chatter")
    for node in model.graph.node:
        if node.op_type == "Abs":
            node.op_type = "Identity"
    return model
"""


def campaign(*arguments, **options):
    with ThreadPoolExecutor(1) as here:
        return run_campaign(*arguments, executor=here, **options)


def chain():
    b = npulab.GraphBuilder()
    y = b.op("Mul", b.input("x", "float32", (2, 3)), 3.0)
    return b.build(b.op("Sub", b.op("Neg", b.op("Abs", b.op("Add", y, 1.0))), y))


def ops(graph):
    return [node.op for node in graph.nodes]


class DropAbs(npulab.RewritePass):
    def rewrite(self, node, rw):
        return node.inputs[0] if node.op == "Abs" else None


def test_the_built_in_pipeline_survives_a_quick_campaign():
    result = campaign(count=12, seed=1)
    assert result, "\n".join(map(str, result.findings))
    assert result.cases == 12 and result.counts["equivalent"] >= 3


def test_a_wrong_pass_is_one_finding_that_onnxruntime_confirms(tmp_path):
    result = campaign(DropAbs, 60, folder=tmp_path / "my findings")
    (finding,) = result.findings
    assert (result.status, finding.kind, finding.pass_name) == ("different", "different", "DropAbs")
    assert len(finding.cases) > 1 and ops(finding.graph) == ["Abs"]
    folder = tmp_path / "my findings" / finding.name
    feeds = dict(np.load(folder / "counterexample.npz"))
    before, after = (session(folder / name).run(None, feeds) for name in ("before.onnx", "after.onnx"))
    assert not np.allclose(before, after)
    with pytest.raises(npulab.EquivalenceError):
        npulab.optimize(npulab.load(folder / "graph.onnx"), DropAbs)


def test_mutants_of_a_model_reach_what_the_model_does_not():
    def refuses_casts(graph):
        assert "Cast" not in ops(graph)
        return graph

    (finding,) = campaign(refuses_casts, 12, models=chain()).findings
    assert finding.kind == "crash" and ops(finding.graph) == ["Cast"] and 0 not in finding.cases


def test_a_campaign_that_changes_nothing_shows_nothing(tmp_path):
    result = campaign(onnx=lambda model: model, count=10, folder=tmp_path / "out")
    assert (result.status, result.counts) == ("inconclusive", {"unchanged": 10})
    assert not result and not (tmp_path / "out").exists()


def test_the_rounding_of_an_export_is_not_blamed_on_the_function():
    def drops_the_last_node(model):
        model.graph.node[0].output[0] = model.graph.node.pop().output[0]
        del model.graph.value_info[:]
        return model

    b = npulab.GraphBuilder()
    graph = b.build(b.op("Identity", b.op("LeakyRelu", b.input("x", "float64", (3,)), alpha=0.1)))
    assert campaign(onnx=drops_the_last_node, count=1, models=graph)


def test_a_broken_model_is_a_finding():
    def cuts_an_edge(model):
        model.graph.node[-1].input[0] = "<nowhere>"
        return model

    for function, words in ((cuts_an_edge, "not valid ONNX"), (lambda model: None, "returned NoneType")):
        result = campaign(onnx=function, count=1, models=chain())
        (finding,) = result.findings
        assert finding.kind == "invalid" and words in finding.reason and len(finding.graph.nodes) == 1
        assert "<nowhere>" not in result._repr_html_() + finding._repr_html_()


def test_ctrl_c_keeps_what_was_found(tmp_path):
    def progress(so_far):
        if so_far.findings:
            raise KeyboardInterrupt

    result = campaign(DropAbs, 500, models=chain(), folder=tmp_path, progress=progress)
    assert result.interrupted and result.cases < 500 and "interrupted after" in str(result)
    assert (tmp_path / result.findings[0].name / "report.txt").exists()


def test_a_graph_that_kills_its_worker_is_a_finding():
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", (2,))
    models = [b.build(b.op("Neg", b.op("Abs", x))), npulab.fuzz.random_graph(0, 1)]

    def dies(graph):
        return os._exit(9) if graph.nodes[0].op == "Abs" else graph

    result = run_campaign(dies, 2, models=models, executor=1)
    assert result.counts == {"lost": 1, "unchanged": 1}
    assert "exit status 9" in result.findings[0].reason and ops(result.findings[0].graph) == ["Abs"]


def test_the_command_finds_on_two_processes_what_one_thread_does(tmp_path):
    (tmp_path / "my optimizer.py").write_text(DROPS_ABS)
    command = [sys.executable, "-c", "from npulab.cli import main; main()", "fuzz", "-n", "25", "-j", "2", "--json"]
    done = subprocess.run([*command, "--onnx", "my optimizer.py:drop_abs"], cwd=tmp_path, capture_output=True)
    # The workers' lines may run into each other.
    assert done.returncode == 1 and b"chatter" in done.stderr and not done.stderr.replace(b"chatter", b"").strip()
    here = campaign(onnx=f"{tmp_path}/my optimizer.py:drop_abs", count=25)
    assert json.loads(done.stdout) == json.loads(json.dumps(here.to_dict())) | {"folder": "findings"}
    onnx.checker.check_model(tmp_path / "findings" / here.findings[0].name / "graph.onnx")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"count": 0}, "the count must"),
        ({"seed": -1}, "the seed must"),
        ({"timeout": 0}, "the timeout must"),
        ({"to": "tiles"}, "the level must"),
        ({"passes": "no_such_pass"}, "no pass is named"),
        ({"passes": "default", "onnx": len}, "not both"),
        ({"onnx": "optimize"}, "FILE.py:NAME"),
        ({"onnx": "missing.py:f"}, "cannot read"),
        ({"shapes": {"x": (1,)}}, "no model to mutate"),
        ({"folder": f"{__file__}/out"}, "is not a folder"),
        ({"executor": 0}, "number of workers"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(options, words):
    with pytest.raises(npulab.InputError, match=words):
        run_campaign(**options)


def test_a_finding_is_saved_under_the_home_folder_for_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    npulab.fuzz.Finding("crash", "mine", "raised", npulab.fuzz.random_graph(0, 0), (0,), ("crash",)).save("~/bug")
    assert (tmp_path / "home/bug/report.txt").exists()
    assert not (tmp_path / "~").exists()
