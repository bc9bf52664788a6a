import pytest

import npulab
from npulab.hw_model import Matmul, MatmulTiling, estimate_op, price
from npulab.support.errors import InputError


def test_the_fixpipe_is_busy_only_with_what_it_writes():
    cost = estimate_op("MatMul", (1, 4096), (4096, 128256)).kernels[0].cost
    assert cost.pipe_us["fixpipe"] < 0.01 * cost.latency_us


def test_mte1_takes_about_as_long_as_huawei_measured():
    """hicann/asc-devkit gives 2,538 us for this product and tile at 1,850 MHz."""
    cost = price(Matmul(8192, 8192, 8192), "910b1", MatmulTiling(128, 256, 256, 64))
    assert cost.pipe_us["mte1"] == pytest.approx(2538, rel=0.3)


def test_a_deep_product_with_a_small_result_is_split_along_k():
    work = Matmul(32, 32, 2**18)
    best = price(work)
    assert best.tiling.split_k > 1
    assert best.latency_us < 0.5 * price(work, tiling=MatmulTiling(16, 16, 2048, 512)).latency_us


def test_an_operand_that_stays_in_l1_is_loaded_once_a_run():
    work = Matmul(24 * 128, 1024, 256)
    plain, kept = (price(work, tiling=MatmulTiling(128, 128, 128, 64, keep_a=run)) for run in (1, 8))
    assert plain.path_bytes["gm->l1"] - kept.path_bytes["gm->l1"] == 7 * work.m * work.k * 2
    assert kept.pipe_us["mte2"] < plain.pipe_us["mte2"]


def test_a_dtype_that_the_chip_lacks_is_refused():
    for op, shapes in ("MatMul", [(64, 64)] * 2), ("Relu", [(64,)]):
        with pytest.raises(InputError, match="310p has no bfloat16"):
            estimate_op(op, *shapes, dtype="bfloat16", chip="310p")
    with pytest.raises(InputError, match="310p has no bfloat16"):
        estimate_op("Cast", (64,), to="bfloat16", chip="310p")


@npulab.define_op("test.cost.Block")
def block(b, x, w, bias, residual):
    return b.op("Add", b.op("Gelu", b.op("Add", b.op("MatMul", x, w), bias)), residual)


@npulab.define_op("test.cost.Packed")
def packed(b, x, w, scales, *, block_size: int = 0):
    return b.op("MatMul", x, b.op("DequantizeLinear", w, scales, axis=0 if block_size else 1, block_size=block_size))


@npulab.define_op("test.cost.BothQuantized")
def both_quantized(b, x, w, scale):
    return b.op("MatMul", b.op("DequantizeLinear", x, scale), b.op("DequantizeLinear", w, scale))


def test_an_epilogue_is_part_of_the_matmul():
    m, k, n = 4096, 1024, 4096
    (kernel,) = estimate_op("test.cost.Block", (m, k), (k, n), (n,), (m, n)).kernels
    assert kernel.cost.work.bias and kernel.cost.work.epilogue.ops == ("Gelu", "Add")
    assert sum(kernel.cost.work.read_bytes) == 2 * (m * k + k * n + m * n)
    alone = estimate_op("MatMul", (m, k), (k, n)).latency_us
    apart = alone + estimate_op("Gelu", (m, n)).latency_us + 2 * estimate_op("Add", (m, n), (m, n)).latency_us
    assert alone < kernel.latency_us < apart
    assert kernel.trust.level != "guessed"


def test_packed_weights_are_read_as_they_are_stored():
    k, n, typed = 8192, 16384, npulab.TensorType
    (bytewise,) = estimate_op("test.cost.Packed", (1, k), typed("int8", (k, n)), (n,)).kernels
    (halved,) = estimate_op("test.cost.Packed", (1, k), typed("int4", (k, n)), (k // 128, n), block_size=128).kernels
    assert bytewise.cost.work.read_bytes[1] == k * n + 2 * n
    assert halved.cost.work.read_bytes[1] == k * n / 2 + 2 * n * k / 128
    assert halved.latency_us <= bytewise.latency_us < 0.8 * estimate_op("MatMul", (1, k), (k, n)).latency_us


def test_two_dequantized_factors_are_multiplied_as_integers():
    factor = npulab.TensorType("int8", (8192, 8192))
    (kernel,) = estimate_op("test.cost.BothQuantized", factor, factor, ()).kernels
    assert (kernel.dtype, kernel.cost.work.out_dtype.name) == ("int8", "float16")
    assert kernel.latency_us < 0.8 * estimate_op("MatMul", (8192, 8192), (8192, 8192)).latency_us
