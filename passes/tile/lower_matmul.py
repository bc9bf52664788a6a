"""A matmul as tiles: the loop nest that `MatmulTiling` describes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npulab.hw_model import KernelCost, Matmul, MatmulTiling
from npulab.hw_model.templates.work import CUBE_ROWS
from npulab.ir import Node, Trait, Value, dims, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.layout import plain_type
from npulab.ir.dims import Known
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.tile_program.ops import accumulator_dtype
from npulab.passes.rewrite import Replacement, Rewriter
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.lowerings import lowers
from npulab.passes.tile.nest import ONE, Cut, NotTiled, Slots, extent, shape_of, tile_count, unravel

_TRANSPOSED = (0, 2, 1)


def _split_addend(node: Node, rw: Rewriter) -> Replacement:
    """The cube adds one row to all, so any other addend of a Gemm gets a vector kernel of its own."""
    if node.op != "Gemm" or len(node.operands) < 3 or node.output.dtype not in dtypes.REALS:
        return None
    *factors, addend = node.operands
    types = [plain_type(value.type) for value in (addend, node.output)]
    if not all(each.is_static and each.size for each in types) or types[0].static_shape[:-1] in ((), (1,)):
        return None
    product = rw.add("Gemm", factors, node.attrs, name=f"{node.name}_product").output
    if node.attrs["beta"] == 0:
        return product
    rows, columns = types[1].static_shape
    k = KernelBuilder(f"{node.name}_add", rows=rows, columns=columns)
    left, right = (k.load(k.data(name, addend.dtype, each.static_shape)) for name, each in zip("pc", types[::-1]))
    right = right if node.attrs["beta"] == 1 else k.op("Mul", right, node.attrs["beta"])
    k.output(k.store(k.op("Add", left, right)))
    return k.call(rw, product, addend)  # type: ignore[no-any-return]


@lowers(Matmul, takes=partial(has_trait, traits=Trait.MATMUL), prepare=_split_addend)
def lower_matmul(b: TileBuilder, node: Node, cost: KernelCost) -> list[Value]:
    return [_Lowering(b, node, cost).output()]


class _Lowering:
    def __init__(self, b: TileBuilder, node: Node, cost: KernelCost) -> None:
        assert isinstance(cost.work, Matmul) and isinstance(cost.tiling, MatmulTiling)
        self.b, self.slots, self.work, self.tiling, self.result = b, Slots(b, cost), cost.work, cost.tiling, node.output
        work, (left, right, *rest) = self.work, node.operands
        self.scaling = {name: node.attrs.get(name, 1) for name in ("alpha", "beta")}
        if len(rest) != work.bias or node.op not in ("MatMul", "Gemm", "MatMulInteger") or left.dtype != right.dtype:
            raise NotTiled("the cube takes two matrices of one dtype and a bias, and nothing else")
        if left.dtype in dtypes.INTEGERS and any(factor != 1 for factor in self.scaling.values()):
            raise NotTiled("the cube does not scale integers")
        self.batches = [value.type.static_shape[:-2] if work.batch > 1 else () for value in (left, right)]
        self.left = self._matrices(left, work.m, work.k, work.transpose_a)
        self.right = self._matrices(right, work.k, work.n, work.transpose_b)
        self.bias = rest and b.op(
            "tile.Strided", rest[0], shape=(1, 1, work.n), strides=(0, 0, int(rest[0].type.size > 1)), name="bias_row"
        )
        self.tiles = tile_count(work.m, self.tiling.m), tile_count(work.n, self.tiling.n)
        self.steps = tile_count(work.k, self.tiling.k_l1)
        self.sum_dtype = accumulator_dtype(left.dtype)

    def _matrices(self, value: Value, rows: int, columns: int, transposed: bool) -> Value:
        shape = (value.type.size // (rows * columns), *((columns, rows) if transposed else (rows, columns)))
        return self.b.add("tile.Reshape", [value], {"shape": shape}, name=f"{value.name}_3d").output

    def output(self) -> Value:
        b, work, t = self.b, self.work, self.tiling
        cores, is_split = t.cores or 1, t.split_k > 1
        result = b.op("tile.Alloc", dtype=self.result.dtype, shape=(work.batch, work.m, work.n), name="result")
        shape = work.batch * t.split_k, work.m, work.n
        sums = b.op("tile.Alloc", dtype=self.sum_dtype, shape=shape, name="pieces") if is_split else result
        grid = work.batch, *map(tile_count, self.tiles, (t.keep_b, t.keep_a)), t.split_k
        sums = b.loop(math.prod(grid), lambda i, sums: self._run(sums, *unravel(i, grid)), sums, cores=cores, index="t")
        if is_split:
            bands = work.batch, tile_count(work.m, CUBE_ROWS), self.tiles[1]
            result = b.loop(
                math.prod(bands), lambda i, y: self._added(y, sums, *unravel(i, bands)), result, cores=cores, index="j"
            )
        return b.add("tile.Reshape", [result if is_split else sums], {"shape": self.result.shape}, name="output").output

    def _cuts(self, row: Known, column: Known) -> tuple[Cut, Cut]:
        return Cut.tile(row, self.tiling.m, self.work.m), Cut.tile(column, self.tiling.n, self.work.n)

    def _load(self, slot: str, batch: Known, across: Cut, depth: Cut) -> Value:
        """A window of A or B, with its rows first however it is stored."""
        is_left = slot == "a_l1"
        source = _source_batch(batch, self.batches[not is_left], self.batches)
        cuts = [Cut.at(source), across, depth] if is_left else [Cut.at(source), depth, across]
        tensor, transposed = (self.left, self.work.transpose_a) if is_left else (self.right, self.work.transpose_b)
        if transposed:
            return self.slots.load(slot, tensor, [cuts[axis] for axis in _TRANSPOSED], perm=_TRANSPOSED)
        return self.slots.load(slot, tensor, cuts)

    def _run(self, sums: Value, batch: Known, row: Known, column: Known, piece: Known) -> Any:
        """One tile, or those that share a window which stays in L1."""
        t = self.tiling
        if t.keep_a == t.keep_b == 1:
            return self._tile(sums, batch, row, column, piece, {})
        axis, slot, length = (1, "a_l1", t.keep_a) if t.keep_a > 1 else (0, "b_l1", t.keep_b)
        depth = Cut(0, self.steps * t.k_l1, self.work.k)
        kept = {slot: self._load(slot, batch, self._cuts(row, column)[1 - axis], depth)}
        first = (row, column)[axis] * length

        def tile(i: Known, sums: Value) -> Value:
            return self._tile(sums, batch, *((row, first + i) if axis else (first + i, column)), piece, kept)

        return self.b.loop(extent(self.tiles[axis], length, first), tile, sums, index="u")

    def _tile(
        self, sums: Value, batch: Known, row: Known, column: Known, piece: Known, kept: dict[str, Value]
    ) -> Value:
        b, slots, t, k = self.b, self.slots, self.tiling, self.work.k
        rows, columns = self._cuts(row, column)
        biased = columns._replace(valid=columns.valid * dims.maximum(1 - piece, 0))  # only the first piece adds it
        bias = slots.load("bias", self.bias, [ONE, ONE, biased]) if self.bias else None
        run = tile_count(self.steps, t.split_k)

        def l1_step(outer: Known, c: Value) -> Any:
            depth = Cut.tile(piece * run + outer, t.k_l1, k)
            a_l1 = kept.get("a_l1") or self._load("a_l1", batch, rows, depth)
            b_l1 = kept.get("b_l1") or self._load("b_l1", batch, columns, depth)

            def l0_step(inner: Known, c: Value) -> Value:
                start = depth.start + inner * t.k_l0
                part = Cut(start, t.k_l0, extent(k, t.k_l0, start))
                in_a, in_b = (part if x in kept else part._replace(start=inner * t.k_l0) for x in ("a_l1", "b_l1"))
                a_l0 = slots.move("a_l0", a_l1, [ONE, rows.local, in_a])
                b_l0 = slots.move("b_l0", b_l1, [ONE, in_b, columns.local])
                attrs = {"accumulate": outer + inner, **self.scaling}
                return b.add("tile.MatMul", [c, a_l0, b_l0, bias], attrs, name="multiply").output

            return b.loop(dims.ceildiv(depth.valid, t.k_l0), l0_step, c, index="k0")

        cuts: Sequence[Cut] = Cut.at(batch * t.split_k + piece), rows, columns
        c = slots.op("c", "tile.Alloc", dtype=self.sum_dtype, **shape_of(cuts))
        c = b.loop(extent(self.steps, run, piece * run), l1_step, c, index="k1")
        return slots.store(sums, slots.drained(c, cuts, sums.dtype), cuts)

    def _added(self, result: Value, pieces: Value, batch: Known, band: Known, column: Known) -> Value:
        """Some rows of one tile, from the sums of its pieces."""
        slots, count = self.slots, self.tiling.split_k
        cuts = Cut.tile(band, CUBE_ROWS, self.work.m), Cut.tile(column, self.tiling.n, self.work.n)

        def add(piece: Known, total: Value) -> Value:
            return slots.join("Add", total, slots.load("piece", pieces, [Cut.at(batch * count + 1 + piece), *cuts]))

        total = self.b.loop(count - 1, add, slots.load("sum", pieces, [Cut.at(batch * count), *cuts]), index="p")
        if total.dtype != result.dtype:
            total = slots.op("piece", "Cast", total, to=result.dtype)
        return slots.store(result, total, [Cut.at(batch), *cuts])


def _source_batch(batch: Known, own: tuple[int, ...], batches: list[tuple[int, ...]]) -> Known:
    """Which of an operand's matrices a matrix of the result is made from."""
    whole = np.broadcast_shapes(*batches)
    if math.prod(own) == math.prod(whole):
        return batch
    positions = unravel(batch, whole)[len(whole) - len(own) :]
    return sum(position * math.prod(own[axis + 1 :]) for axis, position in enumerate(positions) if own[axis] > 1)
