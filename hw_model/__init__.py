"""Chips, tiling search, memory planning and latency.

`__all__` is the public interface. The names that are imported as themselves serve the passes, and may change.
"""

from npulab.hw_model.allocation.plan import MemoryPlan, plan_memory
from npulab.hw_model.estimator import estimate
from npulab.hw_model.estimator import price_node as price_node
from npulab.hw_model.fit.calibration import Calibration, calibrate
from npulab.hw_model.fit.samples import Timed
from npulab.hw_model.queries import best_tilings, cost_change, estimate_op, tiling_front
from npulab.hw_model.report import Estimate
from npulab.hw_model.results.kernel import Kernel
from npulab.hw_model.sweeps import sweep
from npulab.hw_model.target.chip import ALIGNMENT as ALIGNMENT
from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.chip_file import ChipLike, load_chip, save_chip
from npulab.hw_model.target.coefficients import Effect
from npulab.hw_model.templates.attention.work import Attention as Attention
from npulab.hw_model.templates.attention.work import AttentionTiling
from npulab.hw_model.templates.convolution.work import Convolution as Convolution
from npulab.hw_model.templates.convolution.work import ConvolutionTiling
from npulab.hw_model.templates.kernel_cost import FitError, KernelCost
from npulab.hw_model.templates.matmul.work import Matmul as Matmul
from npulab.hw_model.templates.matmul.work import MatmulTiling
from npulab.hw_model.templates.search import price as price
from npulab.hw_model.templates.template import Template, register_template
from npulab.hw_model.templates.vector.work import Stream as Stream
from npulab.hw_model.templates.vector.work import VectorKernel as VectorKernel
from npulab.hw_model.templates.vector.work import VectorTiling
from npulab.hw_model.workloads.launch import Launch, describes
from npulab.support.table import Table

__all__ = [
    "AttentionTiling",
    "Calibration",
    "Chip",
    "ChipLike",
    "ConvolutionTiling",
    "Effect",
    "Estimate",
    "FitError",
    "Kernel",
    "KernelCost",
    "Launch",
    "MatmulTiling",
    "MemoryPlan",
    "Table",
    "Template",
    "Timed",
    "VectorTiling",
    "best_tilings",
    "calibrate",
    "cost_change",
    "describes",
    "estimate",
    "estimate_op",
    "load_chip",
    "plan_memory",
    "register_template",
    "save_chip",
    "sweep",
    "tiling_front",
]
