"""Rows in the profiler's forms, against the work of the same kernel in a graph."""

import pytest

from npulab import GraphBuilder
from npulab.hw_model.fit.measurements import read_measurements
from npulab.hw_model.fit.vendor_ops import launch_of
from npulab.hw_model.workloads.describe import describe
from npulab.support.errors import UnsupportedError

TITLES = "Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats,Duration(us)"


def read(tmp_path, *rows, titles="Type,Accelerator Core"):
    lines = [",".join(f'"{cell}"' for cell in (*row, 20)) for row in rows]
    (tmp_path / "kernel_details.csv").write_text("\n".join([f"{titles},{TITLES}", *lines]))
    return read_measurements(tmp_path / "kernel_details.csv")


def listed(types):
    shapes = ";".join(",".join(map(str, each.shape)) for each in types)
    formats = ";".join({"ND": "FORMAT_ND", "NC1HWC0": "NC1HWC0:1"}.get(each.format, each.format) for each in types)
    return shapes, ";".join(f"DT_{each.dtype.name.upper()}" for each in types), formats


@pytest.mark.parametrize("title", ["Task Type", "Accelerator Core", "core"])
def test_only_kernels_of_the_ai_cores_are_read(tmp_path, title):
    cores = ["AI_CORE", "AI_VECTOR_CORE", "MIX_AIC", "MIX_AIV", "N/A", "AI_CPU", "AI_CPU", "HCCL", "DSA_SQE"]
    rows = [("Relu", core, 8 + n, "FLOAT", "ND", 8 + n, "FLOAT", "ND") for n, core in enumerate(cores)]
    kept, skipped = read(tmp_path, *rows, titles=f"OP Type,{title}")
    assert len(kept) == 5 and skipped == {"that ran on AI_CPU": 2, "that ran on HCCL": 1, "that ran on DSA_SQE": 1}


NZ, IMAGE, FILTER = "FRACTAL_NZ", "NC1HWC0", "FRACTAL_Z"


@pytest.mark.parametrize("dtype, c0", [("float16", 16), ("float32", 8)])
@pytest.mark.parametrize(
    "name, op, operands, attrs",
    [
        ("Conv2D", "Conv", [((2, 32, 57, 57), IMAGE), ((48, 32, 5, 5), FILTER)], {"strides": (4, 4)}),
        ("Conv2D", "Conv", [((2, 32, 9, 9), IMAGE), ((40, 32, 3, 3), FILTER), ((40,), "ND")], {"pads": (1,) * 4}),
        ("Conv2D", "Conv", [((2, 32, 9, 9), "ND"), ((32, 1, 3, 3), "ND")], {"group": 32}),
        ("MatMulV2", "Gemm", [((32, 96), NZ), ((160, 96), NZ)], {"transB": 1}),
        ("MatMulV2", "Gemm", [((30, 90), "ND"), ((90, 150), NZ), ((150,), "ND")], {}),
        ("BatchMatMulV2", "MatMul", [((3, 32, 96), NZ), ((3, 96, 64), NZ)], {}),
        ("TransData", "TransData", [((2, 32, 9, 9), IMAGE)], {"dst_format": "ND"}),
        ("TransData", "TransData", [((40, 3, 5, 5), "ND")], {"dst_format": FILTER}),
        ("TransData", "TransData", [((100, 40), "ND")], {"dst_format": NZ}),
        ("Transpose", "Transpose", [((8, 64, 6, 6), "ND")], {"perm": (0, 2, 3, 1)}),
    ],
)
def test_a_row_is_the_work_of_the_node_that_it_came_from(tmp_path, name, op, operands, attrs, dtype, c0):
    b = GraphBuilder(level="device")
    values = [b.input(f"x{index}", dtype, shape) for index, (shape, _) in enumerate(operands)]
    values = [b.op("TransData", x, dst_format=to, c0=c0) if to != "ND" else x for x, (_, to) in zip(values, operands)]
    node = b.add(op, values, attrs | ({"c0": c0} if op == "TransData" else {}))
    row = name, "AI_CORE", *listed([value.type for value in values]), *listed([node.output.type])
    ((measured,), _) = read(tmp_path, row)
    assert launch_of(measured).work == next(launch.work for launch in describe(node) if not launch.part)


def test_each_operand_is_read_in_its_own_dtype(tmp_path):
    ((row,), _) = read(tmp_path, ("Add", "AIV", "64,64;64,64", "FLOAT;DT_BF16", "ND;ND", "64,64", "FLOAT", "ND"))
    assert launch_of(row).work.read_bytes == (4 * 4096, 2 * 4096)


@pytest.mark.parametrize(
    "row",
    [
        ("Transpose", "64,64", "FLOAT", "ND", "64,64", "FLOAT", "ND"),
        ("MatMul", "64,32;48,16", "FLOAT;FLOAT", "ND;ND", "64,16", "FLOAT", "ND"),
        ("Conv2D", "1,2,9,9,16;14,1,16,16", "FLOAT;FLOAT", f"{IMAGE};{FILTER}", "1,1,9,9,16", "FLOAT", IMAGE),
        ("Conv2D", "1,2,9,9,16;18,1,16,16", "FLOAT;FLOAT", f"{IMAGE};{FILTER}:32", "1,2,9,9,16", "FLOAT", IMAGE),
    ],
)
def test_a_row_that_could_be_several_kernels_is_left_out(tmp_path, row):
    ((measured,), _) = read(tmp_path, (row[0], "AI_CORE", *row[1:]))
    with pytest.raises(UnsupportedError):
        launch_of(measured)
