"""Hand-built tile graphs on the machine, against NumPy."""

import json
from pathlib import Path

import numpy as np
import pytest
from tile_graphs import feeds_for, load, move, product, started, store

import npulab
from npulab.interp.tile.observation import observe_tiles


def result(graph, **options):
    (array,) = npulab.run(graph, feeds_for(graph), **options).values()
    return array


def scaled_rows(rows=37, cores=3):
    b, x = started((rows, 24))
    weights = b.constant(np.arange(24, dtype=np.float32), name="weights")

    def block(i, y):
        tile = load(b, x, from_offset=(8 * i, 0), shape=(8, 24), valid="tail", buffers=2, name="rows")
        return b.op("tile.CopyOut", y, b.op("Mul", tile, load(b, weights), name="scaled"), to_offset=(8 * i, 0))

    return b.build(y=b.loop(-(-rows // 8), block, b.op("tile.Alloc", dtype="float32", shape=(rows, 24)), cores=cores))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("cores", [1, 3])
def test_a_loop_with_a_tail(cores, wide):
    graph = scaled_rows(cores=cores)
    x = feeds_for(graph)["x"].astype(np.float64 if wide else np.float32)
    np.testing.assert_array_equal(result(graph, wide=wide), x * np.arange(24, dtype=x.dtype))


def test_a_stored_kernel_still_runs():
    graph = npulab.load(Path(__file__).with_name("scaled_rows.npug"))
    np.testing.assert_array_equal(result(graph), feeds_for(graph)["x"] * np.arange(24, dtype=np.float32))


def test_what_the_machine_observed():
    graph, dumps = scaled_rows(), []

    def watch(kernel, step, contents):
        if step.node == "rows":
            dumps.append(contents("ub", step.cores[-1]))

    seen = observe_tiles(graph, feeds_for(graph), watch=watch)["kernel"]
    assert seen.moved_bytes == {"gm->ub": 37 * 96 + 5 * 96, "ub->gm": 37 * 96}
    assert seen.peak_bytes == {"l1": 0, "l0a": 0, "l0b": 0, "l0c": 0, "ub": 3 * 768 + 96}
    assert [(each.start, each.cores) for each in seen.placements if each.name == "rows"] == [
        (0, (0, 1, 2)),
        (768, (0, 1)),
    ]
    assert seen.live_bytes("ub").tolist() == [0, *[768, 864, 1632, 768] * 2]
    assert "peak in ub" in str(seen) and "<table>" in seen._repr_html_()
    assert json.loads(json.dumps(seen.to_dict()))["steps"][1]["indices"] == {"i": 0}
    # The tail has 5 rows of 8, in the second copy. All else in the chip's 192 KiB that is no tile's is poison.
    tail = dumps[-1].view(np.float32)
    assert dumps[-1].size == 192 * 1024
    np.testing.assert_array_equal(tail[192:312], feeds_for(graph)["x"][32:].ravel())
    assert np.isnan(tail[312:384]).all() and np.isnan(tail[600:]).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int32"])
def test_padding_holds_poison(dtype):
    b, x = started((5,), dtype=dtype)
    whole = b.op("tile.View", load(b, x, shape=(8,), valid="tail"), from_offset=(0,), shape=(8,))
    graph = b.build(store(b, whole))
    for found in (result(graph), result(graph, wide=True)):
        np.testing.assert_array_equal(found[:5], feeds_for(graph)["x"])
        if found.dtype.kind == "f":
            assert np.isnan(found[5:]).all()
        else:
            assert found[5:].min() < np.iinfo(dtype).min // 2 and found[5:].max() > np.iinfo(dtype).max // 2


def positive_part(b, x):
    return b.op("Where", b.op("Greater", x, 0.0), x, 0.0)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [("int32", "ReduceMin"), ("uint8", "ReduceMin"), ("bool", "ReduceMin"), ("float16", "ReduceMax")],
)
def test_padding_that_swallows_its_poison_is_a_fault_unless_it_is_masked_again(dtype, kind, wide, is_masked):
    b, x = started((4, 7), dtype=dtype)
    rows = b.op("tile.View", load(b, x, shape=(4, 8), valid="tail"), from_offset=(0, 0), shape=(4, 8), name="all")
    rows = positive_part(b, rows) if dtype == "float16" else rows
    rows = b.op("tile.View", rows, from_offset=(0, 0), shape=(4, 8), valid=(4, 7)) if is_masked else rows
    graph = b.build(store(b, b.op("tile.Reduce", rows, kind=kind, axes=(1,))))
    data = np.arange(1, 29).reshape(4, 7).astype(dtype)
    if is_masked:
        expected = (np.min if kind == "ReduceMin" else np.max)(data, axis=1, keepdims=True)
        np.testing.assert_array_equal(npulab.run(graph, {"x": data}, wide=wide)["out"], expected)
    else:
        with pytest.raises(npulab.ExecutionError, match="'all': it takes unwritten elements as valid"):
            npulab.run(graph, {"x": data}, wide=wide)


def test_an_integer_maximum_that_was_never_started_is_a_fault():
    b, x = started((8,), dtype="int32")
    empty = b.op("tile.Alloc", dtype="int32", shape=(1,), memory="ub")
    top = b.op("tile.Accumulate", empty, load(b, x), kind="ReduceMax", axes=(0,), accumulate=1, name="top")
    with pytest.raises(npulab.ExecutionError, match="'top': it takes unwritten elements as valid"):
        result(b.build(store(b, top)))


def test_a_product_that_adds_to_nothing_is_poison():
    b, x = started((16, 16))
    empty = b.op("tile.Alloc", dtype="float32", shape=(16, 16), memory="l0c")
    left, right = (move(b, load(b, x, "l1"), memory) for memory in ("l0a", "l0b"))
    assert np.isnan(result(b.build(store(b, b.op("tile.MatMul", empty, left, right, accumulate=1))))).all()


def test_a_product_with_tails_on_every_axis():
    b, x, y = started((5, 7), (7, 3))
    left, right = (load(b, each, "l1", shape=(16, 16), valid="tail") for each in (x, y))
    graph = b.build(store(b, product(b, left, right, valid=(5, 3)), (5, 3)))
    np.testing.assert_allclose(result(graph), np.matmul(*feeds_for(graph).values()), atol=1e-5)


def test_windows_of_windows_add_their_offsets():
    b, x = started((9, 11))
    outer = b.op("tile.View", x, from_offset=(1, 2), shape=(7, 8))
    inner = b.op("tile.View", load(b, outer, from_offset=(2, 1), shape=(4, 6)), from_offset=(1, 3), shape=(2, 3))
    graph = b.build(store(b, inner))
    np.testing.assert_array_equal(result(graph), feeds_for(graph)["x"][4:6, 6:9])


@pytest.mark.parametrize("wide", [False, True])
def test_a_view_can_read_the_bits_as_another_type(wide):
    b, x = started((8,))
    graph = b.build(store(b, b.op("tile.View", load(b, x), from_offset=(0,), shape=(8,), dtype="int32")))
    np.testing.assert_array_equal(result(graph, wide=wide), feeds_for(graph)["x"].view(np.int32))


def test_atomic_writes_from_several_cores_add_up():
    b, x = started((7, 8), dtype="int32")

    def row(i, total):
        tile = b.op("tile.ShmemLoad", x, x, from_offset=(i, 0), shape=(1, 8))
        return b.op("tile.CopyOut", total, tile, to_offset=(0, 0), atomic="Add")

    graph = b.build(b.loop(7, row, b.op("tile.Fill", np.int32(0), shape=(1, 8), memory="gm"), cores=4))
    np.testing.assert_array_equal(result(graph), feeds_for(graph)["x"].sum(0, keepdims=True))


def test_cube_and_vector_cores_exchange_tiles_through_global_memory():
    b, x = started((48, 16))

    def block(i, y):
        rows = load(b, x, "l1", from_offset=(16 * i, 0), shape=(16, 16))
        workspace = store(b, product(b, rows, rows))
        return b.op("tile.CopyOut", y, b.op("Relu", load(b, workspace)), to_offset=(16 * i, 0))

    graph = b.build(b.loop(3, block, b.op("tile.Alloc", dtype="float32", shape=(48, 16)), cores=3))
    blocks = feeds_for(graph)["x"].reshape(3, 16, 16)
    np.testing.assert_allclose(result(graph), np.maximum(blocks @ blocks, 0).reshape(48, 16), atol=1e-5)
    cost = npulab.hw_model.estimate(graph).kernels[0]
    assert cost.path_bytes == observe_tiles(graph, feeds_for(graph))["kernel"].moved_bytes
    assert cost.trust.level == "guessed" and cost.cost.pipe_us["cube"] > 0


@pytest.mark.parametrize(
    ("address", "fault"), [(0, None), (64, "'t', at bytes 0 to 256 of ub, has been overwritten by 'e'")]
)
def test_a_result_may_lie_over_its_operand_only_exactly(address, fault):
    b, x = started((64,))
    graph = b.build(store(b, b.op("Neg", load(b, x, address=0, name="t"), address=address, name="e")))
    if fault:
        with pytest.raises(npulab.ExecutionError, match=fault):
            result(graph)
    else:
        np.testing.assert_array_equal(result(graph), -feeds_for(graph)["x"])


def shifted_in_one_tensor(b, t, shift):
    host = b.op("tile.Fill", np.float32(1), shape=(16, 8), address=1024)
    source = b.op("tile.View", host, from_offset=(0, 0), shape=(8, 8))
    return b.op("Add", t, source, raw=host, raw_offset=(shift, 0), name="e")


def row_sums(b, t):
    return b.op("tile.Reduce", t, kind="ReduceSum", axes=(1,), address=512)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda b, t: b.op("Cast", t, to="float64", address=0, name="e"), None),
        (lambda b, t: b.op("Add", t, row_sums(b, t), address=512, name="e"), None),
        (lambda b, t: b.op("Neg", b.op("tile.Strided", t, shape=(8, 8), strides=(1, 8)), address=0, name="e"), None),
        (lambda b, t: shifted_in_one_tensor(b, t, 1), None),
        (lambda b, t: shifted_in_one_tensor(b, t, 0), lambda x: x + 1),
        (lambda b, t: shifted_in_one_tensor(b, t, 8), lambda x: x + 1),
        (lambda b, t: b.op("Cast", t, to="float16", address=0), lambda x: x),
        (lambda b, t: b.op("Add", t, row_sums(b, t), address=0), lambda x: x + x.sum(1, keepdims=True)),
        (lambda b, t: b.op("tile.Reduce", t, kind="ReduceMax", axes=(1,), address=0), lambda x: x.max(1)[:, None]),
    ],
)
def test_an_op_in_place_may_not_overwrite_what_it_has_yet_to_read(make, expected, wide):
    b, x = started((8, 8))
    graph = b.build(store(b, make(b, load(b, x, address=0))))
    if expected:
        np.testing.assert_allclose(result(graph, wide=wide), expected(feeds_for(graph)["x"]), atol=2e-3)
    else:
        with pytest.raises(npulab.ExecutionError, match=r"node 'e': it writes .* that it has yet to read"):
            result(graph, wide=wide)


def test_a_lone_kernel_needs_no_plan_for_memory_mode():
    graph = scaled_rows()
    np.testing.assert_array_equal(result(graph, mode="memory"), feeds_for(graph)["x"] * np.arange(24, dtype=np.float32))


def test_hardware_faults_hold_a_kernel_to_the_chip_that_was_asked_for():
    b, x = started((16, 16))
    graph = b.build(store(b, product(b, load(b, x, "l1"), load(b, x, "l1"))))
    assert npulab.hardware_faults(graph, "910b2") == []
    (fault,) = npulab.hardware_faults(graph, "310p")
    assert "'out': 310p has no path from l0c to gm" in fault


def test_only_a_valid_zero_divisor_is_an_error():
    b, x = started((5,), dtype="int32")
    graph = b.build(store(b, b.op("Div", 60, load(b, x, shape=(8,), valid="tail"), name="share"), (5,)))
    assert npulab.run(graph, {"x": np.arange(1, 6, dtype=np.int32)})["out"].tolist() == [60, 30, 20, 15, 12]
    with pytest.raises(npulab.ExecutionError, match="'kernel': Div node 'share': integer division by zero"):
        npulab.run(graph, {"x": np.arange(5, dtype=np.int32)})


def test_a_kernel_in_a_larger_graph():
    b, x = started((8,))
    doubled = store(b, b.op("Add", load(b, x), load(b, b.constant(np.arange(8, dtype=np.float32)))))
    outer = npulab.GraphBuilder(level="tile")
    graph = outer.build(outer.op("Neg", b.call(outer, outer.input("v", "float32", (8,)), outputs=[doubled])))
    np.testing.assert_array_equal(result(graph), -(feeds_for(graph)["v"] + np.arange(8, dtype=np.float32)))
    with pytest.raises(npulab.InputError, match='optimize it with to="tile"'):
        result(graph, mode="memory")


def test_what_cannot_run_says_why():
    with pytest.raises(npulab.UnsupportedError, match="tiled kernels in jit mode"):
        result(scaled_rows(), mode="jit")
    b = npulab.GraphBuilder(level="tile")
    with pytest.raises(npulab.ExecutionError, match=r"build the graph with npulab\.TileBuilder"):
        result(b.build(load(b, b.input("x", "float32", (4,)))))
