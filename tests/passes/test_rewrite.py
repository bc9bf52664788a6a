from dataclasses import dataclass, replace

import numpy as np
import pytest
from rewriting import formula, parse

import npulab
from npulab.ir import Graph, Node, TensorType, Value, verify
from npulab.passes.rewrite import rewrite
from npulab.support.errors import GraphError


def chain(*ops, **outputs):
    """x through the ops, in nodes named n0, n1 and so on. The last is the output y."""
    b = npulab.GraphBuilder()
    values = [b.input("x", "float32", ("n",))]
    for index, op in enumerate(ops):
        values.append(b.op(op, values[-1], name=f"n{index}"))
    return b.build(y=values[-1], **{name: values[index + 1] for name, index in outputs.items()})


def waiting(graph, **edges):
    return replace(graph, nodes=[replace(node, after=edges.get(node.name, ())) for node in graph.nodes])


def rewritten(graph, rule, **options):
    after = rewrite(graph, rule, **options)
    verify(after)
    assert [value.name for value in after.outputs] == [value.name for value in graph.outputs]
    assert after.inputs == graph.inputs
    return after


def drop_relu(node, rw):
    return node.inputs[0] if node.op == "Relu" else None


def spell_out_relu(node, rw):
    return rw.op("Max", rw.op("Identity", node.inputs[0]), 0.0) if node.op == "Relu" else None


def test_a_users_pass_runs_checked():
    @dataclass(frozen=True)
    class SubOfNeg(npulab.RewritePass):
        def rewrite(self, node, rw):
            if node.op == "Sub" and (neg := rw.producer(node.inputs[1], "Neg")):
                return rw.op("Add", node.inputs[0], neg.inputs[0])

    graph = npulab.load(parse("(float[n] a, float[n] b) => (float[n] y) {t = Neg(b) y = Sub(a, t)}"))
    result = npulab.optimize(graph, [SubOfNeg()])
    assert formula(result.graph) == "Add(a, b)" and len(result.graph.nodes) == 1
    assert result.steps[0].verdict.status == "equivalent"


@pytest.mark.parametrize("give", [lambda node: None, lambda node: node, lambda node: node.output])
def test_a_rule_that_takes_nothing_leaves_the_very_graph(give):
    def rule(node, rw):
        rw.op("Exp", node.inputs[0])
        return give(node)

    graph = chain("Relu", "Neg")
    assert rewrite(graph, rule) is graph


@pytest.mark.parametrize(
    ("graph", "after"),
    [
        (chain("Exp", "Relu"), "Exp(x)"),
        (chain("Relu"), "Identity(x)"),
        (chain("Exp", "Relu", "Relu", first=0, second=1), "Identity(Exp(x)); Exp(x); Identity(Exp(x))"),
    ],
)
def test_outputs_keep_their_names(graph, after):
    def rule(node, rw):
        return node.inputs[0] if node.op in ("Relu", "Identity") else None

    assert formula(rewritten(graph, rule)) == after


def test_the_last_new_node_takes_over_the_names():
    graph = rewritten(chain("Relu", "Exp"), spell_out_relu)
    assert (graph.node("n0").op, graph.node("n0").output.name) == ("Max", "n0")


def test_a_new_constant_takes_over_the_name():
    graph = rewritten(
        chain("Relu", "Exp"), lambda node, rw: rw.constant(np.float32([1])) if node.op == "Relu" else None
    )
    assert list(graph.constants) == ["n0"]


def test_a_rule_may_give_a_changed_copy():
    graph = rewritten(chain("Relu", "Exp"), lambda node, rw: replace(node, op="Abs") if node.op == "Relu" else None)
    assert formula(graph) == "Exp(Abs(x))"


@pytest.mark.parametrize("appends", [False, True])
def test_a_rule_may_build_on_the_node_itself(appends):
    def rule(node, rw):
        return rw.op("Neg", (rw.append(node) if appends else node).output)

    assert formula(rewritten(chain("Relu", "Exp"), rule, repeat=False)) == "Neg(Exp(Neg(Relu(x))))"


def test_control_edges_pass_to_the_new_nodes():
    graph = rewritten(waiting(chain("Exp", "Relu", "Neg"), n1=("n0",), n2=("n1",)), spell_out_relu)
    assert [(node.op, node.after) for node in graph.nodes] == [
        ("Exp", ()),
        ("Identity", ("n0",)),
        ("Max", ("n0",)),
        ("Neg", ("n1",)),
    ]


def test_no_end_of_a_control_edge_is_dropped_or_looked_through():
    graph = waiting(chain("Relu", "Neg", "Neg", "Exp"), n1=("n0",))
    assert rewrite(graph, drop_relu) is graph
    assert npulab.optimize(graph, check=False).graph is graph


def test_a_control_edge_that_a_rule_adds_keeps_its_node():
    def rule(node, rw):
        first = rw.add("Exp", node.inputs)
        return rw.op("Abs", node.inputs[0], after=[first.name])

    assert [node.op for node in rewritten(chain("Relu"), rule, repeat=False).nodes] == ["Exp", "Abs"]


def test_passes_work_round_opaque_nodes():
    kind = TensorType("float32", (2,))
    x, a, b, c, d = (Value(name, kind) for name in "xabcd")
    nodes = [
        Node("copy", "Identity", (x,), (a,)),
        Node("draw", "Noise", (a,), (b,)),
        Node("again", "Noise", (a,), (c,)),
        Node("unread", "Print", (Value.of("k", np.float32(1)),), ()),
        Node("sum", "Add", (b, c), (d,)),
    ]
    graph = npulab.optimize(Graph("g", (x,), nodes, (d,)), check=False).graph
    assert formula(graph) == "Add(Noise(x), Noise(x))"
    assert [node.name for node in graph.nodes] == ["draw", "again", "unread", "sum"]


def test_use_counts_follow_the_rewrites():
    graph = npulab.load(
        parse("(float[n] x) => (float[n] y, float[n] e) {e = Exp(x) r = Relu(e) s = Mul(r, r) y = Neg(s)}")
    )
    seen = {}

    def rule(node, rw):
        seen[node.op] = rw.uses(node.inputs[0]), rw.producer(node.inputs[0], sole_use=True) is not None
        return drop_relu(node, rw)

    rewritten(graph, rule, repeat=False)
    assert seen == {"Exp": (1, False), "Relu": (2, False), "Mul": (3, False), "Neg": (1, True)}


def test_what_only_a_replaced_node_read_goes_with_it():
    def rule(node, rw):
        return rw.op("Abs", rw.graph.inputs[0]) if node.op == "Relu" else None

    graph = rewritten(chain("Exp", "Neg", "Erf", "Relu", kept=0), rule)
    assert [node.op for node in graph.nodes] == ["Exp", "Abs"]


def test_bodies_are_rewritten():
    text = """(bool c, float[n] x) => (float[n] y) {y = If(c) <
        then_branch = a () => (float[n] p) {r = Relu(x) p = Exp(r)},
        else_branch = b () => (float[n] q) {q = Neg(x)}>}"""
    assert sorted(node.op for node in rewritten(npulab.load(parse(text)), drop_relu).walk()) == ["Exp", "If", "Neg"]


def test_a_long_chain_is_offered_each_node_once_and_needs_no_recursion():
    offers = []

    def rule(node, rw):
        offers.append(node)
        return drop_relu(node, rw)

    assert formula(rewritten(chain("Exp", *["Relu"] * 3000), rule)) == "Exp(x)"
    assert len(offers) == 3001 + 1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda node, rw: rw.op("Relu", node.inputs[0]), "must not match its own result"),
        (lambda node, rw: rw.op("Relu", rw.op("Relu", node.inputs[0])), "must not match its own result"),
        (lambda node, rw: 3, "Relu node 'n0' must give values, a node or None, not int"),
        (lambda node, rw: [node.inputs[0]] * 2, "gave 2 values for 1 outputs"),
    ],
)
def test_a_faulty_rule_is_told_why(rule, message):
    with pytest.raises(GraphError, match=message):
        rewrite(chain("Relu"), rule)
