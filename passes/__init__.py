"""The pass manager, the rewrite driver, and one file a pass."""

from npulab.passes.base import (
    Context,
    Engine,
    EquivalenceError,
    InconclusiveError,
    Pass,
    PassError,
    PostcheckError,
    PrecheckError,
    PrecisionError,
    Stage,
)
from npulab.passes.manager import optimize
from npulab.passes.precision.report import Conversion
from npulab.passes.result import Result, Step
from npulab.passes.rewrite import Replacement, RewritePass, Rewriter

__all__ = [
    "Context",
    "Conversion",
    "Engine",
    "EquivalenceError",
    "InconclusiveError",
    "Pass",
    "PassError",
    "PostcheckError",
    "PrecheckError",
    "PrecisionError",
    "Replacement",
    "Result",
    "RewritePass",
    "Rewriter",
    "Stage",
    "Step",
    "optimize",
]
