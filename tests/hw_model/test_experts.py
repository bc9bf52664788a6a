import numpy as np
import pytest

import npulab
from npulab import TensorType
from npulab.hw_model.workloads.experts import rows_of_experts
from npulab.ir.contrib.experts import EXPERTS

HIDDEN, INNER = 2048, 1024


def cost(tokens, dtype="bfloat16", held=64, block_size=0, chip="910b2"):
    b = npulab.GraphBuilder()
    inputs = [("x", "bfloat16", HIDDEN), ("chosen", "int64", 4), ("shares", "bfloat16", 4)]
    operands = [b.input(name, kind, (tokens, size)) for name, kind, size in inputs]
    shapes = [(HIDDEN, INNER), (HIDDEN, INNER), (INNER, HIDDEN)]
    operands += [b.constant(TensorType(dtype, (held, *shape))) for shape in shapes]
    for k, n in shapes:
        scale = TensorType("bfloat16" if block_size else "float32", (held, k // (block_size or k), n))
        operands.append(None if dtype == "bfloat16" else b.constant(scale))
    return npulab.estimate(b.build(b.op(EXPERTS, *operands, np.int64([0]), block_size=block_size, total=64)), chip)


@pytest.mark.parametrize(("tokens", "choices", "total"), [(1, 8, 128), (20, 2, 8), (1000, 8, 64), (7, 4, 4)])
def test_the_expected_rows_are_those_of_random_draws(tokens, choices, total):
    chosen = np.random.default_rng(0).random((100, tokens, total)).argsort()[..., :choices]
    drawn = np.array([np.bincount(each.ravel(), minlength=total) for each in chosen])
    rows, counts = np.array(rows_of_experts(tokens, choices, total, total)).T
    assert rows @ counts == pytest.approx(tokens * choices)
    for tile in 16, 128, 10**6:
        assert np.ceil(rows / tile) @ counts == pytest.approx(np.ceil(drawn / tile).sum(1).mean(), rel=0.02)


def test_only_the_chosen_experts_are_read_and_multiplied():
    one = cost(1)
    assert [kernel.op for kernel in one.kernels] == ["Dispatch", "GateUp", "SwiGLU", "Down", "Combine"]
    products = [kernel.cost.work for kernel in one.kernels[1::2]]
    assert sum(work.flops for work in products) == pytest.approx(4 * 6 * HIDDEN * INNER)
    assert sum(work.read_bytes[1] for work in products) == pytest.approx(4 * 6 * HIDDEN * INNER)
    assert 1 < cost(256).latency_us / (64 * 6 * HIDDEN * INNER / 1600e3) < 1.5


def test_fewer_bytes_or_more_bandwidth_take_less_time():
    whole = cost(64).latency_us
    assert 0.4 < cost(64, "int8").latency_us / whole < 0.65
    assert 0.2 < cost(64, held=16).latency_us / whole < 0.35
    assert 0.5 < cost(64, chip="910b2,gm_gb_per_s=3200").latency_us / whole < 0.65
    assert cost(64, "int4", block_size=128).kernels[1].cost.work.read_bytes[1] < 0.27 * 64 * 4 * HIDDEN * INNER
