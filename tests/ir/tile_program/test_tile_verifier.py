"""Each rule of the tile level refuses a graph that breaks it, and names the op."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tile_graphs import edited, load, move, product, started, store

import npulab
from npulab import GraphError, LimitError
from npulab.hw_model import FitError


def refused(b, output, match, error=GraphError):
    with pytest.raises(error, match=match):
        b.build(output)


def copy_in_steps(count=4, step=16, valid="tail", cores=1):
    b, x = started((50,))

    def piece(i, y):
        tile = load(b, x, from_offset=(i * step,), shape=(16,), valid=valid, name="piece")
        return b.op("tile.CopyOut", y, tile, to_offset=(i * step,), name="put")

    return b, b.loop(count, piece, b.op("tile.Alloc", dtype="float32", shape=(50,), name="y"), cores=cores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"valid": None}, r"'piece': the window \[16\] at \[48\] is out of the bounds \[50\] of 'x' \(at i = 3\)"),
        ({"count": 5}, r"'piece': the valid shape \[-14\] does not fit the tile \[16\] \(at i = 4\)"),
        ({"count": 3}, r"'y' has a hole at \[48\]: what writes it \(tile.CopyOut node 'put'\)"),
        ({"step": 15}, r"'put' \(at i = 0\) and tile.CopyOut node 'put' \(at i = 1\) overlap at \[15\] of 'y'"),
        ({"step": -1}, r"at \[-1\] is out of the bounds"),
        ({"cores": 49}, "910b2 does not have 49 cores"),
    ],
)
def test_every_iteration_is_checked(options, message):
    refused(*copy_in_steps(**options), message)


BOX = st.tuples(*[st.tuples(st.integers(0, 3), st.integers(1, 4))] * 2)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(BOX, max_size=2), st.integers(1, 3), st.integers(1, 3), st.sets(st.integers(0, 3), max_size=1))
def test_overlap_and_holes_agree_with_counting_each_element(extra, row, column, dropped):
    quarters = [(r, c) for r in ((0, row), (row, 4 - row)) for c in ((0, column), (column, 4 - column))]
    b, x = started((4, 4))
    y, counts = b.op("tile.Alloc", dtype="float32", shape=(4, 4)), np.zeros((4, 4), int)
    for (top, height), (left, width) in [box for index, box in enumerate(quarters) if index not in dropped] + extra:
        counts[top : top + height, left : left + width] += 1
        tile = load(b, x, from_offset=(top, left), shape=(height, width), valid="tail")
        y = b.op("tile.CopyOut", y, tile, to_offset=(top, left))
    if (counts == 1).all():
        b.build(y)
    else:
        fault, where = ("overlap", counts > 1) if counts.max() > 1 else ("hole", counts == 0)
        refused(b, y, rf"{fault} at \[{', '.join(map(str, np.argwhere(where)[0]))}\]")


def test_a_tensor_made_in_a_loop_is_judged_in_each_iteration():
    b, x = started((4, 8))

    def row(i, y):
        tile = b.op("tile.Alloc", dtype="float32", shape=(1, 8), memory="ub", name="row")
        part = b.op("tile.View", x, from_offset=(i, 0), shape=(1, 8), valid=(1, 8 - i // 3))
        return b.op("tile.CopyOut", y, b.op("tile.Assemble", tile, part, to_offset=(0, 0)), to_offset=(i, 0))

    refused(
        b, b.loop(4, row, b.op("tile.Alloc", dtype="float32", shape=(4, 8))), r"'row' has a hole at \[0, 7\] \(at i = 3"
    )


@pytest.mark.parametrize(("chip", "is_legal"), [("910b2", False), ("950pr", True), ("310p", True)])
def test_only_the_chips_own_paths_are_legal(chip, is_legal):
    b, x = started((16, 16), chip=chip)
    result = store(b, move(b, product(b, load(b, x, "l1"), load(b, x, "l1")), "ub", name="across"))
    if is_legal:
        b.build(result)
    else:
        refused(b, result, "'across': 910b2 has no path from l0c to ub")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b, x: store(b, b.op("Exp", x, name="e")), "'e': it needs 'x' in ub, not in gm"),
        (lambda b, x: store(b, b.op("Softmax", load(b, x))), "tile ops and elementwise ops only"),
        (lambda b, x: store(b, load(b, x, "l0a")), "no path from gm to l0a"),
        (lambda b, x: store(b, load(b, load(b, x, name="t"))), "it cannot read 't' in ub"),
        (lambda b, x: store(b, load(b, x, dtype="float16")), "cannot turn float32 into float16"),
        (lambda b, x: store(b, load(b, x, address=8)), "ub aligns to 32 bytes"),
        (lambda b, x: store(b, load(b, x, address=192 * 1024 - 1024, buffers=2)), "ends 1,024 bytes past the 196,608"),
        (lambda b, x: load(b, x, name="t"), "its output 't' is in ub"),
        (lambda b, x: b.op("tile.View", store(b, load(b, x)), from_offset=(0, 0), shape=(8, 16)), "not all of"),
        (lambda b, x: b.op("tile.Alloc", dtype="float32", shape=(4,)), "nothing writes it"),
        (lambda b, x: b.op("tile.CopyOut", x, load(b, x), to_offset=(0, 0)), "it writes to 'x', which is not"),
        (lambda b, x: store(b, load(b, x, from_offset=(0,))), "of a tensor of rank 2"),
        (lambda b, x: store(b, load(b, x, from_offset=(npulab.ir.dims.symbol("i"), 0))), "'i' is not the index"),
        (lambda b, x: store(b, load(b, b.op("tile.Strided", x, shape=(16, 16), strides=(17, 1)))), "elements 0 to 270"),
        (
            lambda b, x: store(b, product(b, load(b, x, "l1", valid=(16, 9)), load(b, x, "l1"))),
            "valid shapes do not fit",
        ),
        (lambda b, x: store(b, b.op("Neg", load(b, x, name="t"), marks={"core": 1})), "'t' is in the ub of another"),
    ],
)
def test_a_broken_rule_is_named(make, message):
    b, x = started((16, 16))
    refused(b, make(b, x), message)


def test_an_old_version_cannot_be_used():
    b, x = started((8,))
    empty = b.op("tile.Alloc", dtype="float32", shape=(16,), name="y")
    b.op("tile.CopyOut", empty, load(b, x), to_offset=(0,), name="first")
    refused(b, b.op("tile.CopyOut", empty, load(b, x), to_offset=(8,)), "'y' is an old version: .*'first'")


def test_a_tile_cannot_enter_a_loop_over_cores():
    b, x = started((8,))
    tile, y = load(b, x, name="t"), b.op("tile.Alloc", dtype="float32", shape=(16,))
    y = b.loop(2, lambda i, y: b.op("tile.CopyOut", y, tile, to_offset=(8 * i,)), y, cores=2)
    refused(b, y, "'t' is in the ub of another core")


@pytest.mark.parametrize(("shift", "cores", "races"), [(0, 2, False), (1, 1, False), (2, 2, False), (1, 2, True)])
def test_a_core_cannot_read_what_another_writes_in_the_same_loop(shift, cores, races):
    b, x = started((4, 8))

    def row(i, workspace, y):
        workspace = b.op("tile.CopyOut", workspace, load(b, x, from_offset=(i, 0), shape=(1, 8)), to_offset=(i + 2, 0))
        back = load(b, workspace, from_offset=(i + 2 - shift, 0), shape=(1, 8), name="back")
        return workspace, b.op("tile.CopyOut", y, back, to_offset=(i, 0))

    workspace = b.op("tile.Fill", np.float32(0), shape=(6, 8), memory="gm", name="shared")
    _, y = b.loop(4, row, workspace, b.op("tile.Alloc", dtype="float32", shape=(4, 8)), cores=cores)
    if races:
        refused(b, y, r"'back': it reads a part of 'shared' that another core writes in the same loop \(at i = 1\)")
    else:
        b.build(y)


def test_tiles_that_do_not_fit_say_by_how_much():
    b, x = started((256, 128))
    refused(b, store(b, b.op("Exp", load(b, x), name="e")), "'e' does not fit UB.* 65,536 bytes too many", FitError)


def test_an_endless_loop_is_refused_quickly():
    refused(*copy_in_steps(count=10**12), "runs over 4,194,304 times", LimitError)


@pytest.mark.parametrize("chip", [None, {}, {"name": "x"}, "910b2"])
def test_a_kernel_needs_its_chip(chip):
    b, y = copy_in_steps()
    with pytest.raises(GraphError, match="chip"):
        npulab.verify(edited(b.build(y), "kernel", chip=chip))


def test_tile_ops_belong_to_the_tile_level():
    b = npulab.GraphBuilder()
    refused(b, load(b, b.input("x", "float32", (4,))), "belongs to the tile level")


@pytest.mark.parametrize(
    ("first", "crosses", "cores", "races"),
    [(None, True, 2, True), ("Max", True, 2, True), ("Add", True, 2, False), (None, False, 2, False),
     (None, True, 1, False)],
)  # fmt: skip
def test_cores_share_an_element_only_through_one_atomic_op(first, crosses, cores, races):
    b, x = started((2, 8))

    def row(i, y):
        tile = load(b, x, from_offset=(i, 0), shape=(1, 8))
        y = b.op("tile.CopyOut", y, tile, to_offset=(i, 0), atomic=first)
        return b.op("tile.CopyOut", y, tile, to_offset=(1 - i if crosses else i, 0), atomic="Add", name="add")

    y = b.loop(2, row, b.op("tile.Fill", np.float32(0), shape=(2, 8), memory="gm", name="sums"), cores=cores)
    if races:
        refused(b, y, "'add': it updates a part of 'sums' that another core writes in the same loop")
    else:
        b.build(y)
