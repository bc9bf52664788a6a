import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import real_models
import typer
from replay import oracle, sketch

import npulab
from npulab.passes.pipeline import builtin_passes

F = "(float[N,8] x) => (float[N,8] y)"
WRONG_PASS = """
import npulab

class ClipToRelu(npulab.RewritePass):
    def rewrite(self, node, rw):
        return rw.op("Relu", node.inputs[0]) if node.op == "Clip" else None
"""


@pytest.fixture
def cli(command):
    onnx.save(sketch(F, "i = Identity(x) y = Clip(i, $0.0, $6.0)"), "clip.onnx")
    onnx.save(sketch(F, "y = Relu(x)"), "relu.onnx")
    return command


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


def test_size_bounds_a_symbol_and_shape_gives_it_a_size(cli):
    for name, end in (("cut", 100), ("whole", 2**62)):
        b = npulab.GraphBuilder()
        npulab.save(b.build(y=b.op("Slice", b.input("x", "float32", ("n",)), [0], [end])), f"{name}.onnx")
    options = "--size n=1:100 --shape n=64", "--size n=1:101", "--size n=many", "--size m=1:2"
    assert [cli("check", "cut.onnx", "whole.onnx", *each.split())[0] for each in options] == [0, 1, 2, 2]
    calls = "cost --shape n=64", "run --shape n=64", "opt --size n=1:8"
    assert [cli(*call.split(), "cut.onnx")[0] for call in calls] == [0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("opt missing.onnx -o out.onnx", "missing.onnx"),
        ("opt empty.onnx -o out.onnx", "empty"),
        ("opt cut.onnx -o out.onnx", "cut.onnx"),
        ("run strange.onnx --shape x=1x8", "Strange"),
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


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run clip.onnx -i in.npz -o in.npz", "overwrite in.npz"),
        ("run clip.onnx -i ~/in.npz -o small/../in.npz", "in.npz, an input"),
        ("run clip.onnx -i in.npz -o hard.npz", "overwrite in.npz"),
        ("run clip.onnx -i in.npz -o clip.onnx", "overwrite clip.onnx"),
        ("run big.onnx -o big.onnx.data", "holds the weights"),
        ("show clip.onnx -o link.svg", "overwrite clip.onnx"),
        ("cost big.onnx --chip chip.toml,ub_bytes=256KiB --csv chip.toml", "overwrite chip.toml"),
        ("calibrate times.csv --csv ~/times.csv", "overwrite times.csv"),
        ("calibrate times.csv --chip chip.toml -o chip.toml", "overwrite chip.toml"),
        ("calibrate times.csv -o new --csv ./new", "different files"),
        ("opt clip.onnx -p mine.py:ClipToRelu --report pass.html", "overwrite mine.py"),
        ("check clip.onnx relu.onnx --counterexample relu.onnx", "overwrite relu.onnx"),
        ("check small/before.onnx relu.onnx --reduce small", "overwrite small/before.onnx"),
        ("check clip.onnx relu.onnx --reduce small --counterexample small/report.txt", "different files"),
        ("check clip.onnx relu.onnx --reduce in.npz/deeper", "not a folder"),
        ("check clip.onnx relu.onnx --counterexample=", "no path"),
        ("check clip.onnx relu.onnx --counterexample new/", "a folder"),
        ("cost big.onnx --csv " + "a" * 300, "too long"),
        ("cost big.onnx --csv /dev/full", "No space"),
        ("fuzz -o " + "a" * 300, "too long"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_output_is_refused_and_nothing_is_lost(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setenv("HOME", str(tmp_path))
    builder = npulab.GraphBuilder()
    big = builder.build(builder.op("Add", builder.input("x", "float32", (512,)), np.ones(512, "float32")))
    npulab.save(big, "big.onnx", external_data=True)
    np.savez("in.npz", x=np.ones((1, 8), "float32"))
    os.mkdir("small")
    shutil.copy("clip.onnx", "small/before.onnx")
    for name, text in {"mine.py": WRONG_PASS, "chip.toml": 'base = "910b2"', "times.csv": "op"}.items():
        (tmp_path / name).write_text(text)
    os.link("in.npz", "hard.npz")
    os.symlink("clip.onnx", "link.svg")
    os.symlink("mine.py", "pass.html")
    before = snapshot(tmp_path)
    status, out, err = cli(*arguments.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err
    assert snapshot(tmp_path) == before


def test_opt_may_write_over_its_own_model_and_weights(cli, monkeypatch):
    monkeypatch.setattr("npulab.frontends.onnx.storage._LARGEST_MODEL", 100)
    builder, weight = npulab.GraphBuilder(), np.arange(512, dtype="float32")
    x = builder.op("Identity", builder.input("x", "float32", (512,)))
    npulab.save(builder.build(builder.op("Add", x, weight)), "m.onnx")
    assert cli("opt", "m.onnx", "-o", "./m.onnx", "-p", "identities", "--no-check")[0] == 0
    assert len(onnx.load("m.onnx").graph.node) == 1
    np.testing.assert_array_equal(oracle(onnx.load("m.onnx"), {"x": weight})[0], 2 * weight)


def test_a_retry_from_what_a_failure_left_does_not_replace_it(cli, tmp_path):
    (tmp_path / "mine.py").write_text(WRONG_PASS)
    shutil.copy("clip.onnx", "out.last-good.onnx")
    np.savez("out.counterexample.npz", x=np.full((1, 8), 7, "float32"))
    before = snapshot(tmp_path)
    arguments = "opt out.last-good.onnx -o out.onnx -i out.counterexample.npz -p identities,mine.py:ClipToRelu"
    status, _, err = cli(*arguments.split())
    assert (status, err.count("would overwrite")) == (1, 2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (MemoryError(), 2),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.\nmore"), 2),
        (OSError(errno.ENOSPC, "No space left on device"), 2),
        (SystemExit(0), 2),
        (SystemExit(1), 2),
        (KeyError("ours"), 4),
        (EOFError(), 4),
        (KeyboardInterrupt(), 130),
        (typer.Abort(), 130),
    ],
    ids=repr,
)
def test_only_a_verdict_exits_1(cli, monkeypatch, error, status):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("npulab.files.load", fail)
    ended, _, err = cli("check", "clip.onnx", "relu.onnx")
    assert (ended, "Traceback" in err) == (status, status == 4)
    assert status != 2 or len(err.splitlines()) == 1


def test_a_crash_is_ours_in_a_built_in_pass_and_the_users_in_theirs(cli, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import sys\ndef crashes(graph): 1 / 0\ndef leaves(graph): sys.exit(0)")
    for name in ("crashes", "leaves"):
        status, _, err = cli("opt", "clip.onnx", "-p", f"mine.py:{name}")
        assert status == 2 and "mine.py:" in err
    monkeypatch.setattr(type(builtin_passes()["identities"]), "run", lambda *_: 1 / 0)
    assert cli("opt", "clip.onnx", "-p", "identities")[0] == 4


def test_fuzz_takes_a_crash_for_no_verdict_and_keeps_the_finding_that_it_replays(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def crashes(graph): 1 / 0")
    arguments = "-p", "mine.py:crashes", "-n", "1", "-j", "1"
    assert cli("fuzz", "clip.onnx", *arguments)[0] == 2
    (found,) = tmp_path.glob("findings/*/graph.onnx")
    shutil.copy("clip.onnx", found)
    before = snapshot(tmp_path)
    status, _, err = cli("fuzz", found, *arguments)
    assert status == 2 and "stays as it is" in err and snapshot(tmp_path) == before


def test_a_model_nested_past_the_limit(cli, tmp_path):
    body = "y = Neg(x)"
    for _ in range(33):
        body = f"y = If<then_branch = t() => (y) {{ {body} }}, else_branch = e() => (z) {{ z = Abs(x) }}>(c)"
    (tmp_path / "deep.onnxtxt").write_text(f'<opset_import: ["":18]> g (float x, bool c) => (float y) {{ {body} }}')
    status, _, err = cli("show", "deep.onnxtxt")
    assert status == 2 and "limit" in err


def in_a_process(*arguments, stdout=subprocess.PIPE, **settings):
    command = [sys.executable, "-c", "from npulab.cli import main; main()", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | settings)


@pytest.mark.parametrize("arguments", [("show", "clip.onnx"), ("--help",)])
def test_output_that_cannot_be_written(cli, arguments):
    with open("/dev/full", "w") as full:
        done = in_a_process(*arguments, stdout=full)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        done = in_a_process(*arguments, stdout=closed)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_log_of_both_streams_keeps_their_order():
    program = "from npulab.cli.options import tell; print('first'); tell('second')"
    settings = os.environ | {"PYTHONUNBUFFERED": ""}
    log = subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.STDOUT, env=settings)
    assert log.split() == [b"first", b"second"]


def test_names_survive_any_encoding(cli):
    builder = npulab.GraphBuilder()
    npulab.save(builder.build(builder.op("Relu", builder.input("\u8f93", "float32", (2,)))), "m.npug")
    done = in_a_process("show", "m.npug", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and rb"\u8f93" in done.stdout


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


def test_a_pass_file_imports_the_module_beside_it(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "mine").mkdir()
    (folder / "my_patterns.py").write_text("def unchanged(graph): return graph")
    (folder / "passes.py").write_text("from my_patterns import unchanged")
    assert cli("opt", "clip.onnx", "-p", "mine/passes.py:unchanged")[0] == 0


def test_opt_keeps_the_opset_unless_it_is_given_one(cli):
    for flags, opset in (((), 20), (("--opset", 13), 13), (("--opset", 23), 20)):
        assert cli("opt", "clip.onnx", "-o", "out.onnx", *flags)[0] == 0
        assert onnx.load("out.onnx").opset_import[0].version == opset
    assert cli("opt", "clip.onnx", "--opset", 3)[0] == 2


def test_a_model_whose_weights_are_gone_is_shown_costed_and_rewritten(cli, tmp_path):
    npulab.save(npulab.load("demo:mlp"), "mlp.onnx", external_data=True)
    (tmp_path / "mlp.onnx.data").unlink()
    calls = "show", "cost --shape x=1x64", "opt --no-check -o out.npug", "opt", "opt --no-check -o out.onnx"
    assert [cli(*call.split(), "mlp.onnx")[0] for call in calls] == [0, 0, 0, 0, 2]


def test_a_runtime_is_onnxruntime_or_a_function_in_a_file(cli, tmp_path):
    (tmp_path / "kernel.py").write_text("def relu(feeds):\n    return feeds['x'].clip(min=0)\n")
    assert cli("check", "clip.onnx", "--runtime", "onnxruntime")[0] == 0
    assert cli("check", "demo:mlp", "--runtime", "onnxruntime")[0] == 0
    assert cli("check", "relu.onnx", "--runtime", "kernel.py:relu")[0] == 0
    assert cli("check", "clip.onnx", "--runtime", "kernel.py:relu", "--counterexample", "bad.npz")[0] == 1
    assert np.load("bad.npz")["x"].max() > 6
    for wrong in (["--runtime", "tensorrt"], ["relu.onnx", "--runtime", "onnxruntime"], []):
        status, _, error = cli("check", "clip.onnx", *wrong)
        assert (status, "--runtime" in error) == (2, True)


def test_where_onnxruntime_departs_from_the_model_the_node_is_named(cli):
    onnx.save(sketch("(int64[4] x) => (int64[4] y)", "a = Abs(x) [power] p = Pow(a, $5) y = Neg(p)"), "power.onnx")
    status, printed, _ = cli("check", "power.onnx", "--runtime", "onnxruntime")
    assert (status, "first at  power" in printed) == (1, True)


def test_max_error_accepts_a_stated_loss(cli):
    onnx.save(sketch(F, "s = Add(x, $300.0) y = Sub(s, $300.0)"), "wide.onnx")
    onnx.save(sketch(F, "s = Add(x, $300.0) h = Cast<to=10>(s) t = Cast<to=1>(h) y = Sub(t, $300.0)"), "half.onnx")
    line = "check", "wide.onnx", "half.onnx", "--range", "x=-4:4"
    refused, accepted, bad = (cli(*line, *more) for more in ((), ("--max-error", 0.5), ("--max-error", -1)))
    assert (refused[0], accepted[0], bad[0]) == (1, 0, 2)
    assert refused[1].startswith("different: the second graph rounds far worse") and "warning" not in accepted[1]


@pytest.mark.parametrize("line", ["run clip.onnx", "diff clip.onnx relu.onnx", "opt clip.onnx -p dead-code"])
def test_a_dump_serves_as_inputs_but_other_names_are_refused(cli, line):
    x = np.ones((2, 8), "float32")
    np.savez("dump.npz", x=x, i=x, y=x)
    status, _, err = cli(*line.split(), "-i", "dump.npz")
    assert status == 0 and "only its inputs are used" in err
    for names in (["X", "i", "y"], ["x", "mask", "y"], ["y"]):
        np.savez("wrong.npz", **dict.fromkeys(names, x))
        status, _, err = cli(*line.split(), "-i", "wrong.npz")
        assert status == 2 and "no input is named" in err


def test_opt_shards_last_and_saves_what_only_npug_can_hold(cli):
    b, weight = npulab.GraphBuilder(), np.arange(32, dtype="float32").reshape(4, 8)
    npulab.save(b.build(y=b.op("MatMul", b.input("x", "float32", (3, 4)), weight)), "linear.onnx")
    status, out, _ = cli("opt", "linear.onnx", "-p", "identities", "--devices", 2, "-o", "two.npug")
    assert status == 0 and "equivalent" in next(line for line in out.splitlines() if line.startswith("tensor-parallel"))
    assert np.array_equal(npulab.run(npulab.load("two.npug"), {"x": np.eye(3, 4, dtype="float32")})["y"], weight[:3])
    for flags, message in [((3,), "does not divide"), ((2, "-o", "two.onnx"), ".npug"), ((2, "--to", "tile"), "--to")]:
        status, _, err = cli("opt", "linear.onnx", "-p", "identities", "--devices", *flags)
        assert status == 2 and message in err
