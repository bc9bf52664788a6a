"""All durations here are made up: by a chip with known coefficients, by a formula, or at random."""

import csv
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from npulab.cli import app
from npulab.hw_model import calibrate, estimate_op, load_chip
from npulab.hw_model.fit.measurements import read_measurements
from npulab.hw_model.fit.vendor_ops import launch_of
from npulab.support.errors import InputError

HEADER = ["op", "input_shapes", "input_dtypes", "output_shapes", "duration_us", "source", "chip"]
PROFILE = (
    "Op Name,OP Type,Task Duration(us),Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types\n"
    'mm,MatMulV3,1170.5,"""512,1024;2048,1024""",DT_BF16;DT_BF16,ND;ND,"""512,2048""",DT_BF16\n'
    'add,Add,2.25,"""4096;""",FLOAT;FLOAT,ND;ND,"""4096""",FLOAT\n'
    'add,Add,2.75,"""4096;""",FLOAT;FLOAT,ND;ND,"""4096""",FLOAT\n'
    "sync,hcom_allReduce,90.5,N/A,N/A,N/A,N/A,N/A\n"
)


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])
    return path


def vector_rows(duration, source="made", chip="910b2"):
    sizes = np.geomspace(1e3, 3e8, 30).astype(int).tolist()
    return [["Relu", n, "float16", n, duration(n), source, chip] for n in sizes]


def test_the_fit_finds_a_chip_with_other_coefficients(tmp_path):
    truth = load_chip("910b2", cube_efficiency=0.6, cube_gm_efficiency=0.5, cube_launch_us=12)
    rows = []
    for m, n, k in 2 ** np.random.default_rng(0).integers(5, 14, (40, 3)):
        time = estimate_op("MatMul", (m, k), (k, n), chip=truth).latency_us
        rows.append(["MatMul", f"{m}x{k};{k}x{n}", "float16;float16", f"{m}x{n}", time, "made", ""])
    result = calibrate(write(tmp_path / "kernels.csv", rows), cache="cold")
    (error,) = result.errors
    assert error["median"] < 4 and error["p90"] < 15
    assert result.chip.coefficients.cube_efficiency == pytest.approx(0.6, rel=0.1)
    assert result.chip.coefficients.mish_factor == load_chip("910b2").coefficients.mish_factor


def test_the_command_writes_a_chip_that_estimates_use(tmp_path):
    def formula(n):
        return 6 + 2 * n / 400e3

    rows = vector_rows(formula) + vector_rows(lambda n: 2 * formula(n), "other") + vector_rows(formula, chip="950pr")
    data, output = write(tmp_path / "kernels.csv", rows), tmp_path / "mine.toml"
    done = CliRunner().invoke(app, ["calibrate", str(data), "--source", "made=cold", "-o", str(output), "--json"])
    report = json.loads(done.stdout)
    own, transfer = report["errors"]
    assert own["median"] < 10 and transfer["test"] == "transfer" and transfer["median"] > 40
    assert report["skipped"] == {"on 950pr": 30}
    (kernel,) = estimate_op("Relu", (5_000_000,), chip=output).kernels
    assert kernel.latency_us == pytest.approx(formula(5_000_000), rel=0.2)
    assert (kernel.trust.level, kernel.trust.median_error) == ("measured", own["median"])
    assert isinstance(CliRunner().invoke(app, ["calibrate", str(data), "-o", str(data)]).exception, InputError)


def test_what_the_rows_say_nothing_about_is_kept(tmp_path):
    chip = calibrate(write(tmp_path / "kernels.csv", vector_rows(lambda n: 6 + n / 2e5)), cache="cold").chip
    old = load_chip("910b2")
    assert chip.coefficients.transpose_setup_us == old.coefficients.transpose_setup_us
    assert chip.coefficients.vector_launch_us > 3 * old.coefficients.vector_launch_us
    kinds = {entry.kind for entry in chip.accuracy}
    assert {"matmul", "elementwise"} <= kinds and "normalization" not in kinds  # its coefficients have moved


def test_a_fit_that_is_worse_than_the_chip_was_says_so(tmp_path):
    rows = [
        ["Softmax", f"{n}x999", "float16", f"{n}x999", estimate_op("Softmax", (n, 999)).latency_us, source, ""]
        for n, source in ((10, "a"), (1000, "a"), (100_000, "b"))
    ]
    result = calibrate(write(tmp_path / "few.csv", rows), cache="cold")
    assert "910b2 as it was gets 0.0%" in str(result) and "2 sources were fitted as one" in str(result)
    assert not calibrate(write(tmp_path / "many.csv", vector_rows(lambda n: 6 + n / 2e5)), cache="cold").advice


def test_refining_on_the_same_rows_is_not_called_cross_validation(tmp_path):
    data = write(tmp_path / "kernels.csv", vector_rows(lambda n: 6 + n / 2e5))
    assert "these same rows" in str(calibrate(data, calibrate(data).chip, refine=True))


def test_a_held_out_kernel_does_not_move_its_own_prediction(tmp_path):
    def predicted(factor):
        rows = vector_rows(lambda n: 3 + n / 5e5)
        rows[20][4] *= factor
        return calibrate(write(tmp_path / "kernels.csv", rows), cache="cold").points[20]["predicted_us"]

    assert predicted(10) == pytest.approx(predicted(1), rel=0.002)


def with_delimiter(delimiter, decimal="."):
    rows = list(csv.reader(PROFILE.splitlines()))
    quoted = (('"' + cell.replace('"', '""').replace(".", decimal) + '"' for cell in row) for row in rows)
    return "\n".join(map(delimiter.join, quoted))


@pytest.mark.parametrize(
    "text",
    [
        PROFILE,
        "\ufeff" + PROFILE.replace("\n", "\r\n"),
        "Profile of run 7\n\n" + PROFILE.replace("\n", "\n,,,,,,,\n\n"),
        PROFILE.replace("OP Type", "Type").replace("Task Duration(us)", " duration (\u00b5s)").replace('"""', '"'),
        PROFILE.replace("1170.5", '"1,170.5"'),
        with_delimiter(";", decimal=","),
        with_delimiter(";", decimal=",").replace("1170", "1\u00a0170"),
        with_delimiter("\t"),
        with_delimiter("\t", decimal=",").replace("2,25", "2,250"),
    ],
)
def test_a_profile_as_people_save_it(tmp_path, text):
    (tmp_path / "op_summary.CSV").write_bytes(text.encode())
    (matmul, add), skipped = read_measurements(tmp_path / "op_summary.CSV")
    assert (matmul.duration_us, add.duration_us, skipped) == (1170.5, 2.5, {"no shapes": 1})
    work = launch_of(matmul).work
    assert (work.m, work.n, work.k, work.transpose_b, work.dtype.name) == (512, 2048, 1024, True, "bfloat16")
    assert launch_of(add).work.read_bytes == (4096 * 4,)


@pytest.mark.parametrize(
    "text, message",
    [
        (PROFILE.replace("Input Shapes", "Inputs"), "no column for input_shapes"),
        (PROFILE.replace("2.25", "fast"), "line 3: the duration must be a number"),
        (PROFILE.replace("2.25", "-2"), "line 3: the duration must be a number"),
        (PROFILE.replace("2.25", '"2,250"'), "line 3: the duration '2,250' can be read in two ways"),
        (with_delimiter(";", decimal=",").replace("2,25", "2.250"), "line 3: the duration '2.250' can be read in two"),
        (with_delimiter(";").replace("2.25", "2,250"), "line 3: the duration '2,250' can be read in two"),
        (PROFILE.replace("4096;", "40a6;"), "line 3: a shape is written"),
        (PROFILE[:150], "line 2"),
        (PROFILE.splitlines()[0], "no row with both"),
        (PROFILE.replace("MatMulV3", "Magic").replace("Add", "Magic"), "no kernel to fit 910b2 to; .*2 Magic"),
    ],
)
def test_a_bad_profile_gets_its_cause(tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        calibrate(tmp_path / "bad.csv")
