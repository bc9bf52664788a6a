import pickle
from dataclasses import dataclass, replace

import pytest
from replay import graph

import npulab
from npulab import Engine, Stage

F = "(float[N,8] x) => (float[N,8] y)"
GRAPH = graph(F, "i = Identity(x) a = Div(i, $3.0) c = Clip(a, $0.0, $6.0) y = Sqrt(c)")


@dataclass(frozen=True)
class ClipToRelu(npulab.RewritePass):
    name = "clip-to-relu"

    def rewrite(self, node, rw):
        return rw.op("Relu", node.inputs[0]) if node.op == "Clip" else None


class Reciprocal(npulab.RewritePass):
    def rewrite(self, node, rw):
        return rw.op("Mul", node.inputs[0], 1 / node.inputs[1].data) if node.op == "Div" else None


class ThroughBfloat16(npulab.RewritePass):
    repeats = False

    def rewrite(self, node, rw):
        if node.op == "Sqrt":
            return rw.op("Sqrt", rw.op("Cast", rw.op("Cast", node.inputs[0], to="bfloat16"), to="float32"))


def test_a_wrong_pass_is_named_and_the_last_good_graph_is_left():
    with pytest.raises(npulab.EquivalenceError, match="'clip-to-relu' changed the results") as caught:
        npulab.optimize(GRAPH, ["identities", ClipToRelu(), "dead-code"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert [step.name for step in error.steps] == ["identities"]
    assert [node.op for node in error.graph.nodes] == ["Div", "Clip", "Sqrt"]
    feeds = error.verdict.counterexample
    assert npulab.run(error.rejected, feeds)["y"].max() > npulab.run(error.graph, feeds)["y"].max()


def test_without_checking_a_wrong_pass_goes_through_and_the_table_says_so():
    result = npulab.optimize(GRAPH, [ClipToRelu], check=False)
    assert result.steps[0].verdict is None
    assert "not checked" in str(result)


def test_a_pass_is_held_to_what_it_declares():
    assert npulab.optimize(GRAPH, [Reciprocal]).steps[0].verdict.error < 1e-6
    with pytest.raises(npulab.EquivalenceError, match="very same values"):
        npulab.optimize(GRAPH, [type("Exact", (Reciprocal,), {"exact": True})])
    with pytest.raises(npulab.EquivalenceError, match="less accurate"):
        npulab.optimize(GRAPH, [ThroughBfloat16])
    assert "less accurate" in str(npulab.optimize(GRAPH, [type("Lossy", (ThroughBfloat16,), {"loses_accuracy": True})]))


def test_an_inconclusive_pass_is_rolled_back_or_fails_a_strict_run():
    result = npulab.optimize(GRAPH, [Reciprocal, "identities"], budget=1e-9)
    assert [step.outcome for step in result.steps] == ["inconclusive, rolled back", "equivalent"]
    assert "Div" in [node.op for node in result.graph.nodes]
    assert "budget" in str(result)
    with pytest.raises(npulab.InconclusiveError, match="Reciprocal"):
        npulab.optimize(GRAPH, [Reciprocal], budget=1e-9, strict=True)


def test_each_phase_has_an_error_of_its_own():
    class Picky(npulab.Pass):
        def precheck(self, graph, context):
            npulab.verify(graph)

        def run(self, graph, context):
            return graph

        def postcheck(self, graph, context):
            raise npulab.GraphError("never good enough")

    def shuffle(graph):
        return replace(graph, nodes=graph.nodes[::-1])

    with pytest.raises(npulab.PrecheckError, match="'Picky' refuses its input"):
        npulab.optimize(shuffle(GRAPH), [Picky])
    with pytest.raises(npulab.PostcheckError, match="never good enough"):
        npulab.optimize(GRAPH, [Picky])
    with pytest.raises(npulab.PostcheckError, match="'shuffle' gave a bad graph"):
        npulab.optimize(GRAPH, [shuffle])
    with pytest.raises(npulab.PassError, match=r"ZeroDivisionError at test_manager\.py"):
        npulab.optimize(GRAPH, [lambda graph: 1 / 0])


def test_a_pass_may_not_drop_a_control_edge():
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", (2,))
    ordered = b.build(b.op("Neg", x, name="first"), b.op("Abs", x, name="second", after=["first"]))
    with pytest.raises(npulab.PostcheckError, match="'second' no longer waits for 'first'"):
        npulab.optimize(ordered, [lambda g: replace(g, nodes=[replace(node, after=()) for node in g.nodes])])


def test_every_engine_finishes_a_stage_before_the_next_stage_starts():
    def engine(name):
        hooks = {
            stage: [type(f"{name}{stage.value}", (npulab.RewritePass,), {"rewrite": lambda *_: None})()]
            for stage in Stage
        }
        return Engine(name, hooks)

    names = [step.name for step in npulab.optimize(GRAPH, check=False, engines=[engine("a"), engine("b")]).steps]
    assert [name for name in names if len(name) == 2] == [name + str(stage) for stage in range(6) for name in "ab"]
    assert names.index("b0") < names.index("fold-constants") < names.index("a1")


def test_shapes_set_what_is_costed_and_the_result_stays_symbolic():
    result = npulab.optimize(GRAPH, shapes={"x": (4096, 8)})
    assert result.graph.inputs[0].shape == ("N", 8)
    assert result.steps[-1].estimate.latency_us == npulab.estimate(result.graph, shapes={"x": (4096, 8)}).latency_us
    assert "unbound" in str(npulab.optimize(GRAPH))
