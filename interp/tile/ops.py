"""Kernels of the tile ops. A tiled kernel always runs on the tile machine, which is its meaning."""

from __future__ import annotations

import numpy as np

from npulab.interp.backend.implementation import Call, Tensor, implements, namespace
from npulab.interp.tile.machine import Machine
from npulab.ir import OPS
from npulab.ir.tile_program.ops import KERNEL
from npulab.support.errors import ExecutionError, UnsupportedError


@implements(KERNEL, runs="host")
def tiled(call: Call, *operands: Tensor) -> Tensor:
    if namespace(*operands) is not np:
        raise UnsupportedError("tiled kernels in jit mode; run them in memory mode or step mode")
    return Machine(call.attrs, call.wide).run(operands)


@implements(*(op for op in OPS if op.startswith("tile.") and op != KERNEL), runs="host")
def misplaced(call: Call, *operands: Tensor) -> Tensor:
    raise ExecutionError(f"it runs only inside a {KERNEL} node; build the graph with npulab.TileBuilder")
