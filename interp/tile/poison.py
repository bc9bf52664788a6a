"""What fills the padding of tiles, and which kernels can see it.

No one filler shows everywhere: a comparison swallows a NaN, and a minimum a huge number. So a kernel that takes
padding as valid runs again with its types' highest and lowest numbers there, and must give the same results.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from npulab.ir import Array, DType, Node
from npulab.ir.core import dtypes
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.iterations import Iterations, Space
from npulab.ir.tile_program.program import Instruction, Program

Extreme: TypeAlias = Literal["highest", "lowest"]
EXTREMES: tuple[Extreme, ...] = ("highest", "lowest")
POISON = 0xFF  # a NaN in every float type that has one
_INTEGER_BYTES = (0x95, 0x6A)
_EXPOSERS: WeakKeyDictionary[Program, Node | None] = WeakKeyDictionary()


def poison(dtype: DType, held: DType, nbytes: int, scale: int, extreme: Extreme | None) -> Array | int:
    """The bytes for a new tensor of `dtype`, whose elements are stored as `held`."""
    if extreme is None:
        return _integer_poison(dtype.itemsize * scale, nbytes) if dtype in dtypes.INTEGERS else POISON
    if dtype == dtypes.BOOL:
        return int(extreme == "highest")
    limits = dtypes.info(dtype)
    # Never zero, by which padding that goes nowhere might be divided.
    number = limits.max if extreme == "highest" else limits.min + (dtype in dtypes.INTEGERS)
    return np.tile(np.array([number], dtype).astype(held).view(np.uint8), nbytes // held.itemsize + 1)[:nbytes]


@lru_cache(maxsize=16)
def _integer_poison(pitch: int, nbytes: int) -> Array:
    """Integers have no NaN, so huge negative and huge positive ones take turns."""
    pair = np.repeat(np.array(_INTEGER_BYTES, np.uint8), pitch)
    return np.tile(pair, nbytes // len(pair) + 1)[:nbytes]


def hides_poison(result: Array, other: Array) -> bool:
    """Whether another filler changes an element of the result that does not plainly show the usual one."""
    if result.dtype in dtypes.INTEGERS:
        shown = np.isin(result, _integer_poison(result.itemsize, 2 * result.itemsize).view(result.dtype))
    else:
        shown = result != result
    return bool(((result != other) & ~shown).any())


def padding_reader(program: Program) -> Node | None:
    """The first op that may take padding, or a result that was never started, as valid."""
    if program not in _EXPOSERS:
        space = Space()
        _EXPOSERS[program] = next((step.node for step in program.walk() if _exposes(step, space(step.loop))), None)
    return _EXPOSERS[program]


def _exposes(step: Instruction, at: Iterations) -> bool:
    if step.node.op == "tile.Accumulate" and step.node.output.dtype not in dtypes.FLOATS:
        return bool(at(step.node.attrs["accumulate"])[:1].any())  # it may join what nothing wrote
    for parent, offset, window in step.cuts if step.node.op not in tile.WRITES else ():
        valid = at.table(window.valid)
        if ((at.table(offset) + step.reach(valid) > at.table(parent.valid)).any(axis=1) & valid.all(axis=1)).any():
            return True
    source = step.viewed
    if source is None or step.node.op == "tile.View" or source.valid == source.shape:
        return False
    if step.node.op != "tile.Broadcast":
        return step.node.op == "tile.Strided" or step.node.attrs["valid"] is not None
    valid = at.table(step.windows[-1].valid)[:, -len(source.shape) :]
    return bool(((valid > at.table(source.valid)) & (np.array(source.shape) > 1)).any())
