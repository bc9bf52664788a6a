"""Chips, tiling search, memory planning and latency."""

from npulab.hw_model.calibration import Calibration, calibrate
from npulab.hw_model.chip import ALIGNMENT, Chip
from npulab.hw_model.chip_file import ChipLike, load_chip, save_chip
from npulab.hw_model.estimator import estimate, price_node
from npulab.hw_model.kernel_cost import FitError, KernelCost
from npulab.hw_model.memory import MemoryPlan, plan_memory
from npulab.hw_model.queries import best_tilings, cost_change, estimate_op, tiling_front
from npulab.hw_model.report import Estimate, Kernel
from npulab.hw_model.search import price
from npulab.hw_model.sweeps import sweep
from npulab.hw_model.table import Table
from npulab.hw_model.work import Matmul, MatmulTiling, Stream, VectorKernel, VectorTiling

__all__ = [
    "ALIGNMENT",
    "Calibration",
    "Chip",
    "ChipLike",
    "Estimate",
    "FitError",
    "Kernel",
    "KernelCost",
    "Matmul",
    "MatmulTiling",
    "MemoryPlan",
    "Stream",
    "Table",
    "VectorKernel",
    "VectorTiling",
    "best_tilings",
    "calibrate",
    "cost_change",
    "estimate",
    "estimate_op",
    "load_chip",
    "plan_memory",
    "price",
    "price_node",
    "save_chip",
    "sweep",
    "tiling_front",
]
