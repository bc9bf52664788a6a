import dataclasses
import pickle
from pathlib import Path

import pytest

from npulab.hw_model import MatmulTiling, estimate_op, load_chip, save_chip
from npulab.hw_model.target.chip import FIGURES
from npulab.hw_model.target.chip_file import BUILT_IN, FOLDER
from npulab.support.errors import InputError

# A chip file of version 1, which must always load.
SAMPLE = """version = 1
name = "wide"
base = "910b2"
ub_bytes = "256 KiB"
l2_bytes = 100_000_000

[sources]
ub_bytes = "a plan"

[coefficients]
cube_launch_us = 2.0

[[accuracy]]
kind = "matmul"
dtypes = ["float16"]
rows = 40
median = 5.0
p90 = 12.5
"""


def test_the_built_in_chips_cite_every_figure():
    assert set(BUILT_IN) == {"910b1", "910b2", "910b3", "910b4", "310p", "950pr", "a3"}
    for chip in map(load_chip, BUILT_IN):
        assert all(chip.sources[name] for name in FIGURES if getattr(chip, name))


@pytest.mark.parametrize("typed", ["910B2", "Ascend910B2", "ascend 910b2", " Ascend-910B2 ", "ASCEND_910B2"])
def test_names_as_people_type_them(typed):
    assert load_chip(typed) is load_chip("910b2")


def test_one_figure_changes_in_python_or_in_text():
    chip = load_chip("910b2", ub_bytes=256 * 1024, clock_mhz=2000)
    assert (chip.ub_bytes, chip.clock_mhz, chip.l1_bytes) == (262144, 2000, 524288)
    typed = load_chip("Ascend910B2, ub_bytes=256KiB,clock_mhz = 2000")
    assert dataclasses.replace(typed, name=chip.name) == chip == pickle.loads(pickle.dumps(chip))
    assert load_chip("910b2", ub_bytes="192 KiB") is load_chip("910b2")


@pytest.mark.parametrize("prefix, newline", [("", "\n"), ("", "\r"), ("\ufeff", "\r\n")])
def test_a_file_as_people_save_it(tmp_path, prefix, newline):
    path = tmp_path / "ma puce é.TOML"
    path.write_bytes((prefix + SAMPLE.replace("\n", newline)).encode())
    chip = load_chip(path)
    assert (chip.name, chip.ub_bytes, chip.l2_bytes, chip.cube_cores) == ("wide", 262144, 10**8, 24)
    assert (chip.coefficients.cube_launch_us, chip.accuracy[0].p90, chip.sources["ub_bytes"]) == (2, 12.5, "a plan")
    assert "l2_bytes" not in chip.sources
    assert load_chip(f"{path},cube_cores=8").cube_cores == 8


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_saved_chip_loads_the_same(tmp_path, name):
    save_chip(load_chip(name), tmp_path / "chip.toml")
    again = load_chip(tmp_path / "chip.toml")
    assert again == load_chip(name) and again.sources == load_chip(name).sources


@pytest.mark.parametrize(
    "text, message",
    [
        ('base = "910b2"\nub = 5', "unknown field 'ub'; did you mean ub_bytes"),
        ('base = "910b2"\nub_bytes = "big"', "ub_bytes must be a number"),
        ('base = "910b2"\ncube_cores = 2.5', "cube_cores must be a positive whole number"),
        ('base = "910b2"\nclock_mhz = nan', "clock_mhz must be a number"),
        ('base = "910b2"\nl1_bytes = 0', "l1_bytes must be a positive"),
        ('base = "910b2"\npaths = ["gm->l1"]', "paths lacks l1->l0a"),
        ('base = "910b2"\n[coefficients]\ncube_efficiency = 1.5', "cube_efficiency must lie between"),
        ('base = "910b2"\n[coefficients]\ncube_eficiency = 1', "did you mean cube_efficiency"),
        ('base = "910b2"\naccuracy = 3', "accuracy"),
        ('base = "h100"', "base must be one of"),
        ("cube_cores = 4", "it lacks vector_cores"),
        ("version = 3\nl3_bytes = 5", "version 3"),
        ('base = "910b2"\nUB_BYTES = 5', "did you mean ub_bytes"),
        ("cube_cores: 4", "not a TOML chip file"),
        ("", "is empty"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, text, message):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_chip(tmp_path / "chip.toml")


@pytest.mark.parametrize(
    "chip, message",
    [
        ("910d", "no chip is named '910d'"),
        ("gone.toml", "cannot read"),
        ("910b2,ub=3", "ub_bytes"),
        (5, "not int"),
        ("ub_bytes=3", "as in 910b2,ub_bytes=3"),
    ],
)
def test_a_wrong_chip_is_named(chip, message):
    with pytest.raises(InputError, match=message):
        load_chip(chip)


def test_a_file_that_calibrate_wrote_in_version_1_still_loads():
    chip = load_chip(Path(__file__).with_name("chip_version_1.toml"))  # fitted to made-up durations
    assert (chip.name, chip.fitted_on, chip.ub_bytes) == ("made_up", "made_up", 256 * 1024)
    assert estimate_op("Relu", (2**22,), chip=chip).kernels[0].trust.level == "measured"


@pytest.mark.parametrize(
    "old, new, level",
    [
        ('"192 KiB"', "196608", "measured"),
        ('"192 KiB"', '"256 KiB"', "extrapolated"),
        ("\ncube_launch_us = ", "\ncube_launch_us = 1", "extrapolated"),
    ],
)
def test_an_edited_copy_of_a_chip_does_not_claim_its_accuracy(tmp_path, old, new, level):
    text = (FOLDER / "910b2.toml").read_text()
    assert old in text
    (tmp_path / "copy.toml").write_text(text.replace(old, new))
    assert estimate_op("Relu", (2**22,), chip=tmp_path / "copy.toml").kernels[0].trust.level == level


def test_trust_follows_chip_kind_and_dtype(tmp_path):
    def trust(op, *shapes, **options):
        return next(kernel.trust for kernel in estimate_op(op, *shapes, **options).kernels if kernel.op == op)

    square = (2048, 2048), (2048, 2048)
    measured = trust("MatMul", *square, dtype="bfloat16")
    assert measured.level == "measured" and 0 < measured.median_error < measured.p90_error
    (tmp_path / "910b2.toml").write_text('base = "910b2"\ncube_cores = 4')
    for unsure in (
        trust("MatMul", *square, dtype="float32", chip="950pr"),
        trust("MatMul", *square, dtype="float16", chip="310p"),
        trust("MatMul", *square, dtype="bfloat16", chip="950pr"),
        trust("MatMul", *square, dtype="bfloat16", chip="910b2,l2_bytes=1MiB"),
        trust("MatMul", *square, dtype="bfloat16", chip=tmp_path / "910b2.toml"),
        trust("MatMul", (16, 16), (16, 16), dtype="bfloat16"),
        trust("MatMul", (2**17, 2**17), (2**17, 2**17), dtype="bfloat16"),
        trust("MatMul", (64, 512, 64), (64, 64, 512), dtype="bfloat16"),
        trust("MatMul", *square, dtype="bfloat16", tiling=MatmulTiling(16, 16, 16, 16)),
        trust("Transpose", (1, 128, 12, 32), perm=[0, 2, 1, 3]),  # tiny, though its fitted setup is long
        trust("Conv", (1, 16, 8, 8), (16, 16, 3, 3)),
    ):
        assert (unsure.level, unsure.median_error) == ("extrapolated", None)


@pytest.mark.parametrize(
    ("op", "shapes", "released_us"),
    [
        ("MatMul", [(1024, 4096), (4096, 4096)], 143.850),
        ("MatMul", [(1, 4096), (4096, 11008)], 72.879),
        ("RMSNormalization", [(65536, 128), (128,)], 80.207),
        ("Softmax", [(4096, 1000)], 35.518),
        ("Conv", [(8, 64, 56, 56), (64, 64, 3, 3)], 49.298),
    ],
)
def test_a_fitted_chip_of_version_1_gives_what_its_release_gave(op, shapes, released_us):
    chip = Path(__file__).parents[2] / "samples" / "chip-v1.toml"
    assert estimate_op(op, *shapes, chip=chip).latency_us == pytest.approx(
        released_us, rel=0.1 if op == "Conv" else 0.02
    )


def test_a_fitted_chip_of_version_2_opens_with_its_figures_and_its_measured_error():
    chip = load_chip(Path(__file__).parents[2] / "samples" / "chip-v2.toml")
    assert (chip.gm_bytes, chip.l1_bytes, chip.missing_dtypes) == (24 * 10**9, 2**20, ("bfloat16",))
    assert chip.coefficients.handover_cycles == 1.388
    assert chip.fitted_on == chip.name == "310p"  # so its digest still holds
    assert [entry.kind for entry in chip.accuracy] == ["model"]
    assert estimate_op("MatMul", (512, 512), (512, 512), chip=chip).kernels[0].trust.level == "extrapolated"
