import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npulab
from npulab import GraphBuilder, TensorType
from npulab.hw_model import estimate


def lowered(graph):
    return npulab.optimize(graph, to="kernel", check=False).graph


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantized_weight_is_held_and_read_packed(dtype):
    b = GraphBuilder()
    packed = b.constant(TensorType(dtype, (4096, 8192)))
    w = b.op("DequantizeLinear", packed, np.float16(0.01))
    cost = estimate(b.build(b.op("MatMul", b.input("x", "float16", (1, 4096)), w, name="up")))
    (kernel,) = cost.kernels
    assert (kernel.name, kernel.op) == ("up", "Dequantize+MatMul")
    assert cost.memory.weight_bytes == packed.type.nbytes == pytest.approx(kernel.cost.work.read_bytes[1], 1e-3)


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize(("narrow", "wide"), [("bfloat16", "float32"), ("int8", "int32")])
def test_wide_sums_of_narrow_factors_are_one_narrow_matmul(narrow, wide, is_weight):
    x, w = jax.ShapeDtypeStruct((2, 64, 128), narrow), np.ones((256, 128), narrow)

    def product(x, w=w):
        return jnp.einsum("bmk,nk->bmn", x, w, preferred_element_type=wide)

    if is_weight:
        b = GraphBuilder()
        x, w = (b.op("Cast", each, to=wide) for each in (b.input("x", narrow, x.shape), w))
        graph = b.build(b.op("MatMul", x, b.op("Transpose", w)))
    else:
        graph = npulab.from_jax(product, x, w)
    for each in (graph, lowered(graph)):
        assert [(kernel.op, kernel.dtype) for kernel in estimate(each).kernels] == [("MatMul", narrow)]


def test_a_cast_stays_a_kernel_where_the_matmul_is_wide_or_not_its_only_reader():
    b = GraphBuilder()
    x, y, z = (b.op("Cast", b.input(name, "float16", (64, 64)), to="float32") for name in "xyz")
    cost = estimate(b.build(b.op("MatMul", x, b.input("w", "float32", (64, 64))), b.op("MatMul", y, z), y, z))
    assert [(kernel.op, kernel.dtype) for kernel in cost.kernels][3:] == [("MatMul", "float32")] * 2


def test_a_fused_kernel_of_the_kernel_level_is_named_by_what_it_does():
    b = GraphBuilder()
    x, y = (b.op("Cast", b.input(name, "float16", (64, 512)), to="float32") for name in "xy")
    ends = b.op("Softmax", x), b.op("RMSNormalization", y, np.ones(512, np.float32))
    z = b.input("z", "float16", (64, 512))
    graph = lowered(b.build(*(b.op("Cast", end, to="float16") for end in ends), b.op("Mul", z, b.op("Sigmoid", z))))
    assert {node.op for node in graph.nodes} == {"kernel.Fused"}
    assert sorted(kernel.op for kernel in estimate(graph).kernels) == ["RMSNorm", "Softmax", "Swish"]


def test_the_tile_level_prices_and_runs_such_steps_apart():
    b = GraphBuilder()
    x, y = (b.op("Cast", b.input(name, "float16", (32, 32)), to="float32") for name in "xy")
    w = b.op("DequantizeLinear", np.ones((32, 32), np.int8), np.float32(0.5))
    tiled = npulab.optimize(b.build(b.op("MatMul", b.op("MatMul", x, y), w)), to="tile", check=False).graph
    assert [node.op for node in tiled.nodes if node.op != "DequantizeLinear"] == ["tile.Kernel"] * 4
