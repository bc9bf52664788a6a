"""Sequences of known length, which become plain tensors."""

import numpy as np
import pytest
from onnx_oracle import opset_of, parse, random_feeds, round_trip

import npulab

NUMBERS = "<int64 zero = {0}, int64 one = {1}, int64 four = {4}, int64 last = {-1}, int64[2] sizes = {2, 4}>"


def model(nodes, result="float[n, m]", more="", opset=13):
    return parse(opset, f"g (float[n, 6] x{more}) => ({result} y) {NUMBERS} {{ {nodes} }}")


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "nodes, result",
    [
        ("s = SplitToSequence<axis = 1>(x, four) y = SequenceAt(s, last)", "float[n, 2]"),
        ("s = SplitToSequence<axis = -1, keepdims = 0>(x, sizes) y = SequenceAt(s, one)", "float[n, 4]"),
        ("s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, four)", "float[n]"),
        ("s = SplitToSequence<axis = 1, keepdims = 0>(x, one) y = SequenceAt(s, four)", "float[n]"),
        ("s = SplitToSequence<axis = 1>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)", "float[n, 1, 6]"),
        ("s = SplitToSequence<axis = 1>(x, four) y = SequenceLength(s)", "int64"),
        (
            """e = SequenceEmpty() a = SequenceInsert(e, x) r = Relu(x) b = SequenceInsert(a, r, last)
            t = Tanh(x) c = SequenceInsert(b, t) d = SequenceErase(c, one) y = ConcatFromSequence<axis = 1>(d)""",
            "float[n, 12]",
        ),
        ("r = Relu(x) s = SequenceConstruct(x, r, x) t = SequenceErase(s) y = SequenceAt(t, last)", "float[n, 6]"),
    ],
)
def test_it_runs_and_is_saved_without_them(nodes, result, opset):
    source = model(nodes, result, opset=opset)
    graph, saved = round_trip(source, random_feeds(npulab.load(source), n=2))
    assert not any("Sequence" in node.op for node in graph.nodes) and opset_of(saved) == opset


def test_a_loop_may_walk_one():
    nodes = """s = SplitToSequence<axis = 1>(x) t = Identity(s) count = SequenceLength(t)
    y = Loop(count, "") <body = b (int64 i, bool on) => (bool go, float[n, 1] r) {
      go = Identity(on) r = SequenceAt(t, i) }>"""
    round_trip(model(nodes, "float[6, n, 1]", opset=16), {"x": np.arange(12, dtype="f").reshape(2, 6)})


def test_sizes_that_are_fed_still_make_a_known_number_of_pieces():
    source = model("s = SplitToSequence<axis = 1>(x, k) y = SequenceAt(s, one)", more=", int64[2] k")
    round_trip(source, {"x": np.arange(12, dtype="f").reshape(2, 6), "k": np.int64([1, 5])})


@pytest.mark.parametrize(
    "nodes, error, cause",
    [
        (
            "s = SplitToSequence(x) y = SequenceAt(s, one)",
            npulab.UnsupportedError,
            "number of pieces that is not known",
        ),
        (
            "s = SplitToSequence<axis = 1>(x, four) y = SequenceAt(s, k)",
            npulab.UnsupportedError,
            "position that is not",
        ),
        ("y = SplitToSequence<axis = 1>(x)", npulab.UnsupportedError, "a sequence that the graph's output takes"),
        (
            """e = SequenceEmpty()
            s = Loop(four, "", e) <body = b (int64 i, bool on, seq(float) a) => (bool go, seq(float) c) {
              go = Identity(on) c = SequenceInsert(a, x) }> y = ConcatFromSequence<axis = 0>(s)""",
            npulab.UnsupportedError,
            "sequence",
        ),
        ("s = SplitToSequence<axis = 1>(x) y = local.Use(s)", npulab.UnsupportedError, "a sequence that Use node"),
        (
            "s = SplitToSequence<axis = 1>(x, four) y = SequenceAt(s, four)",
            npulab.ShapeError,
            "4 is out of range for 2",
        ),
    ],
)
def test_what_cannot_become_tensors_is_named(nodes, error, cause):
    with pytest.raises(error, match=cause):
        npulab.load(model(nodes, more=", int64 k"))
