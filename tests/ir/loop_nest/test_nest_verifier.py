from dataclasses import replace

import pytest

from npulab.ir import verify
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.loop_nest.nest import LoopNest, View
from npulab.support.errors import GraphError, NpulabError

WHOLE = View.dense(("i", "j"), (2, 3))
ROW = View.dense(("i", "j"), (1, 3))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda k, x: k.load(x, offset=1, name="bad"), "reaches elements 1 to 6 of 'x', which has 6"),
        (lambda k, x: k.load(x, strides=(-3, 1), name="bad"), "reaches elements -3 to 2"),
        (lambda k, x: k.load(x, repeats=(2, 4), strides=(1, 1), name="bad"), "repeats 4 times along 'j'"),
        (lambda k, x: k.add("Load", [k.load(x)], WHOLE, "bad"), "must read a Data"),
        (lambda k, x: k.add("Neg", [x], WHOLE, "bad"), "lies in global memory"),
        (lambda k, x: k.add("Neg", [k.load(x)], ROW, "bad"), r"repeats \[1, 3\] do not fit"),
        (lambda k, x: k.add("Add", [k.load(x), k.load(x, strides=(0, 1))], WHOLE, "bad"), "do not fit"),
        (lambda k, x: k.add("Neg", [k.scalar(1.0)], WHOLE, "bad"), "do not fit"),
        (lambda k, x: k.add("Broadcast", [k.load(x)], ROW, "bad"), "do not fit"),
        (lambda k, x: k.add("Broadcast", [k.load(x)], WHOLE, "bad", dtype="int8"), "cannot turn the float32"),
        (lambda k, x: k.add("Sum", [k.load(x)], View(("i", "j"), (2, 1), (0, 0)), "bad"), r"reduces \['i', 'j'\]"),
        (lambda k, x: k.add("Neg", [k.load(x)], View(("i", "i"), (2, 3), (3, 1)), "bad"), "distinct loops"),
        (lambda k, x: k.add("Neg", [k.load(x)], View(("i", "j"), (2, 3), (1,)), "bad"), "one whole stride"),
        (lambda k, x: k.output(k.store(k.load(x), name="bad"), shape=(5,)), "reaches elements 0 to 5"),
        (lambda k, x: k.output(k.load(x), name="bad"), "must read a kernel.Store"),
    ],
)
def test_a_broken_rule_names_the_kernel_and_the_node(wrong, message):
    k = KernelBuilder("mine", i=2, j=3)
    x = k.data("x", "float32", (2, 3))
    k.output(k.store(k.load(x)))
    k.build()
    wrong(k, x)
    k.build(verify=False)
    with pytest.raises(GraphError, match=f"'mine'.*'bad'.*{message}"):
        k.build()


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"sched_axes": ("j", "i")}, "not among the kernel's loops"),
        ({"sched_axes": 3}, "not among the kernel's loops"),
        ({"sched_axes": ("i",)}, "distinct loops of its schedule"),
        ({"loop_axis": "k"}, "loop axis 'k'"),
        ({"compute_type": "reduce"}, "must be load and compute"),
        ({"api_type": "buffer"}, "must be load and compute"),
    ],
)
def test_a_wrong_schedule(marks, message):
    k = KernelBuilder(i=2, j=3)
    k.output(k.store(k.load(k.data("x", "float32", (2, 3)))))
    graph = k.build()
    load, *rest = (nest := LoopNest.of(graph.nodes[0])).body.nodes
    nest = nest.with_nodes([replace(load, marks=load.marks | marks), *rest])
    with pytest.raises(GraphError, match=f"'load'.*{message}"):
        verify(replace(graph, nodes=[replace(graph.nodes[0], attrs=nest.attrs)]))


def test_a_kernel_belongs_to_the_kernel_level():
    k = KernelBuilder(i=2)
    k.output(k.store(k.scalar(1.0)))
    with pytest.raises(GraphError, match="belongs to the kernel level"):
        verify(replace(k.build(), level="device"))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda k, x: k.load(x, ("i", "k")), "no axis 'k'; it has i, j"),
        (lambda k, x: k.load(x, "i"), "one for each dimension"),
        (lambda k, x: k.load(x, strides=(1,)), "one repeat and one stride each"),
        (lambda k, x: k.op("Neg", x), "load it first"),
        (lambda k, x: k.store(x), "load it first"),
        (lambda k, x: k.op("Log", k.load(x)), "did you mean kernel.Ln"),
        (lambda k, x: k.op("Add", k.load(x), k.scalar(1, "int32")), "mix float32 and int32"),
        (lambda k, x: k.scalar(300, "int8"), "does not fit int8"),
        (lambda k, x: k.data("x", "float32", ()), "is taken"),
        (lambda k, x: k.build(), "has no Output"),
        (lambda k, x: KernelBuilder(i="n"), "whole number"),
        (lambda k, x: KernelBuilder(i=0), "whole number"),
    ],
)
def test_the_builder_explains_a_wrong_call(wrong, message):
    k = KernelBuilder(i=2, j=3)
    with pytest.raises(NpulabError, match=message):
        wrong(k, k.data("x", "float32", (2, 3)))


def test_a_huge_nest_is_refused_before_it_runs():
    k = KernelBuilder(i=2**20, j=2**20)
    k.output(k.store(k.reduce("Sum", k.broadcast(k.scalar(1.0)))))
    with pytest.raises(NpulabError, match="the limit is"):
        k.build()


def test_a_store_takes_a_number_and_an_output_only_stores():
    k = KernelBuilder("fill", i=3)
    with pytest.raises(GraphError, match="an Output takes Stores, but 'x' lies in global memory"):
        k.output(k.data("x", "float32", (3,)))
    assert str(k.output(k.store(2, dtype="int8")).type) == "int8[3]"
