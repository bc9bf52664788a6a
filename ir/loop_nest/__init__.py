"""The kernel level: fused kernels as loop nests. Importing this package registers their ops."""

from npulab.ir.loop_nest import ops
from npulab.ir.loop_nest.nest import LoopNest

__all__ = ["LoopNest", "ops"]
