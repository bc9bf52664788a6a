import jax
import numpy as np
import pytest
from onnx_oracle import assert_agree, parse, round_trip, session

import npulab
from npulab.frontends.onnx.reading.reader import Reader
from npulab.ir import specialize

MODES = ("step", "jit")
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


BRANCHING = """
g (float[n,3] x, float[3] w) => (float[n,3] y, float[n,3] z) <float zero = {0}> {
  total = ReduceSum<keepdims = 0>(x)
  c = Greater(total, zero)
  y, z = If(c) <
    then_branch = a () => (float[?,3] t, float[?,3] u) { t = Mul(x, w) u = Add(t, zero) },
    else_branch = b () => (float[?,3] t, float[?,3] u) { t = Neg(x) u = Identity(x) }
  >
}"""

COUNTED = """
g (float[n] x, float[n] step) => (float[n] y, float[4,n] steps) <int64 four = {4}> {
  y, steps = Loop(four, "", x) <body = b (int64 i, bool go, float[?] v) => (bool on, float[?] next, float[?] seen) {
    on = Identity(go)
    f = Cast<to = 1>(i)
    scaled = Mul(step, f)
    next = Add(v, scaled)
    seen = Mul(next, next)
  }>
}"""


def test_if_captures_become_operands():
    x, w = np.abs(floats(2, 3)), floats(3)
    graph, _ = round_trip(parse(17, BRANCHING), {"x": x, "w": w}, {"x": -x, "w": w}, modes=MODES)
    assert [value.name for value in graph.nodes[-1].inputs] == ["c", "x", "w"]
    assert graph.outputs[0].shape == ("n", 3)


def test_bodies_follow_bound_shapes():
    fixed = specialize(npulab.load(parse(17, BRANCHING)), {"x": (5, 3)})
    assert all(value.type.is_static for node in fixed.walk() for value in node.outputs)


def test_a_branch_need_not_fit_the_shapes_for_which_it_is_not_taken():
    text = """
    g (float[2,n] x) => (float[?] y) <int64[1] one = {1}, int64[1] flat = {-1}> {
      width = Shape<start = 1>(x)
      c = Equal(width, one)
      y = If(c) <
        then_branch = a () => (float[?] t) { t = Squeeze(x, one) },
        else_branch = b () => (float[?] t) { t = Reshape(x, flat) }
      >
    }"""
    graph, _ = round_trip(parse(17, text), {"x": floats(2, 1)}, {"x": floats(2, 3)}, modes=MODES)
    assert specialize(graph, {"x": (2, 3)}).outputs[0].shape == (6,)
    assert [node.op for node in npulab.load(parse(17, text.replace("2,n", "2,3"))).nodes][-1] == "Reshape"
    guarded = text.replace("2,n] x", "2,3] x, bool c").replace("c = Equal(width, one)", "")
    graph, x = npulab.load(parse(17, guarded)), floats(2, 3)
    for mode in MODES:
        assert np.array_equal(npulab.run(graph, {"x": x, "c": np.array(False)}, mode)["y"], x.ravel())
    with pytest.raises(npulab.ExecutionError, match="cannot squeeze"):
        npulab.run(graph, {"x": x, "c": np.array(True)})


def test_a_counted_loop_stacks_its_results():
    graph, _ = round_trip(parse(17, COUNTED), {"x": floats(3), "step": floats(3)}, modes=MODES)
    assert [value.shape for value in graph.outputs] == [("n",), (4, "n")]


def test_a_counted_loop_is_differentiable():
    function = npulab.to_jax(npulab.load(parse(17, COUNTED)))
    slope = jax.grad(lambda step: function(np.ones(3, np.float32), step)["y"].sum())(floats(3))
    np.testing.assert_allclose(slope, [0 + 1 + 2 + 3] * 3)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_loop_that_ends_on_its_data(stacked):
    text = """
    g (float x, int64 most, bool start) => (float y$, float[?] all$) <float limit = {100}> {
      y$, all$ = Loop(most, start, x) <body = b (int64 i, bool go, float v) => (bool on, float next$, float seen$) {
        next = Add(v, v)
        on = Less(next, limit)
        seen = Neg(v)
      }>
    }"""
    parts = text.split("$")
    cases = [(3, 50, True), (3, 2, True), (3, 0, True), (3, 9, False)]
    feeds = [{"x": np.array(x, np.float32), "most": np.array(most), "start": np.array(go)} for x, most, go in cases]
    round_trip(parse(17, "".join(parts if stacked else parts[::2])), *feeds, modes=MODES)


def test_a_carried_value_may_grow_and_the_index_may_cut():
    text = """
    g (float[n,2] x, int64 count) => (float[?,2] y) <int64[1] zero = {0}, int64[1] one = {1}> {
      first = Slice(x, zero, one)
      y = Loop(count, "", first) <body = b (int64 i, bool go, float[?,2] v) => (bool on, float[?,2] next) {
        on = Identity(go)
        end = Unsqueeze(i, zero)
        rows = Slice(x, zero, end)
        next = Concat<axis = 0>(v, rows)
      }>
    }"""
    graph, _ = round_trip(parse(17, text), {"x": floats(4, 2), "count": np.array(4)}, modes=MODES)
    assert graph.outputs[0].shape == (None, 2)


def test_nested_bodies_reach_outer_values_and_computed_shapes():
    text = """
    g (float[n,2] x, bool c) => (float[n,2] y) <int64 two = {2}> {
      shape = Shape(x)
      y = Loop(two, "", x) <body = b (int64 i, bool go, float[?,2] v) => (bool on, float[?,2] next) {
        on = Identity(go)
        next = If(c) <
          then_branch = a () => (float[?,2] t) { f = Transpose(v) r = Reshape(f, shape) t = Add(r, x) },
          else_branch = e () => (float[?,2] t) { t = Mul(v, x) }
        >
      }>
    }"""
    round_trip(parse(17, text), *({"x": floats(3, 2), "c": np.array(c)} for c in (True, False)), modes=MODES)


@pytest.mark.parametrize("opset", [9, 17])
def test_scan_follows_its_axes_and_directions(opset):
    text = """
    g (float[2] start, float[2,n] a, float[n,2] b, float[2] w) => (float[2] last, float[2,n] all) {
      last, all = Scan(start, a, b) <
        num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = f (float[2] s, float[2] p, float[2] q) => (float[2] next, float[2] seen) {
          m = Mul(s, p)
          next = Add(m, q)
          seen = Mul(next, w)
        }
      >
    }"""
    feeds = {"start": floats(2), "a": floats(2, 5), "b": floats(5, 2), "w": floats(2)}
    graph, _ = round_trip(parse(opset, text), feeds, modes=MODES)
    assert graph.outputs[1].shape == (2, "n")


def test_a_wide_run_reaches_into_bodies():
    graph = npulab.load(parse(17, COUNTED))
    feeds = {"x": np.ones(1, np.float32), "step": np.full(1, 2**-40, np.float32)}
    for mode in MODES:
        assert npulab.run(graph, feeds, mode, wide=True)["y"] == 1 + 6 * 2**-40


def test_an_endless_loop_is_refused():
    graph = npulab.load(parse(17, COUNTED.replace("Loop(four,", 'Loop("",')))
    with pytest.raises(npulab.ExecutionError, match="rounds, which is the limit"):
        npulab.run(graph, {"x": floats(1), "step": floats(1)})


def test_nested_loops_do_not_double_the_work_at_each_depth(monkeypatch):
    depth, reads, read = 12, [], Reader.contents
    nodes = "b0 = Concat<axis = 0>(a0, x)"
    for at in range(depth):
        body = f"b (int64 i{at}, bool c{at}, float[?] a{at}) => (bool k{at}, float[?] b{at})"
        nodes = f"""r{at} = Loop(one, "", x) <body = {body} {{ {nodes} k{at} = Identity(c{at}) }}>
          b{at + 1} = Concat<axis = 0>(a{at + 1}, r{at})"""
    model = parse(18, f"g (float[4] a{depth}, float[4] x) => (float[?] b{depth}) <int64 one = {{1}}> {{ {nodes} }}")
    monkeypatch.setattr(Reader, "contents", lambda *args: reads.append(None) or read(*args))
    feeds = {f"a{depth}": np.ones(4, "f"), "x": np.zeros(4, "f")}
    assert_agree(npulab.run(npulab.load(model), feeds).values(), session(model).run(None, feeds))
    assert len(reads) < depth**2
