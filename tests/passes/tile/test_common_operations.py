"""Common operation elimination: its key, its exclusions and its precheck."""

from dataclasses import replace

import numpy as np
import pytest
from tile_graphs import SMALL, feeds_for, load, ops, product, started, store

import npulab
from npulab.hw_model import MatmulTiling, estimate
from npulab.interp.tile.observation import observe_tiles
from npulab.passes import Context, PrecheckError
from npulab.passes.tile import CommonOperationEliminate, TileBuilder, TileOpError, UnrollTiles
from npulab.passes.tile.tiling import tiled

PASS = CommonOperationEliminate()


def eliminated(graph, context=None):
    """The pass's result, which must verify and give the very same numbers."""
    after = PASS.run(graph, context or Context())
    npulab.verify(after)
    for ours, theirs in zip(*(npulab.run(each, feeds_for(graph)).values() for each in (after, graph))):
        np.testing.assert_array_equal(ours, theirs)
    assert PASS.run(after, Context()) is after
    return after


def twice(first, second=None):
    """The sum of two tiles, made by these functions of a builder and two inputs."""
    b, x, y = started((16, 16), (16, 16))
    return b.build(store(b, b.op("Add", first(b, x, y), (second or first)(b, x, y))))


def difference(b, x, y):
    return b.op("Sub", b.op("Mul", load(b, x), 2), load(b, y))


def test_equal_chains_become_one():
    after = eliminated(twice(difference))
    assert [len(ops(after, op)) for op in ("tile.CopyIn", "Mul", "Sub")] == [2, 1, 1]


def test_inputs_match_by_their_window_and_not_by_name():
    def corner(offset, rest):
        def make(b, x, y):
            view = b.op("tile.View", x, from_offset=(offset, 0), shape=(12, 16))
            return b.op("Exp", load(b, b.op("tile.View", view, from_offset=(rest, 0), shape=(8, 16))))

        return make

    assert len(ops(eliminated(twice(corner(1, 3), corner(4, 0))), "Exp")) == 1
    assert len(ops(eliminated(twice(corner(1, 3), corner(3, 0))), "Exp")) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda b, t, u: b.op("Mul", t, u), lambda b, t, u: b.op("Mul", u, t)),
        (lambda b, t, u: b.op("Mul", t, 0.0), lambda b, t, u: b.op("Mul", t, -0.0)),
        (lambda b, t, u: b.op("Gelu", t), lambda b, t, u: b.op("Gelu", t, approximate="tanh")),
        (lambda b, t, u: b.op("Exp", t), lambda b, t, u: b.op("Exp", t, marks={"subgraph": 1})),
        (lambda b, t, u: b.op("Exp", t), lambda b, t, u: b.op("Exp", t, marks={"dont_touch": True})),
        (lambda b, t, u: b.op("Exp", t, marks={"dont_touch": True}), lambda b, t, u: b.op("Exp", t)),
    ],
    ids=["commuted", "scalar", "attribute", "subgraph", "dont-touch", "dont-touch-first"],
)
def test_what_differs_in_the_key_stays(first, second):
    b, x, y = started((16, 16), (16, 16))
    tiles = load(b, x), load(b, y)
    graph = b.build(store(b, b.op("Add", first(b, *tiles), second(b, *tiles))))
    assert eliminated(graph) is graph


def test_valid_shapes_and_memories_are_in_the_key():
    b, x = started((16, 16))
    tiles = [load(b, x), load(b, x, valid=(9, 16)), load(b, x, "l1")]
    graph = b.build(*(store(b, tile, (rows, 16)) for tile, rows in zip(tiles, (16, 9, 16))))
    assert eliminated(graph) is graph


def test_views_and_moves_out_of_l1_stay():
    b, x = started((16, 16))
    views = [b.op("tile.View", x, from_offset=(0, 0), shape=(16, 16)) for _ in range(2)]
    after = eliminated(b.build(*(store(b, product(b, load(b, view, "l1"), load(b, view, "l1"))) for view in views)))
    assert [len(ops(after, op)) for op in ("tile.CopyIn", "tile.Move", "tile.CopyOut")] == [1, 4, 2]


def test_a_tensor_without_a_reader_stays():
    b, x = started((16, 16))
    load(b, x)
    graph = b.build(store(b, load(b, x)))
    assert eliminated(graph) is graph


def test_outputs_stay_even_behind_a_reshape():
    b, x = started((16, 16))
    tile = load(b, x)
    outputs = [store(b, tile), store(b, tile)]
    graph = b.build(
        *(b.op("tile.Reshape", each, shape=(256,)) for each in outputs), *(store(b, load(b, o)) for o in outputs)
    )
    assert eliminated(graph) is graph


def halves(order):
    def make(b, x, y):
        whole = b.op("tile.Alloc", dtype="float32", shape=(32, 16), memory="ub")
        for index in order:
            whole = b.op("tile.Assemble", whole, (x, y)[index], to_offset=(16 * index, 0))
        return whole

    return make


def test_an_assembled_tensor_matches_by_its_set_of_producers():
    assert len(ops(eliminated(twice(halves([0, 1]), halves([1, 0]))), "tile.Assemble")) == 2


def test_a_tile_that_is_assembled_within_one_memory_stays():
    b, x = started((16,))
    whole = b.op("tile.Alloc", dtype="float32", shape=(32,), memory="ub")
    for offset in (0, 16):
        whole = b.op("tile.Assemble", whole, load(b, x), to_offset=(offset,))
    graph = b.build(store(b, whole))
    assert eliminated(graph) is graph


def test_a_read_after_a_write_is_not_the_read_before_it():
    b, x = started((16,))
    total = b.op("tile.Fill", np.float32(1), shape=(16,), memory="gm")
    early = load(b, total)
    late = load(b, b.op("tile.CopyOut", total, load(b, x), to_offset=(0,), atomic="Add"))
    graph = b.build(store(b, b.op("Sub", late, early)))
    assert eliminated(graph) is graph


@pytest.mark.parametrize(("is_mixed", "left"), [(True, 2), (False, 1)])
def test_the_inside_of_a_mixed_subgraph_is_not_exposed(is_mixed, left):
    b, x, y = started((16, 16), (16, 16))
    inside, tile = {"subgraph": 0}, load(b, x)
    outputs = [store(b, load(b, y, "l1", marks=inside))] if is_mixed else []
    outputs.append(store(b, b.op("Neg", b.op("Exp", tile, marks=inside), marks=inside)))
    outputs.append(store(b, b.op("Abs", b.op("Exp", tile, marks=inside), marks={"subgraph": 1})))
    assert len(ops(eliminated(b.build(*outputs)), "Exp")) == left


def test_loop_bodies_are_searched():
    b, x = started((40, 8))

    def block(i, y):
        tiles = [load(b, x, from_offset=(16 * i, 0), shape=(16, 8), valid="tail") for _ in range(2)]
        return b.op("tile.CopyOut", y, b.op("Mul", *tiles), to_offset=(16 * i, 0))

    graph = b.build(b.loop(3, block, b.op("tile.Alloc", dtype="float32", shape=(40, 8)), cores=2))
    assert len(ops(eliminated(graph), "tile.CopyIn")) == 1


def test_a_merge_that_would_not_fit_is_left_out():
    b, x, y = started((128, 128), (128, 192))
    outputs = [store(b, b.op("Add", load(b, x, address=0), load(b, x, address=2**16), address=0))]
    outputs += [store(b, b.op("Neg", load(b, y, address=0), address=3 * 2**15)), store(b, load(b, x, address=0))]
    context = Context()
    assert len(ops(eliminated(b.build(*outputs), context), "tile.CopyIn")) == 3
    assert "its ub has no room" in context.notes[0]


def test_an_unrolled_matmul_loads_less_and_the_estimate_follows():
    b = npulab.GraphBuilder()
    graph = b.build(b.op("MatMul", b.input("x", "float32", (16, 16)), b.input("y", "float32", (16, 400))))
    (priced,) = estimate(graph, SMALL, tilings={"matmul": MatmulTiling(16, 16, 16, 16)}).kernels
    looped = replace(graph, level="tile", nodes=(tiled(graph.nodes[0], priced.cost, SMALL),))
    after = eliminated(unrolled := UnrollTiles().run(looped, Context()))
    before, seen = (observe_tiles(each, feeds_for(graph))["matmul"] for each in (unrolled, after))
    assert seen.moved_bytes["gm->l1"] == 4 * (3 * 16 * 16 + 16 * 400) < before.moved_bytes["gm->l1"]  # x once a core
    (kernel,) = estimate(after, SMALL).kernels
    assert (kernel.path_bytes, kernel.peak_bytes) == (seen.moved_bytes, seen.peak_bytes)


def wired(op, inputs, **attrs):
    """One op on so many inputs of rank 2, unverified."""
    b = TileBuilder()
    b.add_node("suspect", op, inputs, 1, shape=(8, 8)).attrs.update(attrs)
    b.add_node("end", "NetOutput", 1, 0, shape=(8, 8))
    b.add_data_edge("suspect", 0, "end", 0)
    for index in range(inputs):
        b.add_data_edge(b.input(f"x{index}", "float32", (8, 8)), 0, "suspect", index)
    return b.build(verify=False)


@pytest.mark.parametrize("op", ["tile.View", "tile.CopyIn", "tile.Move"])
@pytest.mark.parametrize(
    ("inputs", "offset", "code"),
    [
        (0, (0, 0), "OP_INVALID_OPERAND_COUNT"),
        (2, (0, 0), "OP_INVALID_OPERAND_COUNT"),
        (1, (0, 0, 0), "TENSOR_SHAPE_MISMATCH"),
    ],
)
def test_the_precheck_gives_a_code_and_names_the_op(op, inputs, offset, code):
    graph = wired(op, inputs, from_offset=offset, shape=(8, 8))
    with pytest.raises(TileOpError, match=f"{code}: {op} node 'suspect'") as caught:
        PASS.precheck(graph, Context())
    assert (caught.value.code, caught.value.node) == (code, "suspect")
    with pytest.raises(PrecheckError, match=f"{code}: {op} node 'suspect'"):
        npulab.optimize(graph, [PASS])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("tile.ShmemLoad", 2, {"from_offset": (0,), "shape": (8, 8)}),
        ("tile.CopyOut", 2, {"to_offset": (0,)}),
        ("tile.View", 2, {}),
        ("Add", 2, {}),
        ("tile.View", 1, {"from_offset": (99, 99), "shape": (8, 8)}),  # it checks ranks, not bounds
    ],
)
def test_what_the_precheck_lets_through(op, inputs, attrs):
    assert PASS.precheck(wired(op, inputs, **attrs), Context()) is None


def test_the_precheck_reads_the_offset_that_a_tile_has_in_its_raw_tensor():
    graph = wired("tile.View", 1, from_offset=(0, 0), shape=(8, 8))
    body = graph.nodes[0].attrs["body"]
    inside = replace(body.inputs[0], marks={"raw": "whole", "raw_offset": (0, 0, 8)})
    with pytest.raises(TileOpError, match="TENSOR_SHAPE_MISMATCH"):
        PASS.precheck(replace(body, nodes=(replace(body.nodes[0], inputs=(inside,)),)), Context())
