"""A fused kernel as tiles: the loop nest that `VectorTiling` describes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.hw_model import KernelCost, VectorKernel, VectorTiling
from npulab.hw_model.workloads.fused import fused_work, reduced_axes, sum_dtype
from npulab.ir import Node, Value
from npulab.ir.core import dtypes
from npulab.ir.dims import Known
from npulab.ir.loop_nest.nest import BROADCAST, ELEMENTWISE, FUSED, LOAD, OUTPUT, REDUCTIONS, SCALAR, STORE, LoopNest
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.lowerings import lowers
from npulab.passes.tile.nest import NotTiled, extent, slot_places, tile_count, unravel


@lowers(VectorKernel, takes=lambda node: node.op == FUSED)
def lower_fused(b: TileBuilder, node: Node, cost: KernelCost) -> list[Value]:
    """Build the body for a node whose operands are the builder's inputs."""
    return _Lowering(b, node, cost).outputs()


@dataclass(frozen=True)
class _Position:
    """One tile of the loop nest, and the tensors that have been made for it, by their names in the fused kernel."""

    offset: tuple[Known, ...]
    made: dict[str, Value]


class _Lowering:
    def __init__(self, b: TileBuilder, node: Node, cost: KernelCost) -> None:
        assert isinstance(cost.tiling, VectorTiling)
        self.b, self.nest, self.tile, self.cores = b, LoopNest.of(node), cost.tiling.tile, cost.tiling.cores or 1
        self.plan, self.places = fused_work(self.nest), slot_places(cost)
        self.sizes, self.reduced = self.plan.work.shape, self.plan.work.reduced
        self.data = {inner.name: outer for inner, outer in zip(self.nest.body.inputs, node.operands)}
        self.counts = list(map(tile_count, self.sizes, self.tile))
        self._require_plain()

    def _require_plain(self) -> None:
        nest = self.nest
        if not nest.is_regular:
            raise NotTiled("a tensor spans only part of an axis")
        for node in (node for node in nest.body.nodes if node.op != OUTPUT):
            view = nest.view(node.output)
            if node.op not in (LOAD, STORE) and not view.is_nested:
                raise NotTiled(f"elements of {node.name!r} share an address")
            if reduced_axes(nest, node) not in ((), self.reduced):
                raise NotTiled("its reductions differ in their axes")
            skipped = [axis for axis, spanned in enumerate(self._spans(node.output)) if self.counts[axis] > 1 > spanned]
            is_short = set(self.reduced).isdisjoint(np.flatnonzero(self._spans(node.output)))
            if node.op == STORE and set(skipped) - set(self.reduced if is_short else ()):
                raise NotTiled(f"several tiles would write the same elements of {node.name!r}")
        for output in (node for node in nest.body.nodes if node.op == OUTPUT):
            store = nest.body.producers[output.operands[0].name]
            view = nest.view(store.output)
            is_alone = len(output.operands) == len(nest.body.consumers[store.output.name]) == 1
            if not (is_alone and view.is_dense and view.size == output.output.type.size):
                raise NotTiled(f"{output.name!r} is not written by one dense Store")

    def outputs(self) -> list[Value]:
        b, body = self.b, self.nest.body
        made = {}
        for node in body.nodes:
            if node.op == LOAD:
                view, data = self.nest.view(node.output), self.data[node.operands[0].name]
                shape, strides = view.repeats or (1,), view.strides or (0,)
                layout = {"shape": shape, "strides": strides, "start": node.attrs["offset"]}
                made[f"{node.output.name} in gm"] = b.op("tile.Strided", data, name=f"{node.name}_gm", **layout)
            elif node.op == STORE:
                repeats = self.nest.view(node.output).repeats or (1,)
                shape = tuple(repeats[axis] for axis in self._stored_order(node))
                made[node.output.name] = b.op(
                    "tile.Alloc", dtype=node.output.dtype, shape=shape, name=f"{node.name}_gm"
                )
        stores = [node for node in body.nodes if node.op == STORE]
        rows = [1 if axis in self.reduced else count for axis, count in enumerate(self.counts)]
        self._loop(_Position((0,) * len(rows), made), rows, "t", self.cores, stores, self._row)
        return [
            b.op("tile.Reshape", made[body.producers[value.name].operands[0].name], shape=value.shape, name="output")
            for value in body.outputs
        ]

    def _loop(
        self, at: _Position, counts: Sequence[int], index: str, cores: int, carried: Sequence[Node], work: Any
    ) -> None:
        """Do `work(position, index)` on a grid of tiles. What the carried nodes make outlives the loop."""
        names = [node.output.name for node in carried]

        def body(position: Known, *versions: Value) -> list[Value]:
            offset = [
                start + place * step for start, place, step in zip(at.offset, unravel(position, counts), self.tile)
            ]
            inner = _Position(tuple(offset), at.made | dict(zip(names, versions)))
            work(inner, position)
            return [inner.made[name] for name in names]

        results = self.b.loop(math.prod(counts), body, *(at.made[name] for name in names), cores=cores, index=index)
        at.made.update(zip(names, [results] if len(names) == 1 else results))

    def _row(self, at: _Position, _: Known) -> None:
        pieces = [count if axis in self.reduced else 1 for axis, count in enumerate(self.counts)]
        if math.prod(pieces) == 1:
            return self._emit_all([node for node in self.nest.body.nodes if node.op != OUTPUT], at, None)
        for short, sweep in self.plan.rounds:
            self._emit_all(short, at, None)
            reductions = [node for node in sweep if reduced_axes(self.nest, node)]
            for node in reductions:
                at.made[node.output.name] = self._accumulator(node, at)
            if sweep:
                carried = [node for node in sweep if node.op == STORE] + reductions
                self._loop(
                    at, pieces, "piece", 1, carried, lambda inner, i, nodes=sweep: self._emit_all(nodes, inner, i)
                )
            for node in reductions:
                at.made[node.output.name] = self._finished(node, at.made[node.output.name])

    def _emit_all(self, nodes: Sequence[Node], at: _Position, piece: Known | None) -> None:
        for node in nodes:
            at.made[node.output.name] = self._emit(node, at, piece)

    def _emit(self, node: Node, at: _Position, piece: Known | None) -> Any:
        b, name = self.b, node.output.name
        if node.op == SCALAR:
            return b.constant(node.attrs["value"], node.output.dtype, name=name)
        if node.op == LOAD:
            window = {"from_offset": self._offset(node.output, at), **self._window(node.output, at)}
            return self._make(node, "tile.CopyIn", [at.made[f"{name} in gm"]], window)
        operands = [at.made[value.name] for value in node.operands]
        if node.op == BROADCAST:
            if operands[0].dtype != node.output.dtype:
                if operands[0].data is None:
                    raise NotTiled(f"{node.name!r} both broadcasts and converts")
                return b.constant(operands[0].data, node.output.dtype, name=name)
            return self._spread(operands[0], node.output, at)
        if node.op == STORE:
            return self._store(node, operands[0], at)
        if node.op in REDUCTIONS:
            return self._reduce(node, operands[0], at, piece)
        if node.op == "kernel.MaskedFill":
            operands = [operands[1], operands[2], operands[0]]
        return self._spread(self._make(node, ELEMENTWISE[node.op], operands, node.attrs), node.output, at)

    def _make(self, node: Node, op: str, operands: Sequence[Any], attrs: Any, slot: str | None = None) -> Value:
        place = self.places[slot or self.plan.slots[node.output.name]]
        return self.b.add(op, operands, {**attrs, **place}, name=node.name).output

    def _spread(self, tile: Value, value: Value, at: _Position) -> Value:
        """The tile with the shape that the value has in one tile. A scalar stays a scalar."""
        window = self._window(value, at)
        if tile.data is not None or tile.shape == window["shape"]:
            return tile
        return self.b.add("tile.Broadcast", [tile], window, name=value.name).output

    def _store(self, node: Node, tile: Value, at: _Position) -> Value:
        dtype = node.output.dtype
        if tile.data is not None:
            tile = self._make(node, "tile.Fill", [tile.data.astype(dtype)], self._window(node.output, at))
        elif self.plan.slots.get(node.operands[0].name) != self.plan.slots[node.output.name]:
            tile = self._spread(self._make(node, "Cast", [tile], {"to": dtype}), node.output, at)
        order, offset = self._stored_order(node), self._offset(node.output, at)
        attrs = {"to_offset": tuple(offset[axis] for axis in order), "perm": None if order == sorted(order) else order}
        return self.b.add("tile.CopyOut", [at.made[node.output.name], tile], attrs, name=node.name).output

    def _reduce(self, node: Node, tile: Value, at: _Position, piece: Known | None) -> Value:
        kind, axes = REDUCTIONS[node.op], reduced_axes(self.nest, node)
        if tile.data is not None:
            raise NotTiled(f"{node.name!r} reduces a scalar")
        if piece is None and node.output.name not in self.plan.sums:
            return self._make(node, "tile.Reduce", [tile], {"kind": kind, "axes": axes})
        so_far = self._accumulator(node, at) if piece is None else at.made[node.output.name]
        attrs = {"kind": "ReduceSum" if kind == "ReduceMean" else kind, "axes": axes, "accumulate": piece or 0}
        total = self.b.add("tile.Accumulate", [so_far, tile], attrs, name=node.name).output
        return self._finished(node, total) if piece is None else total

    def _accumulator(self, node: Node, at: _Position) -> Value:
        attrs = {"dtype": sum_dtype(node), "memory": "ub", **self._window(node.output, at)}
        return self._make(node, "tile.Alloc", [], attrs, self.plan.sums.get(node.output.name))

    def _finished(self, node: Node, total: Value) -> Value:
        if REDUCTIONS[node.op] == "ReduceMean":
            count = math.prod(self.sizes[axis] for axis in self.reduced)
            if total.dtype in dtypes.INTEGERS and count > dtypes.info(total.dtype).max:
                raise NotTiled(f"the divisor of {node.name!r} does not fit {total.dtype.name}")
            divisor = np.array(count).astype(total.dtype)
            total = self._make(node, "Div", [total, divisor], {}, self.plan.sums.get(node.output.name))
        return (
            total if total.dtype == node.output.dtype else self._make(node, "Cast", [total], {"to": node.output.dtype})
        )

    def _spans(self, value: Value) -> list[bool]:
        return [repeat > 1 for repeat in self.nest.view(value).repeats or (1,)]

    def _offset(self, value: Value, at: _Position) -> tuple[Known, ...]:
        return tuple(start if spanned else 0 for start, spanned in zip(at.offset, self._spans(value)))

    def _window(self, value: Value, at: _Position) -> dict[str, Any]:
        axes = list(zip(self._spans(value), self.sizes, self.tile, at.offset))
        shape = tuple(step if spanned else 1 for spanned, _, step, _ in axes)
        valid = tuple(extent(size, step, start) if spanned else 1 for spanned, size, step, start in axes)
        return {"shape": shape, "valid": None if valid == shape else valid}

    def _stored_order(self, store: Node) -> list[int]:
        """The axes as they lie in global memory, outermost first. Those that the Store does not span stay put."""
        strides, spans = self.nest.view(store.output).strides, self._spans(store.output)
        walked = iter(sorted(np.flatnonzero(spans).tolist(), key=lambda axis: -strides[axis]))
        return [next(walked) if spanned else axis for axis, spanned in enumerate(spans)]
