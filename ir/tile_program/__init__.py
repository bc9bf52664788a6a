"""The tile level: kernels as programs on windows of buffers. Importing this package registers their ops."""

from npulab.ir.tile_program import kernel, ops
from npulab.ir.tile_program.program import read_program

__all__ = ["kernel", "ops", "read_program"]
