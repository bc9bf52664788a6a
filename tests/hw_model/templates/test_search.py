"""Properties of the tiling search, on seeded random kernels."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest

from npulab.hw_model import (
    FitError,
    Matmul,
    MatmulTiling,
    Stream,
    VectorKernel,
    VectorTiling,
    estimate_op,
    load_chip,
    price,
)
from npulab.hw_model.target.chip_file import BUILT_IN
from npulab.support.errors import InputError

SIZES = [1, 2, 7, 16, 17, 100, 128, 257, 1000, 1024, 4099, 8192, 16384]
GROWING = (
    *("gm_gb_per_s", "l2_read_rate", "l2_write_rate", "l0a_rate", "l0b_rate", "ub_rate"),
    *("l2_bytes", "l1_bytes", "l0a_bytes", "l0b_bytes", "l0c_bytes", "ub_bytes"),
)


def draw(seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.choice(SIZES, 3).tolist()
    dtype = rng.choice(["float16", "bfloat16", "float32", "int8"])
    if seed % 2:
        flags = dict(zip(("bias", "transpose_a", "transpose_b", "blocked_b"), (rng.random(4) < 0.4).tolist()))
        work = Matmul(m, n, k, dtype, int(rng.choice([1, 1, 12])), **flags)
    else:
        whole, row = Stream(dtype), Stream(dtype, (False, True), run=rng.choice([None, 3, 64]))
        op, reduced, sweeps = [("Add", (), 1), ("Mish", (), 1), ("Softmax", (1,), 3), ("Transpose", (), 1)][
            seed % 8 // 2
        ]
        work = VectorKernel(
            (m, n * int(rng.choice([1, 9]))), (whole, row), (whole,), ((op, whole),), (), reduced, sweeps
        )
    return work, load_chip(str(rng.choice(BUILT_IN)), missing_dtypes=[]), tuple(rng.choice([0, 0, 0.5, 1], 2).tolist())


@pytest.mark.parametrize("seed", range(120))
def test_never_faster_than_the_roofline_nor_over_a_buffer(seed):
    work, chip, _ = draw(seed)
    cost = price(work, chip)
    if isinstance(work, Matmul):
        depth = {"float32": chip.cube_depth_float32, "int8": 32}.get(work.dtype.name, 16)
        macs = work.batch * work.m * work.n * work.k
        assert cost.latency_us > macs / (256 * depth * chip.cube_cores * chip.clock_mhz)
        read = work.batch * (work.m + work.n) * work.k * work.dtype.itemsize
    else:
        read = math.prod(work.shape) * work.reads[0].dtype.itemsize
    assert cost.latency_us > read / chip.gm_gb_per_s / 1e3
    assert cost.latency_us >= max(cost.roofline_us, *cost.pipe_us.values())
    assert all(cost.peak_bytes[name] <= size for name, size in chip.buffers.items())
    assert set(cost.path_bytes) <= set(chip.paths)
    assert price(work, chip, cost.tiling) == cost


@pytest.mark.parametrize("seed", range(60))
def test_more_bandwidth_or_room_never_slows_a_kernel(seed):
    work, chip, warm = draw(seed)
    before = price(work, chip, warm=warm).latency_us
    for name, factor in zip(GROWING, itertools.cycle([3, 1.25, 2, 16][seed % 3 :])):
        larger = load_chip(chip, **{name: int(getattr(chip, name) * factor)})
        assert price(work, larger, warm=warm).latency_us <= before * (1 + 1e-12), name
    assert price(work, chip, warm=(1, 1)).latency_us <= before * (1 + 1e-12)


@pytest.mark.parametrize("m, n, k", [(1, 1, 1), (97, 131, 251), (128, 64, 256), (300, 17, 33)])
def test_matmul_bytes_are_those_of_the_loop_nest(m, n, k):
    moved = Counter()
    for _, row, column in itertools.product(range(2), range(0, m, 64), range(0, n, 32)):
        rows, columns = min(64, m - row), min(32, n - column)
        moved["gm->l1"] += 2 * columns
        for start in range(0, k, 96):
            moved["gm->l1"] += 2 * (rows + columns) * min(96, k - start)
            for step in range(start, min(start + 96, k), 32):
                moved["l1->l0a"] += 2 * rows * min(32, k - step)
                moved["l1->l0b"] += 2 * columns * min(32, k - step)
        moved["l0c->gm"] += 2 * rows * columns
    cost = price(Matmul(m, n, k, batch=2, bias=True), "910b2", MatmulTiling(64, 32, 96, 32, cores=1))
    assert cost.path_bytes == moved
    assert cost.peak_bytes == {"l1": 2 * 96 * 96 * 2 + 64, "l0a": 8192, "l0b": 4096, "l0c": 8192, "ub": 0}
    assert cost.tails == (m % 64, n % 32, k % 32)


def test_a_row_that_ub_cannot_hold_is_swept_again():
    short, long = (estimate_op("Softmax", (64, n), dtype="float32").kernels[0] for n in (1000, 1_000_000))
    assert short.path_bytes["gm->ub"] == 64 * 1000 * 4
    assert long.path_bytes == {"gm->ub": 3 * 64 * 4_000_000, "ub->gm": 64 * 4_000_000}


def test_what_does_not_fit_says_which_buffer_and_by_how_much():
    with pytest.raises(FitError, match=r"does not fit L0C.* 131,072 bytes too many") as caught:
        price(Matmul(512, 512, 512), "910b2", MatmulTiling(256, 256, 64, 64))
    assert (caught.value.buffer, caught.value.needed, caught.value.size) == ("l0c", 262144, 131072)
    with pytest.raises(FitError, match=r"Add node 'Add': the smallest tiling does not fit UB.* 32 bytes too many"):
        estimate_op("Add", (4096,), (4096,), chip="910b2,ub_bytes=64")


@pytest.mark.parametrize(
    "tiling, message",
    [
        (MatmulTiling(100, 64, 64, 64), "m must be a multiple of 16"),
        (MatmulTiling(64, 64, 48, 32), "k_l1 must be a multiple of 32"),
        (MatmulTiling(64, 64, 64, 64, cores=25), "25 cores"),
        (VectorTiling((64,)), "takes a MatmulTiling"),
    ],
)
def test_a_wrong_tiling_is_named(tiling, message):
    with pytest.raises(InputError, match=message):
        price(Matmul(512, 512, 512), "910b2", tiling)


@pytest.mark.parametrize(
    "chip, op, tiling, measured_us",
    [
        ("910b1", "MatMul", MatmulTiling(128, 256, 256, 64), 4121.16),
        ("950pr", "MatMul", MatmulTiling(256, 256, 256, 64), 2572.05),
        ("910b1", "Add", VectorTiling((16384,)), 264.02),
        ("950pr", "Add", VectorTiling((20480,)), 247.67),
        ("910b1", "Add", VectorTiling((4096,), cores=1, double_buffer=False), 6909.6),
    ],
)
def test_published_kernels_that_no_fit_has_seen(chip, op, tiling, measured_us):
    """Float16 at 8192 x 8192, from the best-practice examples of hicann/asc-devkit."""
    cost = estimate_op(op, (8192, 8192), (8192, 8192), chip=chip, tiling=tiling)
    assert cost.latency_us == pytest.approx(measured_us, rel=0.3)
