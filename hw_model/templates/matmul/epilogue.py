"""Elementwise work on a cube kernel's result, done before the result is stored for good."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.vector import instructions as isa
from npulab.hw_model.templates.work import CUBE_ROWS
from npulab.ir.core.dtypes import FLOAT32

# What the fixpipe does to a tile on its way out of L0C.
_IN_FIXPIPE = frozenset({"Cast", "Relu", "LeakyRelu", "Clip", "QuantizeLinear", "Rescale"})


@dataclass(frozen=True)
class Epilogue:
    """The vector unit takes a tile 16 rows at a time, in float32."""

    ops: tuple[str, ...] = ()  # each runs over the whole result
    read_bytes: tuple[float, ...] = ()  # of each further tensor that they read, such as a residual or scales

    def vector_ops(self, chip: Chip) -> tuple[str, ...]:
        has_fixpipe = "l0c->gm" in chip.paths
        return () if has_fixpipe and _IN_FIXPIPE.issuperset(self.ops) else self.ops

    def cycles(self, chip: Chip) -> float:
        """Of one vector core, for one element."""
        return sum(isa.cycles(op, FLOAT32, chip.vector_bytes) for op in self.vector_ops(chip))

    def slots(self, chip: Chip, columns: Any) -> list[tuple[str, str, Any, Any]]:
        piece = CUBE_ROWS * columns * FLOAT32.itemsize
        return [("epilogue", "ub", piece, 2 + len(self.read_bytes))] if self.vector_ops(chip) else []

    def way_out(self, chip: Chip, accumulated: float, written: float) -> Columns:
        """The bytes on each path from L0C to global memory. Without a path to UB, the two units meet in L2."""
        if not self.vector_ops(chip) and "l0c->gm" in chip.paths:
            return {"l0c->gm": written}
        further = sum(self.read_bytes)
        if "l0c->ub" in chip.paths:
            return {"l0c->ub": accumulated if self.ops else written, "gm->ub": further, "ub->gm": written}
        return {"l0c->gm": accumulated, "gm->ub": accumulated + further, "ub->gm": written}


# What turns the sums of integers into floats.
RESCALE = Epilogue(("Cast", "Mul"))
# The same by fixed scales, one for each column, which a fixpipe can apply.
FIXED_RESCALE = Epilogue(("Cast", "Rescale"))
