import random
from dataclasses import replace

import numpy as np
import pytest
from device_graphs import DEVICE_PASSES, apply, assert_same_results, count, feeds_for, notes, offset, placed

import npulab
from npulab import hw_model
from npulab.interp.memory.machine import MemoryFault, check_plan
from npulab.ir import GraphBuilder
from npulab.ir.core.marks import NO_TASK
from npulab.passes import Stage
from npulab.passes import graph as graph_passes
from npulab.passes.base import schedule
from npulab.passes.device import (
    LOCAL_ENGINE,
    ChooseLayouts,
    CopyConflicts,
    DropPlan,
    FixShapes,
    MarkPhonyOps,
    PlanMemory,
    ZeroCopy,
    check_legality,
)
from npulab.support.errors import GraphError, NpulabError

SHARED = {"_no_task": True, "_output_reuse_input": True, "_reuse_input_on_dim_index": 0}
CONCAT_MARKS = SHARED | {"_no_padding_continuous_input": True}
SPLIT_MARKS = SHARED | {"_no_padding_continuous_output": True}
CONCATS = pytest.mark.parametrize("concat", ["Concat", "PhonyConcat"])


def start(shape=(2, 8), level="graph"):
    b = GraphBuilder(level=level)
    x = b.input("x", "float32", shape)
    return b, x, b.op("Abs", x, name="a"), b.op("Neg", x, name="b")


def pieces_of(*shapes, axis, op="Concat", format=None):
    b = GraphBuilder(level="device" if format else "graph")
    pieces = [b.op("Neg", b.input(f"x{i}", "float32", shape), name=f"p{i}") for i, shape in enumerate(shapes)]
    pieces = [b.op("TransData", piece, dst_format=format) for piece in pieces] if format else pieces
    return b.build(b.op(op, *pieces, axis=axis, name="whole"))


def test_the_local_engine_marks_wired_phony_ops_at_judge_insert_alone():
    b = GraphBuilder()
    b.add_node("x", "Data", shape=(4, 8))
    b.add_node("z", "Data", shape=(4, 8))
    b.add_node("join", "PhonyConcat", 2, 1, shape=(4, 8), concat_dim=[0], N=[2]).outputs[0].shape = (8, 8)
    b.add_node("cut", "PhonySplit", 1, 4, shape=(2, 8), split_dim=[0], num_split=[4]).inputs[0].shape = (8, 8)
    b.add_node("end", "NetOutput", 1, 0)
    for edge in [("x", 0, "join", 0), ("z", 0, "join", 1), ("join", 0, "cut", 0), ("cut", 2, "end", 0)]:
        b.add_data_edge(*edge)
    graph = b.build()
    assert LOCAL_ENGINE.name == "DNN_VM_GE_LOCAL" and list(LOCAL_ENGINE.hooks) == [Stage.JUDGE_INSERT]
    result = apply(graph, *schedule([LOCAL_ENGINE])).graph
    assert [node.marks for node in result.nodes] == [CONCAT_MARKS, SPLIT_MARKS]
    assert apply(result, MarkPhonyOps()).graph is result
    feeds = feeds_for(graph)
    for each, mode in ((graph, "step"), (graph, "jit"), (apply(graph).graph, "memory")):
        np.testing.assert_array_equal(npulab.run(each, feeds, mode)["cut:2"], feeds["z"][:2])


def branching(axis):
    def branch(*ops):
        b = GraphBuilder()
        x = b.input("inner", "float32", ("n", 8))
        return b.build(b.op("PhonyConcat", *(b.op(op, x) for op in ops), axis=axis, name="join"))

    b = GraphBuilder()
    flag, x = b.input("flag", "bool", ()), b.input("x", "float32", ("n", 8))
    return b.build(b.op("If", flag, x, then_branch=branch("Abs", "Neg"), else_branch=branch("Relu", "Abs")))


@pytest.mark.parametrize("flag", [False, True])
def test_subgraphs_are_marked_planned_and_run_in_place(flag):
    result = apply(branching(0), shapes={"x": (2, 8)}).graph
    assert [node.marks for node in result.walk() if node.op == "PhonyConcat"] == [CONCAT_MARKS] * 2
    feeds = feeds_for(result) | {"flag": np.array(flag)}
    assert_same_results(branching(0), result, feeds=feeds)
    with pytest.raises(NpulabError, match="inner axis"):
        apply(branching(1), shapes={"x": (2, 8)})
    unchecked = apply(branching(1), MarkPhonyOps(check_legality=False), PlanMemory(), shapes={"x": (2, 8)}).graph
    with pytest.raises(MemoryFault, match=r"'join'.*axis 1"):
        npulab.run(unchecked, feeds, "memory")
    check_plan(result)
    with pytest.raises(MemoryFault, match=r"'join'.*axis 1"):
        check_plan(unchecked)


@pytest.mark.parametrize(
    "shapes, axis, cause",
    [
        ([(2, 8), (2, 8)], 1, "inner axis"),
        ([(2, 8), (2, 8)], -1, "inner axis"),
        ([(1, 8), (2, 8)], 0, "one shape"),
        ([(1, 7), (1, 7)], 0, "28 bytes"),
        ([("n", 8), ("n", 8)], 0, "no fixed shape"),
    ],
)
def test_illegal_phony_concats_are_refused(shapes, axis, cause):
    graph = pieces_of(*shapes, axis=axis, op="PhonyConcat")
    with pytest.raises(GraphError, match=f"'whole'.*{cause}"):
        check_legality(graph)
    with pytest.raises(NpulabError, match=cause):
        apply(graph, MarkPhonyOps())


@pytest.mark.parametrize(
    "op, attrs, cause",
    [
        ("PhonyConcat", {"concat_dim": [1, 0]}, "one axis"),
        ("PhonyConcat", {"concat_dim": 0, "axis": 1}, "disagree"),
        ("PhonyConcat", {"N": 2}, "N is 2"),
        ("PhonySplit", {"num_split": 3}, "3 equal pieces"),
        ("PhonySplit", {}, "positive num_split"),
    ],
)
def test_bad_attributes(op, attrs, cause):
    b, x, *_ = start()
    with pytest.raises(GraphError, match=cause):
        b.op(op, x, **attrs)


def test_an_ordinary_concat_keeps_its_type_and_takes_unequal_pieces():
    graph = pieces_of((1, 3, 8), (1, 1, 8), (1, 2, 8), axis=1)
    result = apply(graph).graph
    assert (result.node("whole").op, result.node("whole").marks) == ("Concat", CONCAT_MARKS)
    assert [offset(result, name) - offset(result, "whole") for name in ("p0", "p1", "p2")] == [0, 96, 128]
    assert count(result, "TensorMove") == 0
    assert_same_results(graph, result)


def test_an_ordinary_split_needs_no_alignment():
    b, _, a, _ = start((1, 7))
    left, right = b.op("Split", a, [3, 4], axis=1, name="cut", outputs=["left", "right"])
    graph = b.build(b.op("Neg", left), b.op("Neg", right))
    result = apply(graph).graph
    assert (result.node("cut").op, result.node("cut").marks) == ("Split", SPLIT_MARKS)
    assert [offset(result, name) - offset(result, "a") for name in ("left", "right")] == [0, 12]
    assert_same_results(graph, result)


@pytest.mark.parametrize(
    "shapes, axis, format, cause",
    [
        ([(2, 8), (2, 16)], 1, None, "inner axis"),
        ([(8,), (9,)], 0, None, "'p1' has 36 bytes"),
        ([(8,), (0,)], 0, None, "'p1' has 0 bytes"),
        ([(8,), ("n",)], 0, None, "'p1' has no fixed shape"),
        ([(1, 8, 2, 2), (1, 16, 2, 2)], 1, "NC1HWC0", "from 8 to 16"),
        ([(16, 32), (16, 32)], 0, "FRACTAL_NZ", "inner axis"),
    ],
)
def test_an_ordinary_concat_says_why_it_stays(shapes, axis, format, cause):
    graph = pieces_of(*shapes, axis=axis, format=format)
    result = apply(graph, ZeroCopy())
    assert result.graph is graph and "'whole' keeps its kernel" in notes(result) and cause in notes(result)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", [None, "NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z"])
def test_the_axis_rule_agrees_with_real_memory(format, seed):
    rng = random.Random(seed)
    for _ in range(8):
        shape, axis = [rng.choice([1, 1, 1, 2, 16, 17]) for _ in range(3)] + [rng.choice([8, 32])], rng.randrange(4)
        b = GraphBuilder(level="device")
        x = b.input("x", "float32", shape)
        pieces = [b.op("TransData", x, dst_format=format or "ND") for _ in range(2)]
        graph = b.build(b.op("Concat", *pieces, axis=axis, name="whole"))
        forced = apply(graph, ZeroCopy(check_legality=False), PlanMemory()).graph
        if apply(graph, ZeroCopy()).graph is graph:
            with pytest.raises(MemoryFault):
                npulab.run(forced, feeds_for(graph), "memory")
        else:
            assert_same_results(graph, forced)


def ones(b):
    return b.constant(np.ones((2, 8), "f"))


CONFLICTS = {
    "it takes twice": lambda b, join, x, a, c: [join(a, a)],
    "takes twice": lambda b, join, x, a, c: [join(a, b.op("Identity", a))],
    "is a graph input": lambda b, join, x, a, c: [join(x, a)],
    "a graph input": lambda b, join, x, a, c: [join(a, b.op("Reshape", x, [2, 8]))],
    "is a constant": lambda b, join, x, a, c: [join(a, ones(b))],
    "is a piece of": lambda b, join, x, a, c: [join(a, c), join(b.op("Relu", x), a)],
    "is a graph output": lambda b, join, x, a, c: [join(a, c), c],
    "a graph output": lambda b, join, x, a, c: [join(a, c), b.op("Reshape", c, [16])],
}


@CONCATS
@pytest.mark.parametrize("cause", CONFLICTS)
def test_a_conflict_gets_one_copy_that_stays(concat, cause):
    b, *values = start()
    graph = b.build(*CONFLICTS[cause](b, lambda *pieces: b.op(concat, *pieces, axis=0), *values))
    result = apply(graph)
    assert cause in notes(result) and count(result.graph, "TensorMove") == 1
    assert all(node.marks[NO_TASK] for node in result.graph.nodes if node.op == concat)
    assert_same_results(graph, result.graph)
    cleaned = apply(result.graph, *schedule(graph_passes.ENGINES)).graph
    assert count(cleaned, "TensorMove") == 1 and count(cleaned, concat) == count(graph, concat)
    assert count(apply(cleaned).graph, "TensorMove") == 1


def test_equal_copies_are_not_merged():
    b, x, *_ = start()
    graph = b.build(b.op("Concat", x, x, x, axis=0))
    cleaned = apply(apply(graph, ZeroCopy()).graph, *schedule(graph_passes.ENGINES)).graph
    assert count(cleaned, "TensorMove") == 3


def test_the_plan_mends_a_conflict_that_a_later_pass_made():
    b, x, a, _ = start()
    graph = b.build(b.op("Concat", a, b.op("Abs", x), axis=0))
    result = apply(graph, ZeroCopy(), *schedule(graph_passes.ENGINES), PlanMemory()).graph
    assert_same_results(graph, result)


def test_conflicts_of_splits():
    b, _, a, _ = start()
    top, bottom = b.op("PhonySplit", a, num_split=2)
    left, right = b.op("PhonySplit", top, split_dim=1, num_split=2)
    graph = b.build(b.op("Sub", left, right), b.op("PhonyConcat", bottom, b.op("Neg", top)), bottom)
    result = apply(graph).graph
    copied = [node.operands[0].name.removesuffix(":piece") for node in result.nodes if node.op == "TensorMove"]
    assert copied == [top.name, bottom.name, bottom.name]
    assert_same_results(graph, result)


def test_groups_nest_without_copies():
    b, x, a, c = start()
    whole = b.op("Concat", b.op("Concat", a, c, axis=0), b.op("Relu", x), axis=0)
    graph = b.build(b.op("Sub", *b.op("Split", whole, num_outputs=2)))
    result = apply(graph).graph
    assert sum(NO_TASK in node.marks for node in result.nodes) == 3 and count(result, "TensorMove") == 0
    assert_same_results(graph, result)


def test_a_no_task_node_costs_no_time_and_no_bytes():
    graph = pieces_of((512, 512), (512, 512), axis=0)
    result = apply(graph).graph
    pieces_alone = replace(graph, nodes=graph.nodes[:2], outputs=graph.nodes[2].operands)
    before, after, least = map(hw_model.estimate, (graph, result, pieces_alone))
    assert after.latency_us == pytest.approx(least.latency_us) and after.latency_us < before.latency_us
    assert after.peak_bytes["gm"] <= 4 * 2**20 and not any(k.latency_us for k in after.kernels if k.name == "whole")


def random_graph(rng):
    b = GraphBuilder()
    pool = [b.input("x", "float32", (2, 8)), b.input("z", "float32", (4, 8)), ones(b)]
    for _ in range(rng.randrange(3, 16)):
        value, kind = rng.choice(pool[-5:] + pool), rng.randrange(7)
        peers = [each for each in pool if each.shape == value.shape]
        if kind == 0:
            pool.append(b.op("Sub", value, rng.choice(peers)))
        elif kind == 1:
            pool.append(b.op("Neg", value))
        elif kind == 2:
            pool.append(b.op("Reshape", b.op("Flatten", value, axis=0), [-1, 8]))
        elif kind == 3:
            pool.append(b.op("Concat", value, *rng.choices(pool, k=rng.randrange(3)), axis=0))
        elif kind == 4:
            pool.append(b.op("PhonyConcat", value, rng.choice(peers)))
        elif value.shape[0] % 2 == 0:
            pool += b.op(rng.choice(["Split", "PhonySplit"]), value, num_outputs=2)
    return b.build(*dict.fromkeys([pool[-1], *rng.sample(pool, 3)]))


@pytest.mark.parametrize("seed", range(10))
def test_random_groups_run_in_place(seed):
    rng = random.Random(seed)
    for _ in range(15):
        graph = random_graph(rng)
        result = apply(graph).graph
        assert_same_results(graph, result, wide=seed % 2 == 1)
        assert apply(result, *DEVICE_PASSES).graph.digest == result.digest


def test_a_pass_that_changes_a_planned_graph_drops_the_plan():
    planned = apply(pieces_of((2, 8), (2, 8), axis=0), PlanMemory()).graph
    assert planned.has_plan and apply(planned, MarkPhonyOps(), CopyConflicts()).graph is planned
    assert not any(apply(planned, each).graph.has_plan for each in (ZeroCopy(), DropPlan()))


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_plan_gives_a_fault_or_the_right_numbers(seed):
    rng, faults = random.Random(seed), 0
    for _ in range(8):
        graph = random_graph(rng)
        planned = apply(graph).graph
        for _ in range(10):
            moved, target = rng.choices(list(planned.values), k=2)
            damaged = placed(planned, **{moved: offset(planned, target) + rng.choice([0, 0, 4, 32, 512])})
            try:
                assert_same_results(graph, damaged)
            except MemoryFault:
                faults += 1
                with pytest.raises(MemoryFault):
                    check_plan(damaged)
            else:
                check_plan(damaged)
    assert 20 < faults < 80


def test_groups_of_opaque_nodes_are_planned_and_checked_by_address():
    def lowered(axis):
        b = GraphBuilder()
        pieces = [b.output_of(b.add_node(name, "Mystery", shape=(2, 8))) for name in "ab"]
        graph = b.build(b.op("PhonyConcat", *pieces, axis=axis))
        return apply(graph, FixShapes(), ChooseLayouts(), MarkPhonyOps(check_legality=False), PlanMemory()).graph

    check_plan(lowered(0))
    with pytest.raises(MemoryFault, match="axis 1"):
        check_plan(lowered(1))
