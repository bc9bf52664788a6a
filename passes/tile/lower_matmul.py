"""A matmul as tiles: the loop nest that `MatmulTiling` describes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npulab.hw_model import KernelCost, Matmul, MatmulTiling
from npulab.ir import Node, Value, dims
from npulab.ir.core import dtypes
from npulab.ir.dims import Known
from npulab.ir.tile_program.ops import accumulator_dtype
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.nest import NotTiled, extent, slot_places, tile_count, unravel

_TRANSPOSED = (0, 2, 1)


def lower_matmul(b: TileBuilder, node: Node, cost: KernelCost) -> list[Value]:
    """Build the body for a node whose operands are the builder's inputs."""
    work, tiling, places = cost.work, cost.tiling, slot_places(cost)
    assert isinstance(work, Matmul) and isinstance(tiling, MatmulTiling)
    left, right, *rest = node.operands
    scaling = {name: node.attrs.get(name, 1) for name in ("alpha", "beta")}
    if len(rest) != work.bias or node.op not in ("MatMul", "Gemm", "MatMulInteger") or left.dtype != right.dtype:
        raise NotTiled("the cube takes two matrices of one dtype and a bias, and nothing else")
    if left.dtype in dtypes.INTEGERS and any(factor != 1 for factor in scaling.values()):
        raise NotTiled("the cube does not scale integers")
    m, n, k = tiling.m, tiling.n, work.k
    grid = work.batch, tile_count(work.m, m), tile_count(work.n, n)
    batches = [value.type.static_shape[:-2] if work.batch > 1 else () for value in (left, right)]

    def matrices(value: Value, rows: int, columns: int, transposed: bool) -> Value:
        shape = (columns, rows) if transposed else (rows, columns)
        return b.op("tile.Reshape", value, shape=(value.type.size // (rows * columns), *shape), name=f"{value.name}_3d")  # type: ignore[no-any-return]

    def copy(op: str, x: Value, slot: str, memory: str, window: list[Any], transposed: bool = False) -> Value:
        offset, shape, valid = zip(*(window[axis] for axis in (_TRANSPOSED if transposed else range(3))))
        attrs = {"from_offset": offset, "shape": shape, "valid": valid, "perm": _TRANSPOSED if transposed else None}
        return b.add(op, [x], {**attrs, "memory": memory, **places[slot]}, name=slot).output

    a_all, b_all = matrices(left, work.m, k, work.transpose_a), matrices(right, k, work.n, work.transpose_b)
    bias_row = rest and b.op(
        "tile.Strided", rest[0], shape=(1, 1, work.n), strides=(0, 0, int(rest[0].type.size > 1)), name="bias_row"
    )

    def output_tile(index: Known, result: Value) -> Value:
        batch, row, column = unravel(index, grid)
        # Along an axis, a window is its offset, its size and how much of that is valid.
        rows, columns = (row * m, m, extent(work.m, m, row * m)), (column * n, n, extent(work.n, n, column * n))
        one, (a_batch, b_batch) = (0, 1, 1), ((_source_batch(batch, own, batches), 1, 1) for own in batches)
        bias = copy("tile.CopyIn", bias_row, "bias", "l1", [one, one, columns]) if bias_row else None
        whole: dict[str, Any] = {"shape": (1, m, n), "valid": (1, rows[2], columns[2])}

        def l1_step(outer: Known, c: Value) -> Value:
            start = outer * tiling.k_l1
            depth = start, tiling.k_l1, extent(k, tiling.k_l1, start)
            a_l1 = copy("tile.CopyIn", a_all, "a_l1", "l1", [a_batch, rows, depth], work.transpose_a)
            b_l1 = copy("tile.CopyIn", b_all, "b_l1", "l1", [b_batch, depth, columns], work.transpose_b)

            def l0_step(inner: Known, c: Value) -> Value:
                part = inner * tiling.k_l0, tiling.k_l0, extent(k, tiling.k_l0, start + inner * tiling.k_l0)
                a_l0 = copy("tile.Move", a_l1, "a_l0", "l0a", [one, (0, *rows[1:]), part])
                b_l0 = copy("tile.Move", b_l1, "b_l0", "l0b", [one, part, (0, *columns[1:])])
                return b.add(
                    "tile.MatMul", [c, a_l0, b_l0, bias], {"accumulate": outer + inner, **scaling}, name="multiply"
                ).output

            return b.loop(dims.ceildiv(depth[2], tiling.k_l0), l0_step, c, index="k0")  # type: ignore[no-any-return]

        c = b.op("tile.Alloc", dtype=accumulator_dtype(left.dtype), memory="l0c", name="c", **whole, **places["c"])
        c = b.loop(tile_count(k, tiling.k_l1), l1_step, c, index="k1")
        if "c_ub" in places:
            way_out = {"from_offset": (0, 0, 0), "memory": "ub", "dtype": result.dtype, **whole, **places["c_ub"]}
            c = b.add("tile.Move", [c], way_out, name="c_ub").output
        return b.add("tile.CopyOut", [result, c], {"to_offset": (batch, rows[0], columns[0])}, name="store").output

    result = b.op("tile.Alloc", dtype=node.output.dtype, shape=(work.batch, work.m, work.n), name="result")
    result = b.loop(math.prod(grid), output_tile, result, cores=tiling.cores or 1, index="t")
    return [b.op("tile.Reshape", result, shape=node.output.shape, name="output")]


def _source_batch(batch: Known, own: tuple[int, ...], batches: list[tuple[int, ...]]) -> Known:
    """Which of an operand's matrices a matrix of the result is made from."""
    whole = np.broadcast_shapes(*batches)
    if math.prod(own) == math.prod(whole):
        return batch
    positions = unravel(batch, whole)[len(whole) - len(own) :]
    return sum(position * math.prod(own[axis + 1 :]) for axis, position in enumerate(positions) if own[axis] > 1)
