import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import real_models
from op_cases import case, floats, graph_of, integers
from op_families import DATA_SIZED, FAMILIES

from npulab import GraphBuilder
from npulab.files import load, save
from npulab.hw_model import MatmulTiling, estimate, estimate_op
from npulab.ir import OPS, TensorType, Trait
from npulab.ir.core import marks
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.support.errors import InputError

IMAGE, FILTERS, BYTES = floats(1, 4, 6, 6), floats(4, 4, 3, 3), integers(1, 4, 6, 6, dtype=np.int8)
QUANTIZER = np.float32(0.5), np.int8(0)
CASES = [
    *(each for cases in (*FAMILIES.values(), DATA_SIZED) for each in cases),
    *(case(op, IMAGE, FILTERS) for op in ("Conv", "ConvTranspose")),
    case("ConvInteger", BYTES, BYTES),
    case("QLinearConv", BYTES, *QUANTIZER, BYTES, *QUANTIZER, *QUANTIZER),
    *(case(op, IMAGE, kernel_shape=[2, 2]) for op in ("MaxPool", "AveragePool", "LpPool")),
    *(case(op, IMAGE) for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool", "TensorMove")),
    case("MaxUnpool", IMAGE, BYTES.astype(np.int64), kernel_shape=[2, 2]),
    case("LRN", IMAGE, size=3),
    case("PhonyConcat", IMAGE, IMAGE, axis=0),
    case("PhonySplit", IMAGE, axis=1, num_outputs=2, outputs=2),
]


def chain(*ops, shape=(512, 512), dtype="float16"):
    b = GraphBuilder("chain")
    x = b.input("x", dtype, shape)
    for op in ops:
        x = b.op(op, x, np.ones((shape[-1],) * 2, dtype)) if op == "MatMul" else b.op(op, x)
    return b.build(x)


def test_every_tensor_op_has_a_case():
    assert {each.op for each in CASES} | {"If", "Loop", "Scan"} == {
        n for n, op in OPS.items() if op.level == "graph" and not op.traits & (Trait.DECOMPOSED | Trait.COLLECTIVE)
    }


@pytest.mark.parametrize("op", sorted({each.op for each in CASES}))
def test_every_op_gets_a_cost(op):
    for each in (each for each in CASES if each.op == op):
        graph, _ = graph_of(each)
        cost = estimate(graph)
        is_free = OPS[op].traits & (Trait.VIEW | Trait.SHAPE_ONLY) or not graph.inputs
        is_empty = not any(value.type.size for value in cost.graph.outputs)
        assert (cost.latency_us == 0) if is_free or is_empty else (cost.latency_us > 1), str(each)
        assert set(cost.memory.offsets) == set(graph.values)
        json.dumps(cost.to_dict(), allow_nan=False)


def test_kernels_and_layouts_get_a_cost():
    k = KernelBuilder("softmax", rows=400, cols=77)
    x = k.load(k.data("x", "float32", (400, 77)))
    e = k.op("Exp", k.op("Sub", x, k.reduce("Max", x, "cols")))
    k.output(k.store(k.op("Div", e, k.reduce("Sum", e, "cols"))), name="y")
    (fused,) = estimate(k.build()).kernels
    assert fused.path_bytes == {"gm->ub": 400 * 77 * 4, "ub->gm": 400 * 77 * 4}
    (padded,) = estimate_op("TransData", (1, 3, 8, 8), dst_format="NC1HWC0").kernels
    assert padded.path_bytes == {"gm->ub": 3 * 64 * 2, "ub->gm": 16 * 64 * 2}


@pytest.mark.parametrize(
    "op, operands, attrs, flops",
    [
        ("MatMul", [(2, 1, 5, 7), (3, 7, 11)], {}, 6 * 5 * 7 * 11),
        ("MatMul", [(7,), (3, 7, 11)], {}, 3 * 7 * 11),
        ("Gemm", [(7, 5), (11, 7)], {"transA": 1, "transB": 1}, 5 * 7 * 11),
        ("Conv", [(2, 6, 9, 9), (4, 3, 3, 3)], {"group": 2, "strides": [2, 2]}, 2 * 4 * 4 * 4 * 27),
        ("Einsum", [(2, 3, 5, 7), (2, 3, 11, 7)], {"equation": "...qd,...kd->...qk"}, 6 * 5 * 7 * 11),
        ("Einsum", [(2, 3), (3, 5), (5, 7)], {"equation": "ab,bc,cd"}, 2 * 3 * 5 + 2 * 5 * 7),
        ("LSTM", [(9, 2, 5), (1, 12, 5), (1, 12, 3)], {"hidden_size": 3}, 9 * 2 * 12 * (5 + 3)),
    ],
)
def test_the_cube_gets_every_multiply(op, operands, attrs, flops):
    on_cube = [kernel for kernel in estimate_op(op, *operands, **attrs).kernels if "cube" in kernel.cost.pipe_us]
    assert sum(kernel.cost.work.flops * kernel.runs for kernel in on_cube) == 2 * flops


def test_a_slice_and_a_gather_read_only_what_they_take():
    sliced = estimate_op("Slice", (1000, 512), [0], [128], [1])
    gathered = estimate_op("Gather", (30000, 384), TensorType("int64", (128,)))
    assert sliced.kernels[0].path_bytes["gm->ub"] == 1000 * 128 * 2
    assert gathered.kernels[0].path_bytes["gm->ub"] == 128 * 384 * 2 + 128 * 8


def test_views_constants_and_no_task_nodes_are_free():
    b = GraphBuilder("free", level="device")
    x = b.input("x", "float32", ("n", 64))
    flat = b.op("Reshape", x, b.op("ReduceProd", b.op("Shape", x)))
    pieces = b.op("Add", flat, b.op("Exp", np.float32([1]))), b.op("Relu", flat)
    group = {marks.NO_TASK: True, marks.CONTINUOUS_INPUT: True, marks.OUTPUT_REUSES_INPUT: True, marks.REUSE_DIM: 0}
    cost = estimate(b.build(b.op("Concat", *pieces, axis=0, marks=group)), shapes={"x": (8, 64)})
    assert [kernel.op for kernel in cost.kernels] == ["Add", "Relu"]
    assert cost.free == {"compile-time": 3, "view": 1, "no-task": 1}
    assert cost.memory.peak_bytes == 3 * 8 * 64 * 4


def test_l2_is_carried_from_kernel_to_kernel():
    graph = chain("Relu", "Relu", shape=(2048, 4096))
    cold, warm = (kernel.latency_us for kernel in estimate(graph).kernels)
    assert warm < 0.7 * cold
    assert estimate(graph, l2_resident=["x"]).latency_us == pytest.approx(2 * warm)
    first, second = estimate(graph, "910b2,l2_bytes=1MiB").kernels
    assert first.latency_us == second.latency_us > cold
    with pytest.raises(InputError, match="'y', which is no value"):
        estimate(graph, l2_resident=["y"])


def test_float32_can_be_priced_as_float16():
    wide, narrow = (chain("MatMul", "Softmax", dtype=dtype) for dtype in ("float32", "float16"))
    priced, deployed = estimate(wide, precision="float16"), estimate(narrow)
    assert (priced.latency_us, priced.peak_bytes) == (deployed.latency_us, deployed.peak_bytes)
    assert priced.latency_us < estimate(wide).latency_us


def test_a_kernel_takes_the_tiling_that_is_given():
    tiling = MatmulTiling(16, 16, 16, 16, cores=2)
    graph = chain("MatMul", "Relu")
    chosen = estimate(graph, tilings={"matmul": tiling})
    assert chosen.kernels[0].tiling == tiling and chosen.latency_us > 5 * estimate(graph).latency_us
    with pytest.raises(InputError, match="'mm', which is no kernel"):
        estimate(graph, tilings={"mm": tiling})


def test_a_model_larger_than_the_memory_says_by_how_much():
    cost = estimate(chain("MatMul"), "910b2,gm_bytes=1MiB")
    assert (cost.misfit.buffer, cost.misfit.needed) == ("gm", 3 * 2**19)
    assert "524,288 bytes too many" in str(cost) and not cost.to_dict()["fits"]


def loop(trips):
    inner = GraphBuilder("body")
    inner.input("i", "int64", ())
    go, x = inner.input("go", "bool", ()), inner.input("x", "float32", (None, 64))
    b = GraphBuilder("loop")
    x0 = b.input("x0", "float32", ("n", 64))
    count = b.input("count", "int64", ()) if trips is None else np.int64(trips)
    return b.build(b.op("Loop", count, None, x0, body=inner.build(go, inner.op("Tanh", x))))


def test_a_loop_counts_its_trips_or_says_that_it_cannot():
    counted, unknown = (estimate(loop(trips), shapes={"x0": (32, 64)}) for trips in (10, None))
    (kernel,) = (kernel for kernel in counted.kernels if kernel.op == "Tanh")
    assert (kernel.runs, kernel.shapes, counted.notes) == (10, ((32, 64),), ())
    assert counted.latency_us == pytest.approx(10 * unknown.latency_us, rel=0.2)
    assert "one trip is counted" in unknown.notes[0] and unknown.kernels[0].trust.level == "guessed"
    assert counted.memory.inner["loop"]["body"].peak_bytes >= 32 * 64 * 4


def test_a_scan_runs_once_a_slice():
    inner = GraphBuilder("body")
    total, row = (inner.input(name, "float32", (64,)) for name in ("total", "row"))
    b = GraphBuilder("scan")
    operands = b.input("start", "float32", (64,)), b.input("rows", "float32", (7, 64))
    graph = b.build(b.op("Scan", *operands, body=inner.build(inner.op("Add", total, row)), num_scan_inputs=1))
    assert [(kernel.name, kernel.runs) for kernel in estimate(graph).kernels] == [("scan/body/add", 7)]


@pytest.mark.parametrize("condition, op", [(None, "MatMul"), (True, "Relu"), (False, "MatMul")])
def test_an_if_counts_the_branch_taken_or_the_dearer(condition, op):
    b = GraphBuilder("if")
    flag = b.input("flag", "bool", ()) if condition is None else np.bool_(condition)
    x = b.input("x", "float16", (512, 512))
    cost = estimate(b.build(b.op("If", flag, x, then_branch=chain("Relu"), else_branch=chain("MatMul"))))
    assert [kernel.op for kernel in cost.kernels] == [op]
    assert bool(cost.notes) == (condition is None)


def test_what_is_guessed_is_said():
    b = GraphBuilder("data")
    found = estimate(b.build(b.op("Neg", b.op("NonZero", b.input("x", "float32", (10, 30))))))
    assert found.kernels[1].shapes == ((2, 300),) and "depends on data" in found.kernels[1].trust.reason
    b = GraphBuilder("opaque")
    b.add_node("x", "Data", shape=(256, 256))
    b.add_node("mystery", "FlashThing", 1, 1, shape=(256, 256))
    b.add_data_edge("x", 0, "mystery", 0)
    (kernel,) = estimate(b.build(b.output_of("mystery"))).kernels
    assert kernel.latency_us > 1 and str(kernel.trust).startswith("guessed: FlashThing is opaque")


@pytest.mark.parametrize(("dtype", "is_guessed"), [("float64", True), ("float32", False)])
def test_float64_is_a_guess_with_a_wide_interval(dtype, is_guessed):
    b = GraphBuilder()
    x = b.input("x", dtype, (512, 512))
    cost = estimate(b.build(b.op("MatMul", x, x)))
    assert (cost.kernels[0].trust.level == "guessed") == (cost.interval_us[1] > 2 * cost.latency_us) == is_guessed


def test_names_stay_text(tmp_path):
    b = GraphBuilder("names")
    cost = estimate(b.build(b.op("Relu", b.input("x", "float16", (8,)), name="=cmd|<b>\x1b[2J")))
    assert "\x1b" not in str(cost) and "|<b>" not in cost._repr_html_()
    cost.table.to_csv(tmp_path / "cost.csv")
    (row,) = csv.DictReader((tmp_path / "cost.csv").read_text("utf-8-sig").splitlines())
    assert row["name"].startswith("'=cmd") and float(row["latency_us"]) == cost.latency_us


def test_the_command_exports_and_never_imports_jax(tmp_path):
    b = GraphBuilder("model")
    graph = b.build(b.op("MatMul", b.input("x", "float32", ("n", 64)), np.ones((64, 64), np.float32)))
    save(graph, tmp_path / "model.onnx")
    script = "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules, file=sys.stderr)); "
    command = [sys.executable, "-c", script + "from npulab.cli import main; main()", "cost", "model.onnx"]

    def run(*arguments):
        return subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=tmp_path)

    done = run("--shape", "x=8x64", "--chip", "Ascend950PR", "--json", "--csv", "out.csv", "--as-written")
    assert (done.returncode, done.stderr) == (0, "False\n")
    assert json.loads(done.stdout)["latency_us"] == estimate(graph, "950pr", {"x": (8, 64)}).latency_us
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 2
    unbound = run()
    assert unbound.returncode == 2 and "--shape x=8x64" in unbound.stderr


@pytest.mark.models
@pytest.mark.parametrize("name", ["minilm", "resnet50_ts"])
def test_real_models_are_planned_within_two_percent_of_the_bound(name):
    cost = estimate(load(real_models.path(name)), shapes=real_models.shapes(name, sequence=128))
    assert cost.memory.peak_bytes <= 1.02 * cost.memory.lower_bound
    assert not [kernel.op for kernel in cost.kernels if kernel.trust.level == "guessed"]
