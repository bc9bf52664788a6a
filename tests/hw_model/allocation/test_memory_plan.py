import itertools
import time
from dataclasses import replace

import numpy as np
import pytest

from npulab import GraphBuilder
from npulab.hw_model import estimate, plan_memory
from npulab.hw_model.allocation.packing import _first_fit, lower_bound, pack
from npulab.ir.analysis.inference import map_values
from npulab.ir.core import marks
from npulab.support.errors import GraphError

SHARED = {marks.NO_TASK: True, marks.OUTPUT_REUSES_INPUT: True, marks.REUSE_DIM: 0}
JOINED, PARTED = SHARED | {marks.CONTINUOUS_INPUT: True}, SHARED | {marks.CONTINUOUS_OUTPUT: True}


@pytest.mark.parametrize("seed", range(6))
def test_blocks_that_live_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 40, 60)
    ends, sizes = starts + rng.integers(1, 15, 60), rng.integers(0, 100, 60)
    offsets = np.array(pack(starts, ends, sizes))
    for a, b in itertools.combinations(np.flatnonzero(sizes), 2):
        if starts[a] < ends[b] and starts[b] < ends[a]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
    bound = max(sizes[(starts <= time) & (time < ends)].sum() for time in range(55))
    assert lower_bound(starts, ends, sizes) == bound <= (offsets + sizes).max() <= 1.1 * bound


def random_graph(seed):
    rng = np.random.default_rng(seed)
    b = GraphBuilder("random", level="device")
    values = [b.input("x", "float32", (128,))]
    for _ in range(25):
        x = values[rng.integers(max(len(values) - 6, 0), len(values))]
        peers = [value for value in values if value.shape == x.shape]
        kind = rng.integers(6)
        if kind == 0:
            values.append(b.op("Identity", x))
        elif kind == 1 and x.shape[0] < 1000:
            values.append(b.op("Concat", b.op("Sin", x), b.op("Cos", x), axis=0, marks=JOINED))
        elif kind == 2 and x.shape[0] > 32:
            values += b.op("Split", x, num_outputs=2, marks=PARTED)
        elif kind == 3:
            values.append(b.op("Softmax", x))
        else:
            values.append(b.op("Sub", x, peers[rng.integers(len(peers))]))
    return b.build(*dict.fromkeys([values[-1], values[len(values) // 2]]))


@pytest.mark.parametrize("seed", range(30))
def test_running_in_the_planned_bytes_gives_the_same_results(seed):
    graph = random_graph(seed)
    plan = plan_memory(graph)
    arena = np.full(plan.total_bytes // 4, np.nan, np.float32)
    placed = {name: arena[plan.offsets[name] // 4 :][: value.type.size] for name, value in graph.values.items()}
    plain = {"x": np.random.default_rng(0).random(128, np.float32)}
    placed["x"][:] = plain["x"]
    rules = {"Sin": np.sin, "Cos": np.cos, "Sub": np.subtract, "Softmax": lambda x: np.exp(x) / np.exp(x).sum()}
    for node in graph.nodes:
        operands = [plain[value.name] for value in node.operands]
        if node.op in rules:
            plain[node.output.name] = rules[node.op](*operands)
            placed[node.output.name][:] = rules[node.op](*(placed[value.name] for value in node.operands))
        else:
            plain.update(zip((value.name for value in node.outputs), np.split(np.hstack(operands), len(node.outputs))))
    for value in graph.outputs:
        np.testing.assert_allclose(placed[value.name], plain[value.name], atol=1e-5)
    assert all(block.offset % 512 == 0 for block in plan.blocks)
    assert plan.lower_bound <= plan.peak_bytes


def test_a_chain_works_in_place_and_weights_count_apart():
    b = GraphBuilder("chain")
    x = b.input("x", "float32", (1024,))
    graph = b.build(b.op("Exp", b.op("Relu", b.op("Mul", x, b.op("Neg", np.ones(1024, np.float32))))))
    plan = plan_memory(graph)
    assert plan.offsets["mul"] == plan.offsets["relu"] == plan.offsets["exp"] != plan.offsets["x"]
    assert (plan.peak_bytes, plan.lower_bound, plan.weight_bytes) == (8192, 8192, 4096)
    assert plan.offsets["neg"] >= plan.peak_bytes
    apart = plan_memory(graph, in_place=False).offsets
    assert apart["mul"] != apart["relu"] != apart["exp"]


def test_a_control_edge_keeps_a_result_alive():
    def peak(after):
        b = GraphBuilder("edge")
        x = b.input("x", "float32", (1024,))
        b.op("Softmax", x, name="first")
        return plan_memory(b.build(b.op("Softmax", x, after=after))).peak_bytes

    assert (peak([]), peak(["first"])) == (2 * 4096, 3 * 4096)


def test_nested_groups_lie_back_to_back():
    b = GraphBuilder("groups", level="device")
    x = b.input("x", "float16", (16,))
    inner = b.op("Concat", b.op("Sin", x), b.op("Cos", x), axis=0, marks=JOINED)
    offsets = plan_memory(b.build(b.op("Concat", b.op("Exp", x), inner, axis=0, marks=JOINED, name="whole"))).offsets
    assert [offsets[name] - offsets["whole"] for name in ("exp", "sin", "cos")] == [0, 32, 64]


def test_one_tensor_cannot_be_two_pieces():
    b = GraphBuilder("twice", level="device")
    y = b.op("Sin", b.input("x", "float16", (16,)))
    with pytest.raises(GraphError, match="'sin' cannot lie at two offsets"):
        plan_memory(b.build(b.op("Concat", y, y, axis=0, marks=JOINED), verify=False))


def test_an_estimate_reports_the_offsets_that_the_graph_carries():
    b = GraphBuilder("marked", level="device")
    graph = b.build(b.op("Exp", b.op("Relu", b.input("x", "float32", (1024,)))))
    offsets = {"x": 0, "relu": 4096, "exp": 65536}
    marked = map_values(graph, lambda value: replace(value, marks={marks.OFFSET: offsets[value.name]}))
    plan = estimate(marked).memory
    assert (plan.offsets, plan.peak_bytes, plan.lower_bound) == (offsets, 65536 + 4096, 8192)


@pytest.mark.parametrize("seed", range(4))
def test_first_fit_takes_the_lowest_gap(seed):
    rng = np.random.default_rng(seed)
    starts, sizes, order = rng.integers(0, 70, 80), rng.integers(1, 9, 80), rng.permutation(80)
    ends = starts + rng.integers(1, 30, 80)
    taken, offsets = np.zeros((100, 700), bool), _first_fit(order, starts, ends, sizes)
    for block in order:
        rows = taken[starts[block] : ends[block]]
        assert offsets[block] == next(low for low in range(700) if not rows[:, low : low + sizes[block]].any())
        rows[:, offsets[block] : offsets[block] + sizes[block]] = True


@pytest.mark.parametrize("keeps_all", [False, True])
def test_the_work_of_a_plan_follows_the_node_count(keeps_all):
    def seconds(count):
        b = GraphBuilder()
        values = [b.input("x", "float32", (4, 16))]
        for _ in range(count):
            values.append(b.op("Tanh", values[-1]))
        graph, began = b.build(*values[1 if keeps_all else -1 :]), time.process_time()
        assert plan_memory(graph).peak_bytes == 512 * (count if keeps_all else 2)
        return time.process_time() - began

    assert seconds(8000) < 4 * 16 * seconds(500)


def test_only_what_a_running_kernel_reads_is_a_weight():
    b = GraphBuilder()
    mask = b.op("Trilu", b.op("Neg", b.op("Expand", np.float32(1), [64, 64])))
    graph = b.build(b.op("Reshape", b.op("Add", b.input("x", "float32", (64, 64)), mask), [-1]))
    plan = plan_memory(graph)
    assert plan.weight_bytes == 64 * 64 * 4 and plan.offsets[mask.name] == plan.peak_bytes
    assert plan.offsets.keys() == graph.values.keys()


@pytest.mark.parametrize(
    "op, operands, attrs, most",
    [
        ("NonMaxSuppression", [(2, 50, 4), (2, 3, 50), np.array([10])], {}, (60, 3)),
        ("NonMaxSuppression", [(2, 50, 4), (2, 3, 50), np.array([2**62])], {}, (300, 3)),
        ("NonMaxSuppression", [(2, 50, 4), (2, 3, 50)], {}, (0, 3)),
        ("NonZero", [(2, 7)], {}, (2, 14)),
        ("Unique", [(5, 7)], {"axis": 1, "outputs": 2}, (7,)),
    ],
)
def test_a_size_that_the_data_decide_is_the_most_that_it_can_be(op, operands, attrs, most):
    b = GraphBuilder()
    given = [b.input(f"x{i}", "float32", each) if isinstance(each, tuple) else each for i, each in enumerate(operands)]
    b.op(op, *given, **attrs)
    assert estimate(b.build(b.nodes[-1].outputs[-1])).graph.outputs[0].shape == most
