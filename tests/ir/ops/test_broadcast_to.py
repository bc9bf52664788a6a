import numpy as np
import pytest

import npulab
from npulab.support.errors import ExecutionError, ShapeError


def broadcast(shape, target, given="int64"):
    builder = npulab.GraphBuilder("broadcast")
    x = builder.input("x", "float32", shape)
    if given == "attribute":
        return builder.build(y=builder.op("BroadcastTo", x, _shape_values=target))
    return builder.build(y=builder.op("BroadcastTo", x, np.array(target, given)))


def noise(shape):
    """Any bits at all, so that NaNs and denormals are copied too."""
    return np.random.default_rng(0).integers(0, 2**32, shape, np.uint32).view(np.float32)


# This test and the next hold the nine cases of CANN's own test of BroadcastTo's inference.
@pytest.mark.parametrize("mode", ["step", "jit"])
@pytest.mark.parametrize(
    ("shape", "target", "given", "expected"),
    [
        ((1, 7, 2), (6, 7, 2), "int64", (6, 7, 2)),
        ((1, 3, 4), (2, 3, 4), "int32", (2, 3, 4)),
        ((3, 4), (5, 1, 3, 4), "int64", (5, 1, 3, 4)),
        ((3, 4), (-1, 1, 3, 4), "int64", (1, 1, 3, 4)),
        ((3, 4), (-1, 4), "int64", (3, 4)),
        ((1, 3, 4), (2, 3, 4), "attribute", (2, 3, 4)),
    ],
)
def test_it_broadcasts_bit_for_bit(shape, target, given, expected, mode):
    graph, x = broadcast(shape, target, given), noise(shape)
    y = npulab.run(graph, {"x": x}, mode=mode)["y"]
    assert graph.outputs[0].shape == y.shape == expected
    assert y.tobytes() == np.broadcast_to(x, expected).tobytes()


@pytest.mark.parametrize(
    ("shape", "target", "given", "cause"),
    [
        ((1, 3, 4, 5), (2, 3), "int64", "lower rank"),
        ((1, 3, 4), (2, 3, 4), "float32", "int32 or int64"),
        ((2, 3, 4), (5, 3, 4), "int64", "only a size of 1"),
    ],
)
def test_an_error_shows_both_shapes(shape, target, given, cause):
    with pytest.raises(ShapeError, match=cause) as caught:
        broadcast(shape, target, given)
    assert str(list(shape)) in str(caught.value)
    assert str(np.array(target, given).tolist()) in str(caught.value)


@pytest.mark.parametrize(
    ("shape", "target", "given"),
    [
        ((1, 3), (-2, 3), "int64"),
        ((3,), (-2, 3), "int32"),
        ((3,), (-2, 3), "attribute"),
        ((2, 3), (4, 3), "attribute"),
        ((2, 3), (3,), "attribute"),
        ((3,), (), "attribute"),
    ],
)
def test_it_refuses_the_nonsense_that_cann_lets_through(shape, target, given):
    with pytest.raises(ShapeError, match="cannot broadcast"):
        broadcast(shape, target, given)


@pytest.mark.parametrize(
    ("shape", "target", "given", "expected"),
    [
        ((), (), "attribute", ()),
        ((3, 4), (-1, -1, 4), "attribute", (None, None, 4)),
        ((1, 4), (0, 4), "int64", (0, 4)),
        ((3, "n"), (-1, 2, 3, -1), "int32", (1, 2, 3, "n")),
        ((None, "n"), (-1, 5), "int64", (None, 5)),
        (None, (2, -1), "int64", (2, None)),
    ],
)
def test_it_infers_what_can_be_known(shape, target, given, expected):
    assert broadcast(shape, target, given).outputs[0].shape == expected


@pytest.mark.parametrize("mode", ["step", "jit"])
def test_an_unknown_size_in_the_attribute_runs_as_that_of_x(mode):
    graph = broadcast((3, 1), (-1, -1, 4), "attribute")
    assert npulab.run(graph, {"x": noise((3, 1))}, mode=mode)["y"].shape == (1, 3, 4)


def test_a_symbolic_size_is_checked_when_it_runs():
    graph = broadcast(("n",), (5,))
    assert [npulab.run(graph, {"x": noise(size)})["y"].shape for size in (1, 5)] == [(5,), (5,)]
    with pytest.raises(ExecutionError, match=r"\[3\] to \[5\]"):
        npulab.run(graph, {"x": noise(3)})


@pytest.mark.parametrize("mode", ["step", "jit"])
def test_a_target_may_be_known_only_when_it_runs(mode):
    builder = npulab.GraphBuilder("broadcast")
    y = builder.op("BroadcastTo", builder.input("x", "float32", (3, 1)), builder.input("target", "int32", (3,)))
    assert y.shape == (None, 3, None)
    graph, x = builder.build(y=y), noise((3, 1))
    assert npulab.run(graph, {"x": x, "target": np.int32([2, -1, 4])}, mode=mode)["y"].shape == (2, 3, 4)
    with pytest.raises(ExecutionError, match=r"\[3, 1\] to \[2, 4, 4\]"):
        npulab.run(graph, {"x": x, "target": np.int32([2, 4, 4])}, mode=mode)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_computed_target_gives_a_shape(dtype):
    builder = npulab.GraphBuilder("broadcast")
    rows = builder.op("Gather", builder.op("Shape", builder.input("like", "float32", ("n", "m"))), [1])
    target = builder.op("Concat", builder.op("Cast", rows, to=dtype), np.array([-1], dtype), axis=0)
    assert builder.op("BroadcastTo", builder.input("x", "float32", (3,)), target).shape == ("m", 3)


def test_expand_is_two_way_and_broadcast_to_is_not():
    builder = npulab.GraphBuilder("broadcast")
    x = builder.input("x", "float32", (3, 1))
    assert builder.op("Expand", x, [1, 4]).shape == (3, 4)
    with pytest.raises(ShapeError, match=r"\[3, 1\] to \[1, 4\]"):
        builder.op("BroadcastTo", x, [1, 4])
