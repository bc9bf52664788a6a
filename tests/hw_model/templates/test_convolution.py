import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from npulab.hw_model import estimate_op, load_chip, price
from npulab.hw_model.target.chip_file import BUILT_IN


def own_kernel(op, *shapes, **options):
    return next(kernel for kernel in estimate_op(op, *shapes, **options).kernels if kernel.op == op)


def multiplications(op, x, w, **attrs):
    """With ones for operands, each multiplication adds one to the result."""
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xwy"]
    graph = helper.make_graph([helper.make_node(op, ["x", "w"], ["y"], **attrs)], "g", ends[:2], ends[2:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    feed = {"x": np.ones(x, "float32"), "w": np.ones(w, "float32")}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0].sum(dtype="float64")


@pytest.mark.parametrize("seed", range(40))
def test_it_counts_real_multiplications_and_never_beats_the_roofline(seed):
    rng = np.random.default_rng(seed)
    op, rank = ["Conv", "ConvTranspose"][seed % 2], rng.integers(1, 4)
    groups, channels, filters = [(1, 3, 20), (1, 40, 33), (24, 1, 1), (4, 4, 8)][seed // 2 % 4]
    window, strides = rng.integers(1, 4, (2, rank)).tolist()
    x = (int(rng.integers(1, 4)), groups * channels, *rng.integers(5, 12, rank).tolist())
    w = (groups * filters, channels, *window) if op == "Conv" else (groups * channels, filters, *window)
    chip = load_chip(str(rng.choice(BUILT_IN)))
    cost = own_kernel(op, x, w, group=groups, strides=strides, chip=chip).cost
    assert cost.work.flops == 2 * multiplications(op, x, w, group=groups, strides=strides)
    assert cost.latency_us >= max(cost.roofline_us, *cost.pipe_us.values())
    assert all(cost.peak_bytes[name] <= size for name, size in chip.buffers.items())
    assert set(cost.path_bytes) <= set(chip.paths)
    assert price(cost.work, chip, cost.tiling).latency_us == price(cost.work, chip).latency_us


def test_a_transposed_convolution_costs_what_a_plain_one_with_its_multiplications_does():
    transposed = own_kernel("ConvTranspose", (1, 256, 64, 64), (256, 256, 4, 4), strides=(4, 4))
    plain = own_kernel("Conv", (1, 256, 64, 64), (4096, 256, 1, 1))
    assert 0.7 < transposed.latency_us / plain.latency_us < 1.5


def test_a_depthwise_convolution_fills_a_block_of_the_cube_with_groups():
    depthwise = own_kernel("Conv", (8, 256, 56, 56), (256, 1, 3, 3), group=256)
    dense = own_kernel("Conv", (8, 256, 56, 56), (256, 256, 3, 3))
    assert depthwise.latency_us < 0.6 * dense.latency_us


def test_float32_convolutions_run_at_the_rate_of_hf32_and_matmuls_do_not():
    conv = own_kernel("Conv", (8, 512, 32, 32), (512, 512, 3, 3), dtype="float32", chip="950pr").cost
    product = own_kernel("MatMul", (8192, 8192), (8192, 8192), dtype="float32", chip="950pr").cost
    float32_us = [cost.work.flops / (2 * 16 * 16 * 32 * 1650) for cost in (conv, product)]
    assert float32_us[0] / 8 < conv.latency_us < float32_us[0] / 3
    assert product.latency_us > float32_us[1]
