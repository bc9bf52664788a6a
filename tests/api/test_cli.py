import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import real_models
from replay import oracle, sketch

import npulab
from npulab.cli import main

F = "(float[N,8] x) => (float[N,8] y)"
WRONG_PASS = """
import npulab

class ClipToRelu(npulab.RewritePass):
    def rewrite(self, node, rw):
        return rw.op("Relu", node.inputs[0]) if node.op == "Clip" else None
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(sketch(F, "i = Identity(x) y = Clip(i, $0.0, $6.0)"), "clip.onnx")
    onnx.save(sketch(F, "y = Relu(x)"), "relu.onnx")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["npulab", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capsys.readouterr())

    return call


def test_help_starts_no_jax():
    program = "import sys, npulab.cli as c; c.app(['--help'], standalone_mode=False); assert 'jax' not in sys.modules"
    assert "opt" in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("shape", ["x=4x8", "x=4,8", "x=[4, 8]", "x = 4 X 8"])
def test_opt_prints_a_row_a_pass_and_keeps_symbolic_dimensions(cli, shape):
    status, out, err = cli("opt", "clip.onnx", "-o", "é out.ONNX", "--shape", shape, "--chip", "Ascend910B2")
    assert (status, err) == (0, "")
    assert next(line for line in out.splitlines() if line.startswith("identities")).split()[1:3] == ["1", "equivalent"]
    x = np.linspace(-9, 9, 56, dtype=np.float32).reshape(7, 8)
    np.testing.assert_array_equal(oracle(onnx.load("é out.ONNX", "protobuf"), {"x": x})[0], x.clip(0, 6))


def test_a_wrong_pass_exits_1_and_leaves_the_last_good_graph_beside_the_output(cli, tmp_path):
    (tmp_path / "mine.py").write_text(WRONG_PASS)
    status, _, err = cli("opt", "clip.onnx", "-o", "out.onnx", "--passes", "identities,mine.py:ClipToRelu")
    assert (status, "'ClipToRelu' changed the results" in err) == (1, True)
    assert not (tmp_path / "out.onnx").exists()
    assert [node.op for node in npulab.load("out.last-good.onnx").nodes] == ["Clip"]


def test_a_counterexample_is_saved_and_run_replays_it(cli):
    status, out, _ = cli("check", "clip.onnx", "relu.onnx", "--counterexample", "c.npz", "--reduce", "small", "--json")
    assert (status, json.loads(out)["status"]) == (1, "different")
    largest = [
        json.loads(cli("run", m, "--inputs", "c.npz", "--json")[1])["y"]["max"] for m in ("clip.onnx", "relu.onnx")
    ]
    assert largest[0] == 6 < largest[1]
    assert cli("check", "small/before.onnx", "small/after.onnx")[0] == 1


def test_check_exits_0_when_equivalent_and_3_when_inconclusive(cli):
    assert cli("check", "clip.onnx", "relu.onnx", "--range", "x=-5:5")[0] == 0
    assert cli("check", "clip.onnx", "relu.onnx", "--budget", "1e-9")[0] == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("opt missing.onnx -o out.onnx", "missing.onnx"),
        ("opt empty.onnx -o out.onnx", "empty"),
        ("opt cut.onnx -o out.onnx", "cut.onnx"),
        ("opt strange.onnx -o out.onnx", "Strange"),
        ("opt clip.onnx -o out.onnx --shape z=1x8", "no input is named 'z'"),
        ("opt clip.onnx -o out.onnx --shape x=1x9", "[N, 8]"),
        ("opt clip.onnx -o out.onnx --shape x=one", "whole sizes"),
        ("opt clip.onnx -o out.onnx --passes ded-code", "did you mean dead-code"),
        ("opt clip.onnx -o out.onnx --chip 999z", "999z"),
        ("opt clip.onnx -o out.onnx --to tile --shape x=1x8", ".npug"),
        ("opt clip.onnx -o out.npug --to device", "unbound"),
        ("opt clip.onnx -o nowhere/out.onnx", "no folder"),
        ("run clip.onnx", "unbound"),
        ("run clip.onnx --inputs doubles.npz", "must be float32, not float64"),
        ("run clip.onnx --inputs clip.onnx", "not an .npz"),
        ("cost clip.onnx", "unbound"),
    ],
)
def test_bad_input_gets_one_line_and_exit_status_2(cli, tmp_path, arguments, cause):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "clip.onnx").read_bytes()[:-30])
    onnx.save(sketch(F, "y = Strange(x)"), "strange.onnx")
    np.savez("doubles.npz", x=np.zeros((1, 8)))
    files = set(tmp_path.iterdir())
    status, out, err = cli(*arguments.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert set(tmp_path.iterdir()) == files


@pytest.mark.models
def test_the_main_job_on_minilm(cli):
    path = real_models.path("minilm")
    status, out, _ = cli("opt", path, "-o", "out.onnx", "--shape", "input_ids=1x128", "--strict", "--json")
    steps = json.loads(out)["steps"]
    assert status == 0
    assert all(step["latency_us"] > 0 and step["verdict"]["status"] == "equivalent" for step in steps)
    for batch, sequence in ((1, 128), (3, 11)):
        feeds = real_models.feeds("minilm", batch, sequence)
        (expected,), (actual,) = (oracle(onnx.load(file), feeds) for file in (path, "out.onnx"))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
