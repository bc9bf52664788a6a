"""Chips, tiling search, memory planning and latency.

`__all__` is the public interface. The names that are imported as themselves serve the passes, and may change.
"""

from npulab.hw_model.allocation.plan import MemoryPlan, plan_memory
from npulab.hw_model.estimator import estimate
from npulab.hw_model.estimator import price_node as price_node
from npulab.hw_model.fit.calibration import Calibration, calibrate
from npulab.hw_model.queries import best_tilings, cost_change, estimate_op, tiling_front
from npulab.hw_model.report import Estimate, Kernel
from npulab.hw_model.sweeps import sweep
from npulab.hw_model.target.chip import ALIGNMENT as ALIGNMENT
from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.chip_file import ChipLike, load_chip, save_chip
from npulab.hw_model.templates.kernel_cost import FitError, KernelCost
from npulab.hw_model.templates.search import price as price
from npulab.hw_model.templates.work import Matmul as Matmul
from npulab.hw_model.templates.work import MatmulTiling, VectorTiling
from npulab.hw_model.templates.work import Stream as Stream
from npulab.hw_model.templates.work import VectorKernel as VectorKernel
from npulab.support.table import Table

__all__ = [
    "Calibration",
    "Chip",
    "ChipLike",
    "Estimate",
    "FitError",
    "Kernel",
    "KernelCost",
    "MatmulTiling",
    "MemoryPlan",
    "Table",
    "VectorTiling",
    "best_tilings",
    "calibrate",
    "cost_change",
    "estimate",
    "estimate_op",
    "load_chip",
    "plan_memory",
    "save_chip",
    "sweep",
    "tiling_front",
]
