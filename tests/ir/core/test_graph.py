import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab import GraphBuilder
from npulab.ir import dims, specialize


def test_a_graph_cannot_be_changed_and_keeps_no_hold_on_the_users_array():
    b, weight = GraphBuilder(), np.ones(3, np.float32)
    graph = b.build(y=b.op("Softmax", b.op("Mul", b.input("x", "float32", (3,)), weight)))
    weight[:] = 7
    (constant,) = graph.constants.values()
    assert constant.data.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="read-only"):
        constant.data[0] = 2
    with pytest.raises(TypeError, match="in place"):
        graph.nodes[1].attrs["axis"] = 0


def test_outputs_keep_their_names_also_for_an_input_or_a_repeated_value():
    b = GraphBuilder()
    x = b.input("x", "int32", (2,))
    y = b.op("Neg", x)
    results = npulab.run(b.build(same=x, one=y, two=y), {"x": [1, 2]})
    assert {name: array.tolist() for name, array in results.items()} == {
        "same": [1, 2],
        "one": [-1, -2],
        "two": [-1, -2],
    }


def test_the_printer_shows_types_attributes_control_edges_and_no_control_characters():
    b = GraphBuilder("g")
    x = b.input("x\x1b[31m", "float16", (2, "n", None))
    b.op("Neg", x, name="first")
    assert str(b.build(b.op("Softmax", x, axis=1, name="y", after=["first"]))).splitlines() == [
        r"graph g(%x\x1b[31m: float16[2, n, ?]) {",
        r"  %first: float16[2, n, ?] = Neg(%x\x1b[31m)",
        r"  %y: float16[2, n, ?] = Softmax(%x\x1b[31m, axis=1) after first",
        "  return %y",
        "}",
    ]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda b, x: b.op("Rellu", x), npulab.UnsupportedError, "did you mean Relu"),
        (lambda b, x: b.op("Softmax", x, axes=1, name="s"), npulab.ShapeError, "'s'.*no attribute 'axes'"),
        (lambda b, x: b.op("Softmax", x, axis="last"), npulab.ShapeError, "must be int"),
        (lambda b, x: b.op("Add", x, np.ones(3, np.float32)), npulab.ShapeError, r"\[2\] and \[3\]"),
        (lambda b, x: b.build(GraphBuilder().input("z", "float32", ())), npulab.GraphError, "'z', which nothing makes"),
    ],
)
def test_a_mistake_in_building_is_named(build, error, message):
    b = GraphBuilder()
    with pytest.raises(error, match=message):
        build(b, b.input("x", "float32", (2,)))


def test_the_verifier_holds_a_graph_to_its_level():
    b = GraphBuilder(level="device")
    graph = b.build(b.op("TransData", b.input("x", "float16", (20, 20)), dst_format="FRACTAL_NZ"))
    with pytest.raises(npulab.GraphError, match="belongs to the device level"):
        npulab.verify(replace(graph, level="graph"))


def test_a_shape_for_one_input_binds_the_same_symbols_in_the_others():
    b = GraphBuilder()
    graph = b.build(b.op("Add", b.input("a", "float32", ("n", "m")), b.input("b", "float32", ("m",))))
    assert specialize(graph, {"a": (3, 4)}).inputs[1].shape == (4,)
    with pytest.raises(npulab.InputError, match="dimension m is 4 in 'a' but 5 in 'b'"):
        specialize(graph, {"a": (3, 4), "b": (5,)})
    with pytest.raises(npulab.InputError, match="dimension n of input 'a' is unbound"):
        specialize(graph, {"b": (5,)})


def test_nothing_recurses_on_depth(tmp_path):
    b = GraphBuilder()
    value = b.input("x", "int32", ("n",))
    for _ in range(3001):
        value = b.op("Neg", value)
    npulab.save(pickle.loads(pickle.dumps(b.build(y=value))), tmp_path / "deep.npug")
    graph = npulab.load(tmp_path / "deep.npug")
    assert npulab.run(graph, {"x": [1]})["y"].tolist() == [-1]
    assert len(npulab.optimize(graph, check=False).graph.nodes) == 1


@pytest.mark.parametrize("seed", range(4))
def test_symbolic_arithmetic_agrees_with_integers(seed):
    rng = random.Random(seed)
    both = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a // b, lambda a, b: a % b]
    functions = [(each, each) for each in both] + [(dims.minimum, min), (dims.maximum, max)]
    for _ in range(150):
        sizes = {name: rng.choice([0, 1, 2, 5, 12]) for name in "abc"}
        pool = [(dims.symbol(name), size) for name, size in sizes.items()] + [(n, n) for n in (-3, 1, 2, 4, 6)]
        for _ in range(6):
            (x, x_value), (y, y_value), (symbolic, plain) = rng.choice(pool), rng.choice(pool), rng.choice(functions)
            if y_value != 0:
                pool.append((symbolic(x, y), plain(x_value, y_value)))
        for expression, expected in pool:
            assert dims.substitute(expression, sizes) == expected, expression
            assert dims.bounds(expression)[0] <= expected <= dims.bounds(expression)[1], expression
