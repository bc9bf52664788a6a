"""The passes over a kernel's body, and the hardware legality check."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.loop_nest.nest import LoopNest, Schedule, View
from npulab.passes import Context, PrecheckError
from npulab.passes.kernel import (
    BroadcastConstToStore,
    CheckLegality,
    ExpandDimsForAllReduce,
    MaskedFillToSelect,
    MergeBroadcastChains,
    PowSubstitution,
    RemoveScalarBroadcast,
    ScalarTo1D,
    hardware_faults,
)

X = np.array([[0.5, 1.5, 2.0], [3.0, 0.25, 7.0]], "float32")


def started(dtype="float32"):
    k = KernelBuilder("mine", i=2, j=3)
    return k, k.load(k.data("x", dtype, (2, 3)))


def finished(k, *tensors):
    for tensor in tensors:
        k.output(k.store(tensor))
    return k.build()


def applied(each, graph):
    """The pass's result, which the checker has passed and a second run leaves alone."""
    result = npulab.optimize(graph, [each])
    assert result.graph is graph or result.steps[0].verdict.status == "equivalent"
    assert each.run(result.graph, Context()) is result.graph
    return result.graph


def body(graph):
    return LoopNest.of(graph.nodes[0]).body


def computing(graph):
    ops = [node.op.removeprefix("kernel.") for node in body(graph).nodes]
    return " ".join(op for op in ops if op not in ("Load", "Store", "Output", "Scalar"))


def first_output(graph, **inputs):
    return next(iter(npulab.run(graph, inputs).values()))


def test_each_store_of_a_shared_constant_gets_its_own_broadcast():
    k = KernelBuilder("fill", i=2, j=3)
    constant = k.scalar(2.5)
    k.output(k.store(constant, name="plain"), name="a")
    k.output(k.store(constant, ("j", "i"), dtype="int32", name="turned"), name="b")
    k.output(k.add("Store", [constant], View(("j",), (3,), (1,)), "row", dtype="float16"), name="c")
    nest = k.nest()
    nodes = [replace(n, marks=n.marks | {"loop_axis": "i"}) if n.name == "turned" else n for n in nest.body.nodes]
    graph = k.build()
    graph = replace(graph, nodes=[replace(graph.nodes[0], attrs=nest.with_nodes(nodes).attrs)])
    after = applied(BroadcastConstToStore(), graph)

    for name in ("plain", "turned", "row"):
        store, fill = body(after).node(name), body(after).node(f"scalar_broadcast_{name}")
        assert (fill.op, store.inputs, fill.inputs[0].name) == ("kernel.Broadcast", fill.outputs, constant.name)
        assert Schedule.of(fill) == replace(Schedule.of(store), compute_type="broadcast", api_type="compute")
        assert (View.of(fill.output), fill.output.dtype) == (View.of(store.output), store.output.dtype)
    assert Schedule.of(body(after).node("scalar_broadcast_turned")).loop_axis == "i"
    for each in (graph, after):
        got = npulab.run(each)
        np.testing.assert_array_equal(got["a"], np.full((2, 3), 2.5, "float32"), strict=True)
        np.testing.assert_array_equal(got["b"], np.full((3, 2), 2, "int32"), strict=True)
        np.testing.assert_array_equal(got["c"], np.full(3, 2.5, "float16"), strict=True)
    assert [fault.split("'")[3] for fault in hardware_faults(graph)] == ["plain", "turned", "row"]
    assert hardware_faults(after) == []


def test_a_store_of_a_tensor_needs_no_broadcast():
    graph = finished(*started())
    assert applied(BroadcastConstToStore(), graph) is graph


@pytest.mark.parametrize("behind_broadcasts", [False, True])
@pytest.mark.parametrize(
    ("exponent", "ops"),
    [
        (0, "Broadcast"),
        (1, ""),
        (2, "Mul"),
        (3, "Mul Mul"),
        (4, "Mul Mul"),
        (0.5, "Sqrt"),
        (-0.5, "Sqrt Reciprocal"),
        (-1, "Reciprocal"),
        (-2, "Mul Reciprocal"),
    ],
)
def test_pow_substitution(exponent, ops, behind_broadcasts):
    k, x = started()
    power = k.scalar(exponent, "float32")
    power = k.broadcast(k.broadcast(power, "j")) if behind_broadcasts else power
    after = applied(PowSubstitution(), finished(k, k.op("Pow", x, power)))
    assert computing(after) == ops and hardware_faults(after) == []
    np.testing.assert_allclose(first_output(after, x=X), X**exponent, 1e-6)


@pytest.mark.parametrize(
    ("base", "exponent"),
    [("float32", 2.5), ("float32", 0.5001), ("float16", -2.0), ("int32", -1), ("int32", 0.5), ("int8", 3.0)],
)
def test_powers_that_stay(base, exponent):
    k, x = started(base)
    graph = finished(k, k.op("Pow", x, k.scalar(exponent)))
    assert applied(PowSubstitution(), graph) is graph


def test_an_exponent_within_1e_7_of_a_half_is_a_root():
    k, x = started()
    graph = finished(k, k.op("Pow", x, 0.50000006))
    assert computing(PowSubstitution().run(graph, Context())) == "Sqrt"
    assert PowSubstitution(tolerance=0).run(graph, Context()) is graph


def test_a_scalar_base_gets_a_broadcast_first():
    k = KernelBuilder(i=3)
    whole = View.dense(["i"], [3])
    after = applied(PowSubstitution(), finished(k, k.add("Pow", [k.scalar(3.0), k.broadcast(k.scalar(2.0))], whole)))
    assert computing(after) == "Broadcast Mul" and first_output(after).tolist() == [9, 9, 9]


def test_a_root_differs_on_special_values_and_the_pass_says_so():
    k, x = started()
    before = finished(k, k.op("Pow", x, 0.5))
    after = applied(PowSubstitution(), before)
    assert PowSubstitution.changes_special_values and not PowSubstitution.exact
    x = np.full((2, 3), -np.inf, "float32")
    assert np.isposinf(first_output(before, x=x)).all() and np.isnan(first_output(after, x=x)).all()
    assert npulab.check(before, after, special_values=True).status == "different"


def test_scalar_to_1d():
    k = KernelBuilder()
    graph = finished(k, k.op("Add", k.load(k.data("x", "float32", ())), 1))
    after = applied(ScalarTo1D(), graph)
    assert LoopNest.of(after.nodes[0]).sizes == (1,)
    for name in ("load", "add", "store"):
        assert Schedule.of(body(after).node(name)).sched_axes == ("axis_1d",)
        assert View.of(body(after).node(name).output) == View(("axis_1d",), (1,), (1,))
    assert Schedule.of(body(after).node("scalar")).sched_axes == ()
    assert "no loop" in hardware_faults(graph)[0] and hardware_faults(after) == []
    assert first_output(after, x=np.float32(2)) == 3


@pytest.mark.parametrize(
    ("use", "ops"),
    [
        (lambda k, x, s: [k.op("Sub", x, s)], "Sub"),
        (lambda k, x, s: [k.op("Mul", s, x)], "Mul"),
        (lambda k, x, s: [k.op("Add", s, x), k.op("Div", x, s)], "Add Div"),
        (lambda k, x, s: [k.op("Sub", s, x)], "Broadcast Broadcast Sub"),
        (lambda k, x, s: [k.op("Add", s, s)], "Broadcast Broadcast Add"),
        (lambda k, x, s: [k.op("Add", s, 1)], "Broadcast Broadcast Add"),
        (lambda k, x, s: [k.op("Add", x, s), k.op("Exp", s)], "Broadcast Broadcast Add Exp"),
        (lambda k, x, s: [k.op("Add", x, s), s], "Broadcast Broadcast Add"),
    ],
)
@pytest.mark.parametrize("loaded", [False, True])
def test_scalar_broadcast_removal(use, ops, loaded):
    k, x = started()
    element = k.load(k.data("s", "float32", ())) if loaded else k.scalar(3.0)
    after = applied(RemoveScalarBroadcast(), finished(k, *use(k, x, k.broadcast(k.broadcast(element, "j")))))
    assert computing(after) == ops and hardware_faults(after) == []


def test_of_two_scalar_broadcasts_into_one_op_one_stays():
    k = KernelBuilder(i=3)
    graph = finished(k, k.op("Add", k.broadcast(k.scalar(1.0)), k.broadcast(k.scalar(2.0))))
    after = applied(RemoveScalarBroadcast(), graph)
    assert computing(after) == "Broadcast Add" and hardware_faults(after) == []


@pytest.mark.parametrize(("shared", "ops"), [(False, "Broadcast"), (True, "Broadcast Broadcast")])
def test_broadcast_chains(shared, ops):
    k = KernelBuilder(a=2, b=3, c=4, d=5)
    inner = k.broadcast(k.broadcast(k.load(k.data("x", "float32", (5,))), "c"), "b")
    after = applied(MergeBroadcastChains(), finished(k, k.broadcast(inner), *[inner] * shared))
    assert computing(after) == ops
    x = np.arange(5, dtype="float32")
    np.testing.assert_array_equal(first_output(after, x=x), np.broadcast_to(x, (2, 3, 4, 5)))


def test_masked_fill_becomes_select():
    k, x = started()
    graph = finished(k, k.op("MaskedFill", x, k.op("Greater", x, 1), -1))
    after = applied(MaskedFillToSelect(), graph)
    assert computing(after) == "Greater Select"
    assert "no such instruction" in hardware_faults(graph)[0] and hardware_faults(after) == []
    np.testing.assert_array_equal(first_output(after, x=X), np.where(X > 1, -1, X))


def test_a_full_reduction_gets_an_axis_in_front():
    k, x = started()
    graph = finished(k, k.reduce("Sum", k.op("Mul", x, 2)))
    after = applied(ExpandDimsForAllReduce(), graph)
    assert LoopNest.of(after.nodes[0]).sizes == (1, 2, 3)
    assert [body(after).node(name).output.shape for name in ("load", "sum", "output")] == [(1, 2, 3), (1, 1, 1), (1, 1)]
    assert "every axis" in hardware_faults(graph)[0] and hardware_faults(after) == []
    assert first_output(after, x=X) == 2 * X.sum()


def test_a_partial_reduction_needs_none():
    k, x = started()
    graph = finished(k, k.reduce("Sum", x, "j"))
    assert applied(ExpandDimsForAllReduce(), graph) is graph


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda k, x: k.add("Sub", [k.scalar(1.0), x], View.of(x), "bad"), "input 0 must be a whole tensor"),
        (lambda k, x: k.op("Neg", x, strides=(1, 1), name="bad"), "several elements at one address"),
        (lambda k, x: k.output(k.store(x, strides=(2, 1)), shape=(5,), name="bad"), "element 2 is stored more"),
        (lambda k, x: k.output(k.store(x, strides=(4, 1)), shape=(7,), name="bad"), "element 3 is never stored"),
        (lambda k, x: k.reduce("Sum", k.op("Cast", x, to="float16"), "j", name="bad"), "not float16"),
    ],
)
def test_what_hardware_refuses(wrong, message):
    k, x = started()
    wrong(k, x)
    with pytest.raises(PrecheckError, match=f"'mine'.*'bad'.*{message}"):
        npulab.optimize(finished(k, x), [CheckLegality()])


def test_reduction_dtypes_depend_on_the_chip():
    k, x = started("float16")
    graph = finished(k, k.reduce("Sum", x, "j"))
    assert hardware_faults(graph, "910b2") and not hardware_faults(graph, "950pr")


def test_the_pipeline_makes_a_kernel_legal():
    k, x = started()
    filled = k.op("MaskedFill", x, k.op("Less", x, 1), 4)
    graph = finished(k, k.reduce("Max", k.op("Pow", filled, 2)), k.scalar(1.0))
    after = npulab.optimize(graph, to="kernel").graph
    assert len(hardware_faults(graph)) == 3 and hardware_faults(after) == []
    assert first_output(after, x=X) == 49


def test_a_rule_may_use_numbers_and_is_told_of_an_unknown_op():
    def replacing_neg(op, *numbers):
        class Rule(npulab.KernelPass):
            def rewrite(self, node, k):
                return k.op(op, *node.operands, *numbers, like=node) if node.op == "kernel.Neg" else None

        return [Rule()]

    k = KernelBuilder("negate", i=3)
    k.output(k.store(k.op("Neg", k.load(k.data("x", "float16", (3,))))), name="y")
    after = npulab.optimize(k.build(), replacing_neg("Mul", -1), check=False).graph
    assert "kernel.Mul" in [node.op for node in LoopNest.of(after.nodes[0]).body.nodes]
    assert npulab.run(after, {"x": np.arange(3, dtype=np.float16)})["y"].tolist() == [0, -1, -2]
    with pytest.raises(npulab.PassError, match=r"did you mean kernel\.Ln"):
        npulab.optimize(k.build(), replacing_neg("Log"))
