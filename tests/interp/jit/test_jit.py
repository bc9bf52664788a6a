"""Jit mode's own machinery. Step mode, which is tested against onnxruntime, is the reference."""

import gc
import weakref

import numpy as np
import pytest

import npulab
from npulab.demos import demo
from npulab.interp.jit.staging import compiled_for
from npulab.interp.step.nodes import running

RNG = np.random.default_rng(0)


def draw(*shape):
    return RNG.normal(size=shape).astype("float32")


@pytest.mark.parametrize("sizes", [(9,), (7, 6), (5, 4, 6)])
def test_channels_stay_last_through_a_tangled_network(sizes):
    b, rank = npulab.GraphBuilder(), len(sizes)
    x, given = b.input("x", "float32", (2, 4, *sizes)), b.input("w", "float32", (4, 4, *[1] * rank))
    shared, window = b.constant(draw(4, 4, *[1] * rank)), {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
    y = b.op("Conv", b.op("Conv", x, shared, draw(4)), draw(4, 1, *[3] * rank), group=4, **window)
    y = b.op("BatchNormalization", b.op("Add", y, x), draw(4), draw(4), draw(4), np.abs(draw(4)))
    gate = b.op("Sigmoid", b.op("Conv", b.op("GlobalAveragePool", y), given))
    y = b.op("PRelu", b.op("Mul", b.op("Clip", y, -2.0, 2.0), gate), draw(4, *[1] * rank))
    pools = [b.op(op, y, strides=[2] * rank, ceil_mode=1, **window) for op in ("MaxPool", "AveragePool")]
    short = {"kernel_shape": [10] * rank, "strides": [7] * rank}
    graph = b.build(
        y,
        *(b.op(op, y, **short) for op in ("MaxPool", "AveragePool")),
        b.op("Softmax", b.op("Concat", *pools, axis=1), axis=1),
        b.op("Concat", y, x, axis=-1),
        b.op("Sub", y, draw(3, *[1] * (rank + 1), sizes[-1])),
        b.op("Conv", y, shared, pads=[1] * 2 * rank),
        b.op("Conv", y, shared, strides=[2] * rank),
        b.op("Conv", y, b.op("ReduceSum", y, list(range(2, rank + 2)))),
        b.op("Less", y, 0.1),
    )
    feeds = {"x": draw(2, 4, *sizes), "w": draw(4, 4, *[1] * rank)}
    for _ in range(2):
        for got, want in zip(npulab.run(graph, feeds, "jit").values(), npulab.run(graph, feeds).values(), strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-4, strict=True)
        feeds["x"][0, 1, 2] = np.nan


def test_programs_are_reused_and_share_their_weights():
    graph = demo("mlp")
    with running():
        one, again, two = (compiled_for(graph, {"x": draw(batch, 64)}, False)[0] for batch in (1, 1, 2))
    assert one is again and one is not two and one.weights["fc1.weight"] is two.weights["fc1.weight"]
    watched = weakref.ref(graph)
    del graph
    gc.collect()
    assert watched() is None


def test_a_shape_that_depends_on_data_is_refused():
    b = npulab.GraphBuilder()
    graph = b.build(b.op("NonZero", b.input("x", "float32", (3,))))
    with pytest.raises(npulab.UnsupportedError, match="shape depends on the data"):
        npulab.run(graph, {"x": draw(3)}, "jit")
