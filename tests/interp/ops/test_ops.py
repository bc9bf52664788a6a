"""Every op against onnxruntime, in step mode, in jit mode and wide."""

import re

import jax
import numpy as np
import pytest
from op_cases import assert_agrees, case, expected_results, flags, floats, graph_of, integers
from op_families import DATA_SIZED, FAMILIES, recurrent

import npulab
from npulab.interp import run_steps, running
from npulab.interp.backend.implementation import IMPLEMENTATIONS
from npulab.interp.jit.staging import stage
from npulab.ir import OPS
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, ShapeError

# These families have test files of their own.
TESTED_ELSEWHERE = ("conv", "pool", "control", "cann", "collective")
NAN, INF = np.nan, np.inf
SPECIAL = np.float32([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3, 100, -100, 1e20, -1e20, 3e38, -3e38])
LEFT, RIGHT = (grid.ravel() for grid in np.meshgrid(SPECIAL[:11], SPECIAL[:11]))
SPECIAL_ROWS = np.float32([[NAN, 1, 2], [1, NAN, 2], [NAN] * 3, [INF, 1, 2], [-INF, 1, 2], [INF, -INF, 0], [-INF] * 3])


def check(cases, run, **options):
    results = iter(run(*graph_of(*cases)).values())
    for each in cases:
        for expected in expected_results(each):
            assert_agrees(next(results), expected, each, **options)


def run_wide(graph, feeds):
    results = run_steps(graph, feeds, wide=True)
    assert [each.dtype for each in results.values()] == [dtypes.widened(value.dtype) for value in graph.outputs]
    return {value.name: results[value.name].astype(value.dtype) for value in graph.outputs}


def test_no_op_is_left_out():
    ours = {
        name
        for name, op in OPS.items()
        if op.level == "graph" and op.infer.__module__.rpartition(".")[2] not in TESTED_ELSEWHERE
    }
    assert ours == {each.op for cases in (*FAMILIES.values(), DATA_SIZED) for each in cases}
    assert ours <= IMPLEMENTATIONS.by_op.keys()


@pytest.mark.parametrize("mode", ["step", "jit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_agree_with_onnxruntime(family, mode):
    check(FAMILIES[family], lambda graph, feeds: npulab.run(graph, feeds, mode=mode))


def test_a_sequence_too_long_for_blocks_agrees_too():
    check([recurrent("RNN", 1, steps=2100, batch=1, activations=["Sigmoid"])], npulab.run)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wide_run_agrees_too(family):
    check(FAMILIES[family], run_wide)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_kernel_narrows_in_a_wide_run(family):
    graph, feeds = graph_of(*(each for each in FAMILIES[family] if each.op != "BitCast"))
    inputs = {name: jax.ShapeDtypeStruct(x.shape, dtypes.widened(x.dtype)) for name, x in feeds.items()}
    with running():
        program = stage(graph, inputs, wide=True)
        traced = str(jax.make_jaxpr(program)(dict(program.known), inputs))
    assert not re.findall(r"\b(?:f32|f16|bf16|c64)\[.*", traced)


@pytest.mark.parametrize("each", DATA_SIZED, ids=str)
def test_an_op_whose_size_depends_on_the_data_runs_in_step_mode_alone(each):
    check([each], npulab.run)
    check([each], run_wide)
    with pytest.raises(npulab.UnsupportedError, match="depends on the data"):
        npulab.run(*graph_of(each), mode="jit")


def test_elementwise_ops_treat_special_values_as_onnxruntime_does():
    unary = [each for each in FAMILIES["functions"] + FAMILIES["activations"] if len(each.inputs) == 1]
    cases = [
        *(case(each.op, SPECIAL, **each.attrs) for each in unary if not each.expected),
        *(case(op, LEFT, RIGHT) for op in ("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Equal", "LessOrEqual")),
        case("Mod", LEFT, RIGHT, fmod=1),
        *(case("Clip", SPECIAL, *bounds) for bounds in [(0.0,), (None, 0.0), (0.0, 6.0), (NAN, 1.0), (2.0, 1.0)]),
        case("Clip", np.float16([INF, -INF]), np.float16(0)),
        *(case("Cast", SPECIAL, to=code) for code in (9, 10, 11)),
        case("QuantizeLinear", SPECIAL, 0.1, np.int8(3)),
    ]
    check(cases, npulab.run, signed_zeros=True)


def test_rows_with_special_values_come_out_as_in_onnxruntime():
    cases = [
        *(case(op, LEFT, RIGHT) for op in ("Max", "Min")),
        *(case(op, SPECIAL_ROWS, axis=1) for op in ("ArgMax", "ArgMin", "Hardmax", "Softmax", "LogSoftmax")),
        *(case(op, SPECIAL_ROWS, [1]) for op in ("ReduceSum", "ReduceProd", "ReduceL2", "ReduceLogSumExp")),
        case("ArgMax", SPECIAL_ROWS, axis=1, select_last_index=1),
        case("TopK", SPECIAL_ROWS, [2], outputs=2),
        case("LpNormalization", np.zeros((1, 3), np.float32)),
        case("DynamicQuantizeLinear", np.zeros(3, np.float32), outputs=3),
    ]
    check(cases, npulab.run)


@pytest.mark.parametrize("mode", ["step", "jit"])
def test_empty_tensors_come_out_as_in_onnxruntime(mode):
    empty = floats(2, 0)
    cases = [
        *(
            case(op, empty, [axis])
            for op in OPS
            if op.startswith("Reduce") and op != "ReduceScatter"
            for axis in (0, 1)
        ),
        *(case(op, empty) for op in ("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "Exp", "Transpose", "Trilu")),
        case("Add", empty, floats(1)),
        case("MatMul", empty, floats(0, 3)),
        case("Concat", empty, floats(2, 3), axis=1),
        case("Gather", floats(0, 3), integers(0)),
        case("ScatterND", floats(3), integers(0, 1), floats(0)),
        case("Pad", empty, [0, 1, 0, 1], 2.0),
        case("Tile", floats(2), [0]),
        case("Expand", floats(1, 3), [0, 1]),
        case("CumSum", empty, 1, exclusive=1),
        case("TopK", floats(3), [0], outputs=2),
        case("LayerNormalization", floats(0, 2), floats(2)),
        case("DynamicQuantizeLinear", empty, outputs=3),
        case("Range", 3, 3, 1),
    ]
    check(cases, lambda graph, feeds: npulab.run(graph, feeds, mode=mode))


@pytest.mark.parametrize(
    ("each", "cause"),
    [
        (case("Div", [4, 5], [2, 0]), "division by zero"),
        (case("Mod", [4, 5], 0), "division by zero"),
        (case("Gather", floats(3), [3]), "index 3 is out of range"),
        (case("Gather", floats(3, 0), [-4]), "index -4 is out of range"),
        (case("GatherElements", floats(2, 3), [[0, 2]]), "index 2 is out of range"),
        (case("GatherND", floats(2, 3), [[1, 3]]), "index 3 is out of range"),
        (case("ScatterElements", floats(3), [-4], [1.0]), "index -4 is out of range"),
        (case("ScatterND", floats(3), [[3]], [1.0], reduction="add"), "index 3 is out of range"),
        (case("TensorScatter", floats(1, 3, 2), floats(1, 2, 2), [2]), "does not fit"),
        (case("ReverseSequence", floats(3, 2), [4, 1]), "sequence length 4"),
        (case("RoiAlign", floats(1, 1, 3, 3), [[0.0, 0, 2, 2]], [1]), "index 1 is out of range"),
        (case("Pad", floats(0), [1, 1], mode="edge"), "empty"),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["step", "jit"])
def test_the_values_that_onnxruntime_rejects_are_rejected(each, cause, mode):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        expected_results(each)
    with pytest.raises(ExecutionError, match=f"{each.op}.*{cause}"):
        npulab.run(*graph_of(each), mode)


@pytest.mark.parametrize(
    ("each", "cause"),
    [
        (case("Add", floats(2, 3), floats(2)), r"\[2, 3\] and \[2\] do not broadcast"),
        (case("Add", floats(2), integers(2)), "mix float32 and int64"),
        (case("ReduceSum", flags(2)), "does not take bool"),
        (case("Reshape", floats(2, 3), [4, -1]), "cannot reshape"),
        (case("Pad", floats(3), [1, 1, 1]), "need 2 pads"),
        (case("Pad", floats(3), [1, 1], mode="mirror"), "mode must be one of"),
        (case("Tile", floats(3), [-1]), "cannot repeat"),
        (case("TopK", floats(3), [4], outputs=2), "cannot take 4 of 3"),
        (case("Einsum", floats(2, 3), equation="ii"), "does not fit"),
        (case("Einsum", floats(2), equation="i->j"), "is new"),
        (case("GatherND", floats(2), [[0, 0]]), "do not fit"),
        (case("ScatterND", floats(3, 2), [[0]], floats(1, 3)), r"must have the shape \[1, 2\]"),
        (case("BatchNormalization", floats(1, 3), *floats(4, 2)), r"must have the shape \[3\]"),
        (case("QuantizeLinear", floats(2, 3), floats(2)), r"a scalar or \[3\]"),
        (case("Resize", floats(2, 3)), "either scales or sizes"),
        (case("DepthToSpace", floats(1, 6, 2, 2), blocksize=2), "not a multiple of 4"),
        (case("BitCast", floats(2), to=7), "differ in width"),
        (case("GRU", floats(2, 1, 3), floats(1, 6, 4), floats(1, 6, 2), hidden_size=2), r"\[1, 6, 3\]"),
    ],
    ids=str,
)
def test_inference_rejects_the_operands_that_onnxruntime_rejects(each, cause):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        expected_results(each)
    with pytest.raises(ShapeError, match=f"{each.op} node.*{cause}"):
        graph_of(each)


def test_a_quantizer_divides_in_the_dtype_of_its_scale_unless_it_runs_wide():
    half = case("QuantizeLinear", np.float16([1.385, -1.515]), np.float16(0.013), np.int8(0))
    check([half], npulab.run)
    (wide,) = run_wide(*graph_of(half)).values()
    assert wide.tolist() == np.rint(half.inputs[0].astype(float) / float(half.inputs[1])).tolist() == [107, -117]


def test_a_wide_run_reads_the_bits_of_the_declared_dtype():
    x = np.array([1.5, -3e20], dtypes.as_dtype("bfloat16"))
    (bits,) = run_wide(*graph_of(case("BitCast", x, to="int16"))).values()
    np.testing.assert_array_equal(bits, x.view(np.int16))


def test_log_softmax_keeps_a_tiny_log_probability():
    (result,) = npulab.run(*graph_of(case("LogSoftmax", [0.0, -30.0]))).values()
    np.testing.assert_allclose(result, [-np.exp(-30), -30], rtol=1e-6)


def test_dropout_refuses_to_draw():
    with pytest.raises(npulab.UnsupportedError, match="training"):
        npulab.run(*graph_of(case("Dropout", floats(3), 0.5, True)))
