"""Dumps as files, and the commands that write dumps, judge them and compare models layer by layer."""

import copy
import json

import ml_dtypes
import numpy as np
import onnx
import pandas
import pytest
import safetensors.numpy
from dumps import from_onnxruntime, narrowed
from onnx_oracle import parse
from pictures import texts
from safetensors.numpy import save_file

import npulab

MODEL = parse(
    18,
    """g (float[n,m] x, float[n,m] z) => (float[n,m] y) {
    ["/block.0/Sub"] "/block.0/Sub_output_0" = Sub(x, z)
    ["/block.0/Mul"] "onnx::Tanh_7" = Mul("/block.0/Sub_output_0", z)
    ["Tanh 2"] y = Tanh("onnx::Tanh_7") }""",
)
GRAPH = npulab.load(MODEL)
FEEDS = dict(zip("xz", np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)))
TENSORS = from_onnxruntime(MODEL, FEEDS)
X, Z, SUB, MUL, Y = TENSORS.values()
TIME = 1682148256368588


@pytest.fixture
def cli(command):
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", **FEEDS)
    return lambda line: command(*line.split())


def folder(path, tensors):
    for name, array in tensors.items():
        (file := path / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        array.tofile(file) if name.endswith(".bin") else np.save(f"{file}.npy", array)
    return path


WRITERS = {
    "d.npz": lambda path, tensors: np.savez_compressed(path, **tensors),
    "d.safetensors": lambda path, tensors: save_file(tensors, path),
    "nested": folder,
    "flat": lambda path, tensors: folder(path, {k.replace("/", "_").replace(":", "_"): v for k, v in tensors.items()}),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_what_the_arrays_give(name, dtype, tmp_path):
    tensors = narrowed(TENSORS | {"y": Y * 1.2}, dtype)
    WRITERS[name](tmp_path / name, tensors)
    verdict = npulab.check_dump(GRAPH, tmp_path / name)
    assert verdict.layers == npulab.check_dump(GRAPH, tensors).layers and not verdict.unmatched
    assert [row.verdict for row in verdict.layers] == ["ok", "ok", "different"]


def test_byte_order_memory_order_and_stray_files_change_nothing(tmp_path):
    folder(tmp_path, {name: np.asfortranarray(array.astype(">f4")) for name, array in TENSORS.items()})
    (tmp_path / "._y.npy").write_text("junk")
    (tmp_path / "notes.txt").touch()
    verdict = npulab.check_dump(GRAPH, tmp_path)
    assert verdict.layers == npulab.check_dump(GRAPH, TENSORS).layers and verdict.unmatched == ("notes.txt",)


def test_huaweis_names_for_a_reference(tmp_path):
    files = {f"input__block_0_Sub.{index}.{TIME}": array for index, array in enumerate((X, Z))}
    files |= {f"_block_0_Sub.0.{TIME}": SUB, f"input_Tanh_2.0.{TIME}": MUL, f"Tanh_2.0.{TIME}": Y}
    files |= {f"Tanh_2.0.{TIME + 1}": -Y, f"Tanh_2.1.{TIME}": Y}
    verdict = npulab.check_dump(GRAPH, folder(tmp_path, files))
    assert verdict and len(verdict.layers) == 3 and verdict.unmatched == (f"Tanh_2.1.{TIME}",)
    assert f"Tanh_2.0.{TIME + 1}" in verdict.notes[0]


def test_huaweis_names_for_a_device_with_a_fused_kernel_and_raw_inputs(tmp_path):
    results = {f"Mul._block_0_Sub_block_0_Mul.3.1.{TIME}.output.0": MUL, f"Tanh.Tanh_2.4.1.{TIME}": Y}
    folder(tmp_path, {"input/input_0.bin": X, "input/input_1.bin": Z} | narrowed(results))
    verdict = npulab.check_dump(GRAPH, tmp_path)
    assert verdict and [row.node for row in verdict.layers] == ["/block.0/Mul", "Tanh 2"]
    folder(tmp_path, {"input/input_1.bin": Z[1:]})
    with pytest.raises(npulab.InputError, match=r"input_1.bin has 128 bytes, which is no float32\[5, 8\]"):
        npulab.check_dump(GRAPH, tmp_path)


def test_a_file_name_that_fits_two_values_matches_neither():
    graph = npulab.load(parse(18, 'g (float[5,8] x) => (float[5,8] "a.b") { "a/b" = Neg(x) "a.b" = Abs("a/b") }'))
    verdict = npulab.check_dump(graph, {"x": X, "a_b": -X})
    assert verdict.status == "inconclusive" and verdict.unmatched == ("a_b",)


@pytest.mark.parametrize("name", ["d.npz", "d.safetensors", "nested"])
def test_a_file_that_was_cut_short_is_refused_by_name(name, cli, tmp_path):
    WRITERS[name](path := tmp_path / name, TENSORS)
    file = path / "y.npy" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:-30])
    status, out, err = cli(f"check m.onnx --dump {name}")
    assert (status, out) == (2, "") and f"{file.name} is not" in err


def test_run_writes_a_dump_that_onnxruntime_and_check_agree_with(cli):
    assert cli("run m.onnx -i in.npz --keep-all -o all.npz")[0] == 0
    with np.load("all.npz") as saved:
        assert list(saved) == list(TENSORS) and all(np.allclose(saved[name], TENSORS[name]) for name in saved)
    assert cli("check m.onnx --dump all.npz")[0] == 0
    status, out, _ = cli("run m.onnx --shape x=2x3 --keep /block.0/Mul --wide -o some.npz --json")
    assert status == 0 and list(json.loads(out)) == list(np.load("some.npz")) == ["x", "z", "onnx::Tanh_7", "y"]
    assert cli("check m.onnx --dump some.npz")[0] == 0


def test_run_writes_safetensors_and_lists_only_the_outputs_of_a_full_dump(cli):
    status, out, _ = cli("run m.onnx -i in.npz --keep-all -o all.safetensors")
    saved = safetensors.numpy.load_file("all.safetensors")
    assert saved.keys() == TENSORS.keys() and all(np.allclose(saved[name], TENSORS[name]) for name in saved)
    assert status == 0 and "onnx::Tanh_7" not in out and f"holds {len(TENSORS)} tensors" in out


def test_the_command_gives_the_verdict_in_its_status_json_and_csv(cli, tmp_path):
    np.savez("d.npz", y=Y * 1.001)
    assert cli("check m.onnx --dump d.npz")[0] == 3
    status, out, _ = cli("check m.onnx --dump d.npz --inputs in.npz --json --csv t.csv")
    assert status == 1 and json.loads(out)["location"]["node"] == "Tanh 2"
    assert ",different," in (tmp_path / "t.csv").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("check m.onnx", "a second model, --dump or --runtime"),
        ("check m.onnx m.onnx --dump in.npz", "cannot go with a second model"),
        ("check m.onnx --dump in.npz --exact", "cannot go with --exact"),
        ("check m.onnx m.onnx --csv t.csv", "--csv goes with --dump"),
        ("check m.onnx --dump gone", "cannot read gone"),
        ("check m.onnx --dump m.onnx", "is no dump"),
        ("check m.onnx --dump in.npz --csv in.npz", "would overwrite"),
        ("run m.onnx -i in.npz --keep onnx::Tanh_8", "did you mean 'onnx::Tanh_7'"),
        ("run m.onnx -i in.npz --keep-all --mode jit", "only step mode"),
    ],
)
def test_a_bad_call_is_refused(cli, line, cause):
    status, _, err = cli(line)
    assert status == 2 and cause in err


@pytest.fixture
def other(cli):
    """The model with a Sin for its Tanh, and the error of that."""
    model = copy.deepcopy(MODEL)
    model.graph.node[-1].op_type = "Sin"
    onnx.save(model, "other.onnx")
    return np.linalg.norm(np.sin(MUL) - Y) / np.linalg.norm(Y)


def test_diff_gives_json_csv_a_plot_and_a_page(cli, other, tmp_path):
    status, out, _ = cli("diff m.onnx other.onnx -i in.npz --json --csv rows.csv --plot e.svg --report e.html")
    found = json.loads(out)
    assert status == 0 and found["error"] == pytest.approx(other, rel=1e-5) and found["location"]["node"] == "Tanh 2"
    assert list(pandas.read_csv("rows.csv").added) == pytest.approx([0, 0, other], rel=1e-5)
    assert {"so far", "added by the layer", "Tanh 2"} <= set(texts((tmp_path / "e.svg").read_text()))
    assert "All 3 rows" in (tmp_path / "e.html").read_text()


def test_diff_fails_only_over_a_stated_error(cli, other):
    statuses = [cli(f"diff m.onnx other.onnx -i in.npz --max-error {other * factor}")[0] for factor in (0.99, 1.01)]
    assert statuses == [1, 0]


def test_diff_says_that_its_inputs_are_random(cli, other):
    status, out, _ = cli("diff m.onnx other.onnx --shape x=3x4 --all")
    assert status == 0 and "inputs are random" in out and "/block.0/Mul" in out


@pytest.mark.parametrize("rest", ["--plot e.txt", "--report e.png", "--max-error nan", "-i in.npz --shape x=3x4"])
def test_diff_refuses_a_bad_call(cli, rest):
    status, out, err = cli(f"diff m.onnx m.onnx {rest}")
    assert (status, out, err.count("\n")) == (2, "", 1)
