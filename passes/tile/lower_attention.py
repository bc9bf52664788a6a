"""Attention as tiles: the online softmax that `AttentionTiling` describes. Tiles are (batch, head, token, feature)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from npulab.hw_model import Attention, AttentionTiling, KernelCost
from npulab.ir import Node, Value, dims
from npulab.ir.contrib.heads import TOKENS_AND_HEADS
from npulab.ir.core import dtypes
from npulab.ir.dims import Known
from npulab.ir.tile_program.ops import accumulator_dtype, permuted
from npulab.ir.tile_program.program import row_major
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.lowerings import lowers
from npulab.passes.tile.nest import ONE, Cut, Slots, extent, offset_of, shape_of, tile_count, unravel
from npulab.passes.tile.plain_attention import is_tileable, split_off_extras


# Keys that no query of a tile sees are not read, so a NaN among them does not spread as it does in the op's body.
@lowers(Attention, takes=is_tileable, prepare=split_off_extras, changes_special_values=lambda node: True)
def lower_attention(b: TileBuilder, node: Node, cost: KernelCost) -> list[Value]:
    return [_Lowering(b, node, cost).output()]


class _State(NamedTuple):
    """For each row, over the keys so far: the largest score, and the sums of weights and of weighted values."""

    maxima: Value
    sums: Value
    result: Value


class _Lowering:
    def __init__(self, b: TileBuilder, node: Node, cost: KernelCost) -> None:
        assert isinstance(cost.work, Attention) and isinstance(cost.tiling, AttentionTiling)
        self.b, self.slots, self.work, self.tiling, self.node = b, Slots(b, cost), cost.work, cost.tiling, node
        work, (query, key, value, mask, past_key, past_value) = self.work, (*node.inputs, *[None] * 3)[:6]
        assert query and key and value
        self.wide = accumulator_dtype(work.dtype)
        self.query = self._heads(query, work.heads)
        self.keys = [self._heads(each, work.kv_heads) for each in (past_key, key) if each]
        self.values = [self._heads(each, work.kv_heads) for each in (past_value, value) if each]
        self.mask = mask and self._stretched(mask, (work.batch, work.heads, work.queries, work.keys))
        self.features, self.results = Cut.whole(work.head_size), Cut.whole(work.value_size)

    def _heads(self, tensor: Value, count: int) -> Value:
        if len(shape := tensor.type.static_shape) == 4:
            return tensor
        shape = (*shape[:2], count, shape[2] // count)
        layout = {"shape": permuted(shape, TOKENS_AND_HEADS), "strides": permuted(row_major(shape), TOKENS_AND_HEADS)}
        return self.b.add("tile.Strided", [tensor], layout, name=f"{tensor.name}_heads").output

    def _stretched(self, mask: Value, shape: tuple[int, ...]) -> Value:
        return (
            mask if mask.shape == shape else self.b.add("tile.Broadcast", [mask], {"shape": shape}, name="mask").output
        )

    def output(self) -> Value:
        b, work, t, y = self.b, self.work, self.tiling, self.node.output
        sizes = work.batch, work.heads, work.queries
        grid = work.batch, work.heads // t.heads, tile_count(work.queries, t.queries)
        order = TOKENS_AND_HEADS if y.rank == 3 else None
        result = b.op("tile.Alloc", dtype=y.dtype, shape=permuted((*sizes, work.value_size), order), name="output_gm")

        def rows_of(index: Known) -> list[Cut]:
            return list(map(Cut.tile, unravel(index, grid), (1, t.heads, t.queries), sizes))

        def tile(index: Known, result: Value) -> Value:
            rows = rows_of(index)
            state = self._swept(rows, 0) if t.split_keys == 1 else self._joined(rows, pieces)
            cuts = permuted((*rows, self.results), order)
            return self.slots.store(result, self._finished(state), cuts, perm=order)

        def piece(index: Known, *pieces: Value) -> list[Value]:
            rows, number = rows_of(index // t.split_keys), index % t.split_keys
            parts = zip(pieces, self._swept(rows, number), self._piece_cuts(rows, number))
            return [self.slots.store(*part) for part in parts]

        count, cores = math.prod(grid), t.cores or 1
        if t.split_keys > 1:
            shapes = [(work.batch * t.split_keys, *sizes[1:], width) for width in (1, 1, work.value_size)]
            pieces = [b.op("tile.Alloc", dtype=self.wide, shape=shape, name="pieces") for shape in shapes]
            pieces = b.loop(count * t.split_keys, piece, *pieces, cores=cores, index="u")
        result = b.loop(count, tile, result, cores=min(cores, count), index="t")
        return b.add("tile.Reshape", [result], {"shape": y.shape}, name="output").output

    def _piece_cuts(self, rows: Sequence[Cut], number: Known) -> list[list[Cut]]:
        first = Cut.at(rows[0].start * self.tiling.split_keys + number)
        return [[first, *rows[1:], last] for last in (ONE, ONE, self.results)]

    def _started(self, rows: Sequence[Cut]) -> _State:
        starts = zip(_State._fields, (-math.inf, 0, 0), (ONE, ONE, self.results))
        return _State(
            *(
                self.slots.op(slot, "tile.Fill", self.b.constant(number, self.wide), **shape_of([*rows, last]))
                for slot, number, last in starts
            )
        )

    def _swept(self, rows: Sequence[Cut], piece: Known) -> _State:
        """One tile's rows, over its run of the keys that they may see."""
        slots, work, t = self.slots, self.work, self.tiling
        batch, heads, queries = rows
        query = slots.load("q_l1", self.query, [*rows, self.features])
        shared = batch, Cut.at(heads.start // work.sharing)
        if t.split_keys > 1 or work.diagonal is None:
            run = tile_count(steps := tile_count(work.seen_keys, t.keys), t.split_keys)
            first, count = piece * run, extent(steps, run, piece * run)
        else:
            seen = dims.minimum(queries.start + queries.valid + work.diagonal, work.keys)
            first, count = 0, dims.ceildiv(seen, t.keys)

        def step(number: Known, *so_far: Value) -> _State:
            keys = Cut.tile(first + number, t.keys, work.keys)
            key = self._tokens("k_l1", self.keys, shared, keys, self.features)
            value = self._tokens("v_l1", self.values, shared, keys, self.results)
            scores = self._masked(self._product(query, key, rows, self.features, keys, transposed=True), rows, keys)
            largest = slots.op("largest", "tile.Reduce", scores, kind="ReduceMax", axes=(3,))
            state, shift = self._rescaled(_State(*so_far), largest, rows)
            weights = slots.op("scores", "Exp", slots.op("scores", "Sub", scores, shift))
            total = slots.op("largest", "tile.Reduce", weights, kind="ReduceSum", axes=(3,))
            weights = slots.hand_over("p_l1", self._narrowed(weights), "ub", [*rows, keys])
            return self._added(state, total, self._product(weights, value, rows, keys, self.results))

        return _State(*self.b.loop(count, step, *self._started(rows), index="k"))

    def _tokens(self, slot: str, sources: Sequence[Value], shared: Sequence[Cut], keys: Cut, features: Cut) -> Value:
        """Rows of the keys or values. Those of a past and the new ones are joined only here, in L1."""
        cuts = [*shared, keys, features]
        if len(sources) == 1:
            return self.slots.load(slot, sources[0], cuts)
        joined, first = self.slots.op(slot, "tile.Alloc", dtype=self.work.dtype, **shape_of(cuts)), 0
        for source in sources:
            low, end = dims.maximum(keys.start, first), first + source.type.static_shape[2]
            cuts[2] = Cut(low - first, keys.size, dims.maximum(dims.minimum(keys.start + keys.size, end) - low, 0))
            part = self.b.op("tile.View", source, from_offset=offset_of(cuts), name="tokens", **shape_of(cuts))
            joined, first = (
                self.b.op("tile.Assemble", joined, part, to_offset=(0, 0, low - keys.start, 0), name=slot),
                end,
            )
        return joined

    def _product(
        self, left: Value, right: Value, rows: Sequence[Cut], depth: Cut, columns: Cut, transposed: bool = False
    ) -> Value:
        """From two tiles in L1, through the cube, to UB."""
        slots, inner = self.slots, [depth.local, columns.local]
        a = slots.move("a_l0", left, [cut.local for cut in (*rows, depth)])
        order = (0, 1, 3, 2) if transposed else None
        b = slots.move("b_l0", right, permuted((ONE, ONE, *inner), order), perm=order)
        c = slots.op("c", "tile.Alloc", dtype=self.wide, **shape_of([*rows, columns]))
        return slots.hand_over("scores", self.b.op("tile.MatMul", c, a, b, name="multiply"), "l0c", [*rows, columns])

    def _masked(self, scores: Any, rows: Sequence[Cut], keys: Cut) -> Value:
        op, work, attrs = self.slots.op, self.work, self.node.attrs
        scores = op("scores", "Mul", scores, work.head_size**-0.5 if attrs["scale"] is None else attrs["scale"])
        if work.softcap:
            capped = op("scores", "Tanh", op("scores", "Div", scores, attrs["softcap"]))
            scores = op("scores", "Mul", capped, attrs["softcap"])
        mask = self.mask and self.slots.load("weights", self.mask, [*rows, keys])
        if mask and mask.dtype == dtypes.BOOL:
            scores = op("scores", "Where", mask, scores, -math.inf)
        elif mask:
            scores = op(
                "scores", "Add", scores, op("bias", "Cast", mask, to=self.wide) if "bias" in self.slots else mask
            )
        if work.diagonal is None:
            return scores  # type: ignore[no-any-return]
        diagonal = {"diagonal": rows[2].start + work.diagonal - keys.start}
        return self.b.add(
            "tile.FillUpper", [scores, self.b.constant(-math.inf, self.wide)], diagonal, name="causal"
        ).output

    def _rescaled(self, state: _State, largest: Value, rows: Sequence[Cut]) -> tuple[_State, Value]:
        """The state for maxima that take in `largest`, and what is to be taken off new scores."""
        op, join = self.slots.op, self.slots.join
        shift = op("shift", "Max", state.maxima, largest)
        # A row that has seen no key yet has no maximum to take off.
        shift = op("shift", "Where", op("decay", "Equal", shift, -math.inf), 0.0, shift)
        decay = op("decay", "Exp", op("decay", "Sub", state.maxima, shift))
        spread = self.b.op("tile.Broadcast", decay, name="decay", **shape_of([*rows, self.results]))
        rescaled = join("Max", state.maxima, largest), join("Mul", state.sums, decay), join("Mul", state.result, spread)
        return _State(*rescaled), shift

    def _added(self, state: _State, sums: Value, result: Value) -> _State:
        join = self.slots.join
        return _State(state.maxima, join("Add", state.sums, sums), join("Add", state.result, result))

    def _joined(self, rows: Sequence[Cut], pieces: Sequence[Value]) -> _State:
        """The states of a tile's runs of keys as one."""
        op, load = self.slots.op, self.slots.load

        def step(number: Known, *so_far: Value) -> _State:
            cuts = self._piece_cuts(rows, number)
            largest = load("largest", pieces[0], cuts[0])
            state, shift = self._rescaled(_State(*so_far), largest, rows)
            weight = op("largest", "Exp", op("largest", "Sub", largest, shift))
            sums, result = (
                op(slot, "Mul", load(slot, pieces[at], cuts[at]), weight) for at, slot in ((1, "decay"), (2, "scores"))
            )
            return self._added(state, sums, result)

        return _State(*self.b.loop(self.tiling.split_keys, step, *self._started(rows), index="p"))

    def _narrowed(self, x: Value) -> Value:
        return x if x.dtype == self.work.dtype else self.slots.op("weights", "Cast", x, to=self.work.dtype)

    def _finished(self, state: _State) -> Value:
        # The largest score weighs 1, so a smaller sum is that of a row which sees no key, and gives zeros.
        sums = self.slots.op("sums", "Max", state.sums, 1.0)
        return self._narrowed(self.slots.op("result", "Div", state.result, sums))
