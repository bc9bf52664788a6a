import json

import pytest
from pictures import Page, oddly_named, stack, texts

import npulab


@pytest.fixture
def cli(command):
    for op in ("Abs", "Neg"):
        b = npulab.GraphBuilder("one")
        npulab.save(b.build(y=b.op(op, b.input("x", "float32", ("n",)), name="only")), f"{op}.npug")
    return lambda line: command(*line.split())


def test_show_prints_a_graph_a_layer_or_json(cli):
    assert cli("show demo:mlp") == (0, f"{npulab.load('demo:mlp')}\n", "")
    npulab.save(stack(3), "stack.npug")
    assert [line.split("/")[2] for line in cli("show stack.npug --layer layers.1")[1].splitlines()] == ["layers.1"] * 8
    assert json.loads(cli("show Abs.npug --json")[1])["nodes"][0]["outputs"][0]["shape"] == ["n"]
    assert "float32[7]" in cli("show Abs.npug --shape x=7")[1]


def test_names_cannot_steer_the_terminal(cli):
    npulab.save(oddly_named("\x1b[2J"), "odd.npug")
    for line in ("show odd.npug", "show odd.npug --layer 0:2", "show odd.npug Abs.npug --no-check"):
        status, out, _ = cli(line)
        assert status == 0 and "\x1b" not in out and r"\x1b[2J" in out


def test_show_draws_and_plots(cli, tmp_path):
    assert cli("show Abs.npug -o g.svg") == (0, "", "")
    assert "float32[n]" in texts((tmp_path / "g.svg").read_bytes())
    assert cli("show Abs.npug --shape x=64 --plot memory -o m.PNG")[0] == 0
    assert (tmp_path / "m.PNG").read_bytes().startswith(b"\x89PNG")
    assert cli("show Abs.npug --shape x=64 --plot timeline -o t.json")[0] == 0
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"][-1]["name"] == "only"


def test_calibrate_plots(cli, tmp_path):
    rows = [f"Relu,{n},float16,{n},{4 + n / 4e5}" for n in (4**power for power in range(6, 12))]
    (tmp_path / "times.csv").write_text("\n".join(["op,input_shapes,input_dtypes,output_shapes,duration_us", *rows]))
    assert cli("calibrate times.csv --plot c.svg")[0] == 0
    assert "Calibration of 910b2: 6 kernels" in texts((tmp_path / "c.svg").read_bytes())


def test_show_compares_two_models(cli, tmp_path):
    status, out, _ = cli("show Abs.npug Neg.npug")
    assert status == 1 and "+  %y: float32[n] = Neg(%x)" in out and "\ndifferent: " in out
    assert cli("show Abs.npug Neg.npug -o change.svg")[0] == 1
    assert "results first differ here" in texts((tmp_path / "change.svg").read_bytes())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show Abs.npug -o Abs.npug", "must end in .svg or .html"),
        ("show Abs.npug --plot roofline", "needs a file"),
        ("show Abs.npug --plot pie -o p.png", "one of roofline"),
        ("show Abs.npug --plot memory -o p.json", "must end in"),
        ("show Abs.npug Neg.npug --layer a", "do not go together"),
        ("calibrate times.csv --plot c.txt", "must end in .png"),
        ("opt Abs.npug --report Abs.npug", "must end in .html"),
        ("opt Abs.npug --report missing/r.html", "there is no folder"),
    ],
)
def test_bad_calls_get_one_line(cli, line, message):
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_opt_writes_its_report_whether_or_not_a_pass_fails(cli, tmp_path):
    status, out, _ = cli("opt Abs.npug -p dead-code --report good.html --json")
    assert status == 0 and json.loads(out)["steps"]
    assert "Unchanged by 1 pass: dead-code" in Page((tmp_path / "good.html").read_text(encoding="utf-8")).text
    (tmp_path / "mine.py").write_text("import npulab\ndef wrong(graph):\n    return npulab.load('Neg.npug')\n")
    assert cli("opt Abs.npug -p mine.py:wrong --report bad.html -o out.npug")[0] == 1
    page = Page((tmp_path / "bad.html").read_text(encoding="utf-8"))
    assert page.rows[-1] == ["wrong", "different"] and "out.last-good.npug, out.counterexample.npz" in page.text


@pytest.mark.parametrize("line", ["opt Abs.npug -p ,", "fuzz -n 1 --passes="])
def test_an_empty_list_of_passes_is_not_the_built_in_pipeline(cli, line):
    status, out, err = cli(line)
    assert (status, out) == (2, "")
    assert "names no pass" in err


def test_opt_refuses_a_tiny_model_that_asks_for_a_terabyte(cli):
    b = npulab.GraphBuilder()
    npulab.save(b.build(y=b.op("Expand", b.input("x", "float32", (1,)), [500_000, 500_000])), "huge.npug")
    status, out, err = cli("opt huge.npug")
    assert (status, out) == (2, "")
    assert "931.3 GiB" in err
    assert cli("opt huge.npug -p dead-code --no-check")[0] == 0
