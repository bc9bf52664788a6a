"""The checker runs memory mode, so a wrong alias or plan fails the pass that made it."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from device_graphs import offset, placed

import npulab
from npulab.ir import GraphBuilder
from npulab.ir.analysis.inference import map_values
from npulab.passes.device import ChooseLayouts, MarkPhonyOps, PlanMemory, ZeroCopy


def model(op="PhonyConcat", axis=0):
    b = GraphBuilder()
    x = b.input("x", "float32", (2, 8))
    whole = b.op(op, b.op("Tanh", x, name="first"), b.op("Neg", x, name="second"), axis=axis, name="whole")
    view = b.op("Reshape", whole, [2, 2, 8], name="view")
    return b.build(b.op("Sub", view, b.op("Abs", x, name="late"), name="y"))


@dataclass(frozen=True)
class Misplace(npulab.Pass):
    """Gives each value the offset of another."""

    exact = True
    moves: dict = field(default_factory=dict)

    def run(self, graph, context):
        return placed(graph, **{name: offset(graph, other) for name, other in self.moves.items()})


@pytest.mark.parametrize("op", ["Concat", "PhonyConcat"])
def test_the_default_pipeline_is_equivalent_at_every_step(op):
    result = npulab.optimize(model(op), to="device")
    assert result.graph.node("whole").marks["_no_task"] and not any(step.rolled_back for step in result.steps)
    assert (result.steps[-1].name, result.steps[-1].verdict.status) == ("plan-memory", "equivalent")


@pytest.mark.parametrize("op, marker", [("PhonyConcat", MarkPhonyOps), ("Concat", ZeroCopy)])
def test_an_inner_axis_fails_the_pass_that_marks_it(op, marker):
    with pytest.raises(npulab.EquivalenceError, match=marker.name) as caught:
        npulab.optimize(model(op, axis=1), [marker(check_legality=False)])
    assert all(repr(name) in str(caught.value) for name in ("first", "second", "whole"))


@pytest.mark.parametrize(
    "moves, buffers",
    [
        ({"first": "second", "second": "first"}, ["first", "second", "whole"]),
        ({"second": "x"}, ["second", "whole"]),
        ({"first": "x"}, ["x", "first"]),
        ({"late": "second"}, ["view", "second", "late"]),
    ],
    ids=["wrong order", "poison", "live overlap", "live alias"],
)
def test_a_wrong_plan_fails_the_pass_that_made_it(moves, buffers):
    with pytest.raises(npulab.EquivalenceError, match="Misplace") as caught:
        npulab.optimize(model(), [MarkPhonyOps(), PlanMemory(), Misplace(moves)])
    assert all(repr(name) in str(caught.value) for name in buffers)


def test_a_weight_that_is_relabelled_but_not_converted():
    b = GraphBuilder()
    w = np.random.default_rng(0).standard_normal((32, 32)).astype("f")
    graph = b.build(b.op("MatMul", b.input("x", "float32", (4, 32)), w))
    right = npulab.optimize(graph, [ChooseLayouts(force=True)]).graph
    wrong = map_values(right, lambda v: v if v.data is None else replace(v, data=w.reshape(v.shape)))
    assert [npulab.check(graph, each).status for each in (right, wrong)] == ["equivalent", "different"]
