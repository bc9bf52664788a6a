"""Passes that lower a graph to the kernel level, and rewrite its fused kernels."""

from npulab.passes.base import Engine, Pass, Stage
from npulab.passes.kernel.all_reduce import ExpandDimsForAllReduce
from npulab.passes.kernel.base import KernelPass, KernelRewriter
from npulab.passes.kernel.broadcast_chains import MergeBroadcastChains
from npulab.passes.kernel.const_to_store import BroadcastConstToStore
from npulab.passes.kernel.fuse import FuseKernels
from npulab.passes.kernel.legality import CheckLegality, hardware_faults
from npulab.passes.kernel.masked_fill import MaskedFillToSelect
from npulab.passes.kernel.pow_substitution import PowSubstitution
from npulab.passes.kernel.scalar_broadcast import RemoveScalarBroadcast
from npulab.passes.kernel.scalar_to_1d import ScalarTo1D

__all__ = ["ENGINES", "OPTIONAL", "KernelPass", "KernelRewriter", "hardware_faults"]

ENGINES: tuple[Engine, ...] = (
    Engine(
        "kernel",
        {
            Stage.ORIGINAL_GRAPH: (FuseKernels(),),
            # In CANN's order.
            Stage.FUSED_GRAPH: (
                PowSubstitution(),
                BroadcastConstToStore(),
                ScalarTo1D(),
                RemoveScalarBroadcast(),
                MaskedFillToSelect(),
                ExpandDimsForAllReduce(),
                MergeBroadcastChains(),
            ),
            Stage.WHOLE_GRAPH: (CheckLegality(),),
        },
        level="kernel",
    ),
)
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = ()
