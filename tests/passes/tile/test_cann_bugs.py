"""Wrong-result bugs that were fixed in CANN's passes, each rebuilt beside the right version.

The bugs are known from commit messages and diffs in hicann/ge and hicann/pypto; each test names its commit.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from tile_graphs import SMALL, Becomes, body_of, edited, load, move, ops, product, started, store

import npulab
from npulab.ir import dims
from npulab.ir.analysis.inference import map_values
from npulab.ir.core.marks import OFFSET
from npulab.passes import Context, EquivalenceError, Pass, PostcheckError
from npulab.passes.device import PlanMemory
from npulab.passes.tile import CommonOperationEliminate, TileKernels
from npulab.passes.tile.placement import map_tiles


def accepted(graph, right, chip="910b2"):
    result = npulab.optimize(graph, [right], chip=chip)
    (step,) = result.steps
    assert step.verdict.status == "equivalent"
    return result.graph


def differs(graph, wrong, inner, node="kernel", chip="910b2"):
    with pytest.raises(EquivalenceError) as caught:
        npulab.optimize(graph, [wrong], chip=chip)
    verdict = caught.value.verdict
    assert (caught.value.pass_name, verdict.status) == (wrong.name, "different")
    assert (verdict.location.node, verdict.location.inner) == (node, inner)
    return verdict


def refused(graph, wrong, message, chip="910b2"):
    with pytest.raises(PostcheckError, match=message) as caught:
        npulab.optimize(graph, [wrong], chip=chip)
    assert caught.value.pass_name == wrong.name


def unverified(b, *outputs):
    """What a wrong pass would hand back: placed where that can be done, and not yet verified."""
    try:
        return b.build(*outputs)
    except npulab.GraphError:
        graph = b.build(*outputs, verify=False)
    spaced = {value.name: 4096 * index for index, value in enumerate(body_of(graph).values.values())}
    return edited(
        graph,
        "kernel",
        body=map_tiles(body_of(graph), lambda v: replace(v, marks={"address": spaced[v.name] % 2**16, **v.marks})),
    )


def tiled_matmul(*shapes):
    b = npulab.GraphBuilder()
    graph = b.build(
        b.op("MatMul", *(b.input(name, "float32", shape) for name, shape in zip("xy", shapes)), name="kernel")
    )
    return graph, TileKernels().run(graph, Context(SMALL))


def attrs_of(graph, name):
    return next(node.attrs for node in body_of(graph).walk() if node.name == name)


def test_12_pad_lanes_of_an_integer_reduction_hold_an_infinity():
    """ge 066f9f9ee. The bits of -inf are the int32 -8,388,608, which wins only against huge negative numbers."""

    def row_maximum(padding=None):
        b, x = started((4, 5), dtype="int32")
        tile = load(b, x, shape=(4, 8), valid="tail")
        tile = tile if padding is None else b.op("tile.FillPad", tile, padding)
        return b.build(store(b, b.op("tile.Reduce", tile, kind="ReduceMax", axes=(1,), name="maximum")))

    accepted(row_maximum(), Becomes(row_maximum(np.int32(np.iinfo(np.int32).min))))
    verdict = differs(row_maximum(), Becomes(row_maximum(np.float32(-np.inf).view(np.int32))), "maximum")
    assert (verdict.counterexample["x"].max(axis=1) < -(2**23)).any()


def test_13_the_batch_offset_is_left_out():
    """ge d59cdafec."""
    graph, tiled = tiled_matmul((3, 19, 21), (3, 21, 17))
    accepted(graph, TileKernels(), SMALL)
    wrong = Becomes(edited(tiled, "b_l1", from_offset=(0, *attrs_of(tiled, "b_l1")["from_offset"][1:])))
    differs(graph, wrong, None, chip=SMALL)
    differs(tiled, wrong, "b_l1", chip=SMALL)


def assembled(b, memory, *pieces):
    whole = b.op("tile.Alloc", dtype="float32", shape=(8 * len(pieces), 16), memory=memory)
    for index, piece in enumerate(pieces):
        whole = b.op("tile.Assemble", whole, piece, to_offset=(8 * index, 0))
    return whole


def test_14_tensors_that_share_one_of_their_producers_are_merged():
    """pypto a992ee608."""

    class HashesOneProducer(CommonOperationEliminate):
        def key(self, producers, tensor):
            return super().key(producers[-1:], tensor)

    b, x, y, z = started(*[(8, 16)] * 3)
    first, second, third = (assembled(b, "ub", piece, z) for piece in (x, y, x))
    graph = b.build(store(b, b.op("Mul", b.op("Sub", first, second, name="difference"), third)))
    assert len(ops(accepted(graph, CommonOperationEliminate()), "tile.Assemble")) == 4
    differs(graph, HashesOneProducer(), "difference")


def test_15_a_tensor_in_ub_is_merged_with_one_in_l1():
    """pypto 24b11f941."""

    class ForgetsTheMemory(CommonOperationEliminate):
        def key(self, producers, tensor):
            return frozenset(producers[1:]), tensor.dtype, tensor.shape

    b, x, y = started((8, 16), (8, 16))
    for_cube, for_vector = assembled(b, "l1", x, y), assembled(b, "ub", x, y)
    graph = b.build(store(b, product(b, for_cube, for_cube)), store(b, b.op("Exp", for_vector, name="exp")))
    assert accepted(graph, CommonOperationEliminate()) is graph
    refused(graph, ForgetsTheMemory(), "Exp node 'exp': it needs .* in ub, not in l1")


def test_16_equal_fills_that_are_assembled_in_place_are_merged():
    """pypto 72fe6828b and 319a26c62."""

    def padded(merged=False, in_place=1):
        b, x = started((8,))
        whole = b.op("tile.Alloc", dtype="float32", shape=(24,), memory="ub", name="padded")
        places = [{"raw": whole, "raw_offset": (offset,)} if in_place else {} for offset in (0, 16)]
        head = b.op("tile.Fill", np.float32(0), shape=(8,), **places[0])
        tail = head if merged else b.op("tile.Fill", np.float32(0), shape=(8,), **places[1])
        whole = b.op("tile.Assemble", whole, head, to_offset=(0,), in_place=in_place)
        whole = b.op("tile.Assemble", whole, x, to_offset=(8,))
        whole = b.op("tile.Assemble", whole, tail, to_offset=(16,), in_place=in_place, name="tail")
        return unverified(b, store(b, whole))

    copying = padded(in_place=0)
    assert accepted(copying, CommonOperationEliminate()) is copying
    graph = accepted(copying, Becomes(padded()))
    assert accepted(graph, CommonOperationEliminate()) is graph
    refused(graph, Becomes(padded(merged=True)), r"'tail': it copies nothing, so \[16\] of 'padded' goes unwritten")


@dataclass(frozen=True)
class ReplaceTensor(Pass):
    """Makes a tile inside the tensor that it is assembled into. The right pass copies it to any further one."""

    inserts_copies: bool

    def run(self, graph, context):
        body = body_of(graph)
        homes, nodes = {}, []
        for node in body.nodes:
            if node.op == "tile.Assemble":
                home = {"raw": node.inputs[0].name, "raw_offset": node.attrs["to_offset"]}
                is_first = homes.setdefault(node.inputs[1].name, home) is home
                node = replace(node, attrs=node.attrs | {"in_place": int(is_first or not self.inserts_copies)})
            nodes.append(node)
        body = map_values(replace(body, nodes=tuple(nodes)), lambda v: replace(v, marks=homes.get(v.name, v.marks)))
        return edited(graph, "kernel", body=body)


def test_17_a_tile_with_several_destinations_is_aliased_into_one():
    """pypto de0255faf."""
    b, x = started((16,))
    empty = [b.op("tile.Alloc", dtype="float32", shape=(16,), memory="ub", name=name) for name in ("one", "other")]
    tile = b.op("Exp", load(b, x))
    graph = b.build(
        *(store(b, b.op("tile.Assemble", each, tile, to_offset=(0,), name=f"to_{each.name}")) for each in empty)
    )
    accepted(graph, ReplaceTensor(inserts_copies=True))
    refused(graph, ReplaceTensor(inserts_copies=False), "'to_other': it copies nothing.* its tile lies at .* of 'one'")


def test_18_a_reader_keeps_its_offset_when_its_tensor_moves():
    """pypto 3f3b04bae."""

    def joined(offset=None):
        b, x, y = started((8, 16), (8, 16))
        whole = store(b, load(b, x), (16, 16))
        tile = b.op("Neg", load(b, y))
        if offset is None:
            source = store(b, tile, name="part")
            whole = b.op("tile.Assemble", whole, source, to_offset=(8, 0), name="whole")
        else:
            source = whole = b.op("tile.CopyOut", whole, tile, to_offset=(8, 0), name="whole")
        again = load(b, source, from_offset=(offset or 0, 0), shape=(8, 16), name="reader")
        return b.build(whole=whole, absolute=store(b, b.op("Abs", again)))

    accepted(joined(), Becomes(joined(offset=8)))
    differs(joined(), Becomes(joined(offset=0)), "reader")


def test_19_a_reshape_is_aliased_although_the_pitch_differs():
    """pypto c0eb9b979."""

    def flattened(columns, aliased):
        b, x = started((8, 16))
        window = {"from_offset": (2, 0), "shape": (4, columns)}
        tile = b.op("tile.View", load(b, x, name="wide"), **window) if aliased else load(b, x, **window)
        return unverified(b, store(b, b.op("tile.Reshape", tile, shape=(4 * columns,), name="flat")))

    accepted(flattened(16, False), Becomes(flattened(16, True)))
    refused(flattened(8, False), Becomes(flattened(8, True)), "'flat': its window .* is not contiguous in 'wide'")


def test_20_one_of_several_parallel_assembles_is_removed():
    """pypto 8724e9e1e. An Assemble is redundant only where it is the one that writes its tensor."""

    def variance(pieces, removed=None):
        b, x = started((4, 16))
        means = b.op("tile.Alloc", dtype="float32", shape=(4, 1), memory="ub", name="means")
        for index in range(pieces):
            rows = load(b, x, from_offset=(4 // pieces * index, 0), shape=(4 // pieces, 16))
            mean = b.op("tile.Reduce", b.op("Mul", rows, rows), kind="ReduceMean", axes=(1,))
            if index != removed:
                means = b.op("tile.Assemble", means, mean, to_offset=(4 // pieces * index, 0))
        return unverified(
            b, store(b, b.op("tile.Reshape", mean if pieces == 1 and removed == 0 else means, shape=(4,)))
        )

    accepted(variance(1), Becomes(variance(1, removed=0)))
    refused(variance(2), Becomes(variance(2, removed=1)), r"'means' has a hole at \[2, 0\]")


def test_21_a_valid_shape_comes_from_the_wrong_offset():
    """pypto a98b7590a and 167e6577a: the offset counts from before the reshape, so later rows lose their tails."""

    def row_products(offset_of):
        b, x = started((39,))
        rows = b.op("tile.Reshape", x, shape=(3, 13))

        def row(i, y):
            def piece(j, total):
                valid = "tail" if offset_of is None else (1, dims.maximum(dims.minimum(8, 13 - offset_of(i, j)), 1))
                tile = load(b, rows, from_offset=(i, 8 * j), shape=(1, 8), valid=valid, name="piece")
                return b.op("tile.Accumulate", total, tile, kind="ReduceProd", axes=(1,), accumulate=j)

            total = b.loop(2, piece, b.op("tile.Alloc", dtype="float32", shape=(1, 1), memory="ub"))
            return b.op("tile.CopyOut", y, total, to_offset=(i, 0))

        return b.build(y=b.loop(3, row, b.op("tile.Alloc", dtype="float32", shape=(3, 1))))

    accepted(row_products(None), Becomes(row_products(lambda i, j: 8 * j)))
    differs(row_products(None), Becomes(row_products(lambda i, j: 13 * i + 8 * j)), "piece")


@dataclass(frozen=True)
class DeriveOffsets(Pass):
    """Writes the offsets of the stores anew. The wrong pass takes their static part, which is 0."""

    keeps_symbols: bool

    def run(self, graph, context):
        indices = {"t": dims.symbol("t") if self.keeps_symbols else 0}
        return edited(
            graph, "store", to_offset=[dims.substitute(each, indices) for each in attrs_of(graph, "store")["to_offset"]]
        )


def test_22_a_symbolic_offset_collapses_to_zero():
    """pypto a438ea872."""
    _, tiled = tiled_matmul((64, 16), (16, 64))
    accepted(tiled, DeriveOffsets(keeps_symbols=True), SMALL)
    message = r"'store' \(at t = 0.*\) and tile.CopyOut node 'store' \(at t = 1.*\) overlap at \[0, 0, 0\]"
    refused(tiled, DeriveOffsets(keeps_symbols=False), message, SMALL)


def test_23_a_partly_valid_product_goes_straight_to_l1():
    """pypto 7318509b7. The next product runs over whole blocks, so it needs zeros in the padding."""

    def chain(columns, direct):
        b, x, y, z = started((16, 16), (16, columns), (columns, 16))
        right = load(b, y, "l1", shape=(16, 16), valid="tail")
        first = product(b, load(b, x, "l1"), right, valid=(16, columns), name="first")

        def zero_padded(tensor, name):
            tile = load(b, tensor, "l1", shape=(16, 16), valid="tail", name=f"{name}_in")
            return b.op("tile.FillPad", tile, np.float32(0), name=name)

        right = zero_padded(z, "right")
        if direct:
            left = move(b, first, "l1", name="left")
        else:
            left = zero_padded(store(b, first, (16, columns), "workspace"), "left")
        return b.build(store(b, product(b, left, right, name="second")))

    accepted(chain(16, False), Becomes(chain(16, True)))
    differs(chain(13, False), Becomes(chain(13, True)), "left")


def test_24_the_readers_of_an_alias_are_missing_from_liveness():
    """pypto 1dedccf5f."""

    class ForgetsAliases(PlanMemory):
        def run(self, graph, context):
            planned = super().run(graph, context)
            # Nothing reads `first` itself after the Reshape, so its bytes seem free.
            reused = {"second": planned.values["first"].marks}
            return map_values(planned, lambda value: replace(value, marks=reused.get(value.name, value.marks)))

    b = npulab.GraphBuilder()
    x, y = b.input("x", "float32", (16, 32)), b.input("y", "float32", (32, 32))
    alias = b.op("Reshape", b.op("MatMul", x, y, name="first"), [32, 16], name="alias")
    second = b.op("MatMul", b.op("Neg", x), y, name="second")
    graph = TileKernels().run(b.build(b.op("MatMul", alias, second, name="last")), Context())
    assert OFFSET in accepted(graph, PlanMemory()).values["alias"].marks
    assert "'second'" in str(differs(graph, ForgetsAliases(), None, node="last"))


def test_25_a_tile_is_put_in_a_gap_that_is_too_small():
    """pypto 0989f0b52."""

    def two_products(neighbour, address=None):
        b, x, y = started((16, 16), (32, 16))
        small, large = load(b, x, "l1"), load(b, y, "l1")
        kept = move(b, small, "l0a", address=neighbour, name="neighbour")
        right, outputs = move(b, small, "l0b"), []
        for left in (move(b, large, "l0a", name="newcomer", **({} if address is None else {"address": address})), kept):
            result = b.op("tile.Alloc", dtype="float32", shape=left.shape, memory="l0c")
            outputs.append(store(b, b.op("tile.MatMul", result, left, right, name=f"multiply_{left.name}")))
        return unverified(b, *outputs)

    accepted(two_products(2048, 4096), Becomes(two_products(2048)))  # the gap at the head is just large enough
    accepted(two_products(1024, 4096), Becomes(two_products(1024)))
    verdict = differs(two_products(1024), Becomes(two_products(1024, address=0)), "multiply_neighbour")
    assert "'neighbour', at bytes 1,024 to 2,048 of l0a, has been overwritten by 'newcomer'" in str(verdict)
    refused(
        two_products(62 * 1024), Becomes(two_products(62 * 1024, address=63 * 1024)), "'newcomer' ends 1,024 bytes past"
    )
