"""Tile ops: they move windows between memories, and compute on tiles in a core's buffers.

They stand inside a `tile.Kernel`, beside the ordinary elementwise ops, which there work on tiles in UB. An offset, a
valid shape or a count is an integer, or an expression in the indices of the enclosing loops.
"""

from __future__ import annotations

import math
from typing import Any

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.definition import Ints, define
from npulab.ir.core.dtypes import DType
from npulab.ir.core.graph import Graph, Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import SymDim
from npulab.ir.ops.rules import common_dtype, normal_axes, require, require_stretches

KERNEL = "tile.Kernel"
LOOP = "tile.Loop"
# As a valid shape: as much of the window as its operand has. None says that all of the tile is valid.
TAIL = "tail"
MEMORIES = ("gm", "l1", "l0a", "l0b", "l0c", "ub")
# Each reduction that can go piece by piece, with the op that joins the pieces.
JOINS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
REDUCTIONS = (*JOINS, "ReduceMean")
ATOMICS = tuple(JOINS.values())
# Ops that copy a window into a new tile.
COPIES = ("tile.CopyIn", "tile.ShmemLoad", "tile.Move")
# Ops that write a tile into a window of their first operand.
WRITES = ("tile.Assemble", "tile.CopyOut")
# Ops whose result is the next version of their first operand's storage.
UPDATES = (*WRITES, "tile.MatMul", "tile.Accumulate", "tile.FillPad", "tile.FillUpper")
# Ops whose result is another window on their operand's storage.
ALIASES = ("tile.View", "tile.Reshape", "tile.Strided", "tile.Broadcast")

# Marks on values.
ADDRESS = "address"  # where the tile starts in its buffer, in bytes
SLOT = "slot"  # the bytes that one copy takes there, if more than its own
BUFFERS = "buffers"  # how many copies take turns there: 2 is double buffering
RAW = "raw"  # the tensor inside which the tile is made, in place of storage of its own
RAW_OFFSET = "raw_offset"  # and where in it
# Marks on nodes.
CORE = "core"  # the core that runs a node outside any loop over cores
SUBGRAPH = "subgraph"
DONT_TOUCH = "dont_touch"
TILING = "tiling"  # on a kernel: what the hardware model chose
PRICED = "priced"  # and the peak and moved bytes that it reported for that


def require_indices(items: Any, what: str, rank: int | None = None) -> None:
    is_list = isinstance(items, tuple) and all(type(item) is int or isinstance(item, SymDim) for item in items)
    require(is_list, f"{what} must list integers or expressions in loop indices, not {items!r}")
    require(rank in (None, len(items)), f"{what} has rank {len(items)}, but the tile has rank {rank}")


def _tile(dtype: DType, shape: Ints, valid: Any = None, memory: str = "gm") -> TensorType:
    require(memory in MEMORIES, f"the memory must be one of {', '.join(MEMORIES)}, not {memory!r}")
    require(dtypes.BITS[dtype] % 8 == 0, f"tiles are addressed in bytes, so they cannot hold {dtype.name}")
    if valid not in (None, TAIL):
        require_indices(valid, "the valid shape", len(shape))
    return TensorType(dtype, shape)


def _require_steps(steps: Ints | None, rank: int | None) -> None:
    fits = steps is None or (len(steps) == rank and all(step > 0 for step in steps))
    require(fits, f"steps must list {rank} positive numbers, not {steps!r}")


def permuted(items: tuple[Any, ...], perm: Ints | None) -> tuple[Any, ...]:
    if perm is None:
        return items
    require(sorted(perm) == list(range(len(items))), f"{list(perm)} is no order of {len(items)} axes")
    return tuple(items[axis] for axis in perm)


@define("tile.Alloc", level="tile")
def alloc(*, dtype: DType, shape: Ints, valid: Any = None, memory: str = "gm") -> TensorType:
    """A raw tensor that nothing has written yet."""
    return _tile(dtype, shape, valid, memory)


@define("tile.View", level="tile")
def view(x: Value, *, from_offset: Any, shape: Ints, valid: Any = None, dtype: DType | None = None) -> TensorType:
    """A window on the same storage. Another dtype reads the same bits anew."""
    require_indices(from_offset, "from_offset")
    if dtype is not None:
        require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype.name} and {dtype.name} differ in width")
    return _tile(x.dtype if dtype is None else dtype, shape, valid)


@define("tile.Reshape", level="tile")
def reshape(x: Value, *, shape: Ints, valid: Any = None) -> TensorType:
    """A contiguous window under another shape."""
    require(x.type.size == math.prod(shape), f"{x.type} cannot take the shape {dims.spell(shape)}")
    return _tile(x.dtype, shape, valid)


@define("tile.Strided", level="tile")
def strided(x: Value, *, shape: Ints, strides: Ints, start: int = 0) -> TensorType:
    """A contiguous window, addressed as a fused kernel's Load does: start + the sum of index times stride."""
    require(len(shape) == len(strides), f"it has {len(strides)} strides for {len(shape)} axes")
    return _tile(x.dtype, shape)


@define("tile.CopyIn", level="tile")
@define("tile.Move", level="tile")
def copy(
    x: Value,
    *,
    from_offset: Any,
    shape: Ints,
    valid: Any = None,
    memory: str = "ub",
    perm: Ints | None = None,
    dtype: DType | None = None,
    steps: Ints | None = None,
) -> TensorType:
    """A window, copied to a new tile: CopyIn from global memory, Move from a buffer.

    `perm` orders the tile's axes. A move out of L0C can convert to `dtype`. The window's elements lie `steps` apart.
    """
    _require_steps(steps, len(shape))
    require_indices(from_offset, "from_offset")
    return _tile(x.dtype if dtype is None else dtype, permuted(shape, perm), valid, memory)


@define("tile.ShmemLoad", level="tile")
def shared_load(
    x: Value, *signals: Value, from_offset: Any, shape: Ints, valid: Any = None, memory: str = "ub"
) -> TensorType:
    """A CopyIn from memory that others write too. It runs once its signals have been made."""
    return copy(x, from_offset=from_offset, shape=shape, valid=valid, memory=memory)


@define("tile.CopyOut", level="tile")
def copy_out(
    tensor: Value,
    tile: Value,
    *,
    to_offset: Any,
    perm: Ints | None = None,
    atomic: str | None = None,
    steps: Ints | None = None,
) -> TensorType:
    """The tensor with the tile's valid part written at `to_offset`, or combined by `atomic` with what is there."""
    require(tile.rank == tensor.rank, f"it cannot write {tile.type} into {tensor.type}")
    require(atomic in (None, *ATOMICS), f"atomic must be one of {', '.join(ATOMICS)}, not {atomic!r}")
    require_indices(to_offset, "to_offset", tile.rank)
    _require_steps(steps, tile.rank)
    permuted(tile.type.static_shape, perm)
    return TensorType(tensor.dtype, tensor.shape)


@define("tile.Assemble", level="tile")
def assemble(tensor: Value, tile: Value, *, to_offset: Any, atomic: str | None = None, in_place: int = 0) -> TensorType:
    """Like CopyOut, into any memory. With `in_place` the tile was made where it belongs, and nothing is copied."""
    require(not (atomic and in_place), "it cannot be both atomic and in place")
    return copy_out(tensor, tile, to_offset=to_offset, atomic=atomic)


@define("tile.Fill", level="tile")
def fill(scalar: Value, *, shape: Ints, valid: Any = None, memory: str = "ub") -> TensorType:
    require(scalar.type.size == 1, f"it fills with a scalar, not {scalar.type}")
    return _tile(scalar.dtype, shape, valid, memory)


@define("tile.FillPad", level="tile")
def fill_pad(tile: Value, scalar: Value) -> TensorType:
    """The tile with a scalar in its padding, so that all of it is valid."""
    require(scalar.type.size == 1, f"it fills with a scalar, not {scalar.type}")
    return TensorType(common_dtype(tile, scalar), tile.shape)


@define("tile.FillUpper", level="tile")
def fill_upper(tile: Value, scalar: Value, *, diagonal: Any = 0) -> TensorType:
    """The tile with a scalar wherever a column is past its row's number plus `diagonal`, as for a causal mask."""
    require_indices((diagonal,), "diagonal")
    require(len(tile.type.static_shape) >= 2, f"it needs rows and columns, not {tile.type}")
    return fill_pad(tile, scalar)


@define("tile.Broadcast", level="tile")
def broadcast(x: Value, *, shape: Ints, valid: Any = None) -> TensorType:
    """The same storage, read with stride 0 along the axes that grow."""
    require_stretches(x.shape, shape)
    return _tile(x.dtype, shape, valid)


@define("tile.Reduce", level="tile")
def reduce(x: Value, *, kind: str, axes: Ints) -> TensorType:
    """Reduces the valid part of a tile. The axes stay, with size 1."""
    require(kind in REDUCTIONS, f"the kind must be one of {', '.join(REDUCTIONS)}, not {kind!r}")
    reduced = normal_axes(axes, len(x.type.static_shape))
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.type.static_shape)]
    return TensorType(x.dtype, shape)


@define("tile.Accumulate", level="tile")
def accumulate(result: Value, x: Value, *, kind: str, axes: Ints, accumulate: Any = 0) -> TensorType:
    """Reduces one piece of a row, and joins that to the result so far; where `accumulate` comes to 0 it starts anew."""
    require(kind in JOINS, f"the kind must be one of {', '.join(JOINS)}, not {kind!r}")
    require_indices((accumulate,), "accumulate")
    fits = result.shape == reduce(x, kind=kind, axes=axes).shape
    require(fits and result.dtype in (x.dtype, accumulator_dtype(x.dtype)), f"{x.type} cannot reduce to {result.type}")
    return TensorType(result.dtype, result.shape)


def accumulator_dtype(dtype: DType) -> DType:
    """What sums of a narrow type are kept in."""
    if dtype.itemsize >= 4:
        return dtype
    return dtypes.FLOAT32 if dtype in dtypes.FLOATS else dtypes.INT32


@define("tile.MatMul", level="tile")
def matmul(
    result: Value,
    a: Value,
    b: Value,
    bias: Value | None = None,
    *,
    accumulate: Any = 0,
    alpha: float = 1,
    beta: float = 1,
) -> TensorType:
    """alpha * a @ b, added to the result so far; or, where `accumulate` comes to 0, to beta * bias.

    One matrix of b can serve all of a's along an axis of the batch.
    """
    require_indices((accumulate,), "accumulate")
    left, right, shape = a.type.static_shape, b.type.static_shape, result.type.static_shape
    fits = len(left) == len(right) >= 2 and left[-1] == right[-2]
    fits = fits and all(own in (1, size) for size, own in zip(left, right[:-2]))
    require(fits and shape == (*left[:-1], right[-1]), f"{a.type} times {b.type} does not give {result.type}")
    wanted = accumulator_dtype(common_dtype(a, b, among=dtypes.NUMBERS))
    require(result.dtype == wanted, f"products of {a.dtype.name} add up in {wanted.name}, not {result.dtype.name}")
    if bias is not None:
        require(bias.rank == result.rank, f"the bias {bias.type} must have the rank of {result.type}")
        require_stretches(bias.shape, shape)
    return TensorType(wanted, shape)


def require_operands(operands: tuple[Value, ...], body: Graph) -> None:
    require(len(operands) == len(body.inputs), f"it has {len(operands)} inputs, but its body takes {len(body.inputs)}")
    for outer, inner in zip(operands, body.inputs):
        require(outer.type.agrees_with(inner.type), f"it is given {outer!r}, but its body takes {inner!r}")


@define(LOOP, level="tile", outputs=None)
def loop(*operands: Value, body: Graph, index: str, count: Any, cores: int = 1) -> list[TensorType]:
    """Runs the body `count` times. Its outputs are the next versions of its first inputs.

    With several cores, iteration i runs on core i % cores.
    """
    require_indices((count,), "count")
    require(cores >= 1, f"it cannot run on {cores} cores")
    require_operands(operands, body)
    require(len(body.outputs) <= len(operands), "its body gives more than it takes")
    return [TensorType(value.dtype, value.shape) for value in body.outputs]
