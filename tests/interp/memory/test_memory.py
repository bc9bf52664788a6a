from dataclasses import replace

import numpy as np
import pytest
from device_graphs import apply, assert_same_results, feeds_for, offset, placed

import npulab
from npulab.hw_model import plan_memory
from npulab.interp.memory.machine import MemoryFault, needs_memory_mode, run_memory
from npulab.ir import GraphBuilder
from npulab.ir.core import marks
from npulab.passes.device import MarkPhonyOps, PlanMemory, ZeroCopy
from npulab.support.errors import InputError

BOTH_WIDTHS = pytest.mark.parametrize("wide", [False, True])


def joined(axis=0, dtype="float32", shape=(2, 8)):
    b = GraphBuilder(level="device")
    x = b.input("x", dtype, shape)
    pieces = b.op("Abs", x, name="a"), b.op("Neg", x, name="b")
    return b.build(b.op("Neg", b.op("PhonyConcat", *pieces, axis=axis, name="whole"), name="y"))


def planned(graph):
    return apply(graph, MarkPhonyOps(check_legality=False), PlanMemory()).graph


def fault_of(graph, **options):
    with pytest.raises(MemoryFault) as caught:
        npulab.run(graph, feeds_for(graph), "memory", **options)
    assert all(repr(name) in str(caught.value) for name in caught.value.buffers)
    return caught.value


def unchecked(graph, **options):
    return npulab.run(graph, feeds_for(graph), "memory", strict=False, **options)["y"]


@BOTH_WIDTHS
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int64"])
def test_a_right_plan_gives_the_results_of_step_mode(dtype, wide):
    graph = joined(dtype=dtype, shape=(2, 16))
    assert_same_results(graph, planned(graph), wide=wide)


@BOTH_WIDTHS
def test_a_phony_concat_on_an_inner_axis_is_the_flat_concatenation(wide):
    graph = planned(joined(axis=1))
    fault = fault_of(graph, wide=wide)
    assert (fault.node.name, fault.buffers) == ("whole", ("a", "b", "whole"))
    assert "numbers of 'whole' are wrong" in str(fault) and "axis 1" in str(fault)
    x = feeds_for(graph)["x"]
    np.testing.assert_array_equal(unchecked(graph, wide=wide), -np.concatenate([abs(x), -x]).reshape(2, 16))


def test_a_fault_is_found_even_where_the_numbers_happen_to_agree():
    with pytest.raises(MemoryFault, match="axis 1"):
        npulab.run(planned(joined(axis=1, dtype="int32")), {"x": np.zeros((2, 8), np.int32)}, "memory")


def test_a_phony_split_on_an_inner_axis():
    b = GraphBuilder(level="device")
    whole = b.op("Neg", b.input("x", "float32", (2, 16)), name="whole")
    left, right = b.op("PhonySplit", whole, split_dim=1, num_split=2, outputs=["left", "right"])
    assert fault_of(planned(b.build(b.op("Sub", left, right)))).buffers == ("whole", "left", "right")


@BOTH_WIDTHS
def test_pieces_in_the_wrong_order(wide):
    graph = placed(planned(joined()), x=0, whole=512, b=512, a=576, y=1024)
    fault = fault_of(graph, wide=wide)
    assert fault.buffers == ("a", "b", "whole") and "'a' must start at byte 512" in str(fault)
    x = feeds_for(graph)["x"]
    np.testing.assert_array_equal(unchecked(graph, wide=wide), -np.concatenate([-x, abs(x)]))


@BOTH_WIDTHS
def test_a_gap_between_pieces_is_a_read_of_poison(wide):
    graph = placed(planned(joined()), x=0, whole=512, a=512, b=608, y=1024)
    assert "poison in bytes [576, 608)" in str(fault_of(graph, wide=wide))
    assert np.isnan(unchecked(graph, wide=wide)).tolist() == [[row == 2] * 8 for row in range(4)]


def two_live_values():
    b = GraphBuilder(level="device")
    x = b.input("x", "float32", (16,))
    return b.build(b.op("Sub", b.op("Abs", x, name="a"), b.op("Neg", x, name="b"), name="y"))


@BOTH_WIDTHS
def test_two_live_values_that_overlap_by_one_element(wide):
    graph = two_live_values()
    assert_same_results(graph, placed(graph, x=0, a=64, b=128, y=192), wide=wide)
    broken = placed(graph, x=0, a=64, b=124, y=192)
    fault = fault_of(broken, wide=wide)
    assert (fault.node.name, fault.buffers) == ("y", ("a", "b")) and "overwrote bytes [124, 128)" in str(fault)
    wrong = unchecked(broken, wide=wide) != npulab.run(graph, feeds_for(graph), wide=wide)["y"]
    assert np.flatnonzero(wrong).tolist() == [15]


def test_an_output_is_live_to_the_end():
    graph = two_live_values()
    graph = replace(graph, outputs=(*graph.outputs, graph.values["a"]))
    fault = fault_of(placed(graph, x=0, a=64, b=128, y=64))
    assert (fault.node, fault.buffers) == (None, ("a", "y"))


def test_a_buffer_reused_while_a_view_of_it_is_live():
    b = GraphBuilder(level="device")
    x = b.input("x", "float32", (16,))
    view = b.op("Reshape", b.op("Abs", x, name="a"), [1, 16], name="view")
    graph = b.build(b.op("Sub", view, b.op("Neg", x, name="reuser"), name="y"))
    broken = placed(graph, x=0, a=64, view=64, reuser=64, y=128)
    fault = fault_of(broken)
    assert fault.buffers == ("view", "a", "reuser") and "an alias of 'a'" in str(fault)
    assert not unchecked(broken).any()
    assert "poison" in str(fault_of(placed(graph, x=0, a=64, view=256, reuser=192, y=128)))


def test_a_piece_reused_while_its_concat_is_live():
    b = GraphBuilder(level="device")
    x = b.input("x", "float32", (1, 8))
    whole = b.op("PhonyConcat", b.op("Abs", x, name="a"), b.op("Neg", x, name="b"), name="whole")
    graph = planned(b.build(b.op("Sub", whole, b.op("Relu", x, name="reuser"), name="y")))
    assert fault_of(placed(graph, reuser=offset(graph, "b"))).buffers == ("whole", "b", "reuser")


def test_only_an_elementwise_result_may_lie_exactly_over_its_operand():
    graph = two_live_values()
    assert_same_results(graph, placed(graph, x=0, a=64, b=0, y=64))
    assert fault_of(placed(graph, x=0, a=64, b=0, y=68)).buffers == ("y", "a")
    b = GraphBuilder(level="device")
    x = b.input("x", "float32", (4, 4))
    assert fault_of(placed(b.build(b.op("MatMul", x, x, name="y")), x=0, y=0)).buffers == ("y", "x")


def test_nothing_may_lie_over_a_weight():
    b = GraphBuilder(level="device")
    graph = b.build(b.op("Add", b.input("x", "float32", (16,)), b.constant(np.ones(16, "f"), name="w"), name="y"))
    assert_same_results(graph, placed(graph, x=0, y=64, w=128))
    assert set(fault_of(placed(graph, x=0, y=64, w=120)).buffers) == {"w", "y"}


def test_narrow_types_are_packed_as_on_the_device():
    b = GraphBuilder(level="device")
    x, z = (b.input(name, "int4", (64,)) for name in "xz")
    graph = b.build(b.op("Concat", x, z, axis=0, name="y"))
    result = apply(graph, ZeroCopy(), PlanMemory()).graph
    assert offset(result, "z:copy") - offset(result, "x:copy") == 32
    assert_same_results(graph, result)


def test_no_task_without_the_reuse_flag_reads_poison():
    graph = apply(joined(), MarkPhonyOps()).graph
    nodes = [replace(node, marks={**node.marks, marks.OUTPUT_REUSES_INPUT: False}) for node in graph.nodes]
    with pytest.raises(MemoryFault, match="poison"):
        run_memory(replace(graph, nodes=nodes), feeds_for(graph), offsets={})


def test_a_graph_without_a_whole_plan_is_refused():
    graph = two_live_values()
    for broken, cause in [
        (graph, "needs a memory plan"),
        (placed(graph, x=0, a=64, y=128), "no offset for 'b'"),
        (placed(graph, x=0, a=-64, b=64, y=128), "offset of 'a'"),
    ]:
        with pytest.raises(InputError, match=cause):
            npulab.run(broken, feeds_for(graph), "memory")


def test_the_bytes_between_values_take_no_room():
    graph = two_live_values()
    found = npulab.run(placed(graph, x=0, a=2**36 + 4, b=128, y=2**40), feeds := feeds_for(graph), "memory")
    np.testing.assert_array_equal(found["y"], npulab.run(graph, feeds)["y"])


@pytest.mark.parametrize("recorded", [{}, {"b": 0}, {"x": 0, "whole": 4096}])
@pytest.mark.parametrize("use_planner", [False, True])
def test_a_plan_is_completed_round_the_recorded_offsets(recorded, use_planner):
    def run(axis):
        graph = placed(apply(joined(axis), MarkPhonyOps(check_legality=False)).graph, **recorded)
        assert needs_memory_mode(graph) and graph.has_plan == bool(recorded)
        spare = plan_memory(graph).offsets if use_planner else {}
        return run_memory(graph, feeds_for(graph), offsets=spare)["y"]

    x = feeds_for(joined())["x"]
    np.testing.assert_array_equal(run(0), -np.concatenate([abs(x), -x]))
    with pytest.raises(MemoryFault, match="axis 1"):
        run(1)


def test_an_observer_sees_what_each_node_read_and_wrote():
    graph, seen = placed(two_live_values(), x=0, a=64, b=64, y=128), {}
    feeds = feeds_for(graph)
    run_memory(graph, feeds, strict=False, observe=lambda node, *arrays: seen.setdefault(node.name, arrays))
    np.testing.assert_array_equal(seen["a"][1][0], abs(feeds["x"]))
    np.testing.assert_array_equal(seen["y"][0][0], -feeds["x"])


def test_values_of_unknown_size_stay_outside_the_array():
    b = GraphBuilder()
    found = b.op("NonZero", b.op("Relu", b.input("x", "float32", (3, 5))))
    graph = b.build(b.op("Neg", b.op("Reshape", found, [-1])))
    assert_same_results(graph, apply(graph).graph)


def test_a_value_starts_on_a_whole_element():
    fault = fault_of(placed(two_live_values(), x=0, a=64, b=129, y=256))
    assert fault.buffers == ("b",) and "multiple of its elements' 4 bytes" in str(fault)


def test_a_node_that_computes_cannot_be_without_a_task():
    b = GraphBuilder(level="device")
    graph = b.build(b.op("Min", b.op("Abs", b.input("x", "float32", (8,)), name="a"), 300.0, name="y"))
    idle = replace(graph.nodes[1], marks={marks.NO_TASK: True, marks.OUTPUT_REUSES_INPUT: True})
    verdict = npulab.check(graph, replace(graph, nodes=(graph.nodes[0], idle)))
    assert (verdict.status, verdict.location.node) == ("different", "y")
