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
    Stage,
)
from npulab.passes.manager import optimize
from npulab.passes.result import Result, Step
from npulab.passes.rewrite import Replacement, RewritePass, Rewriter

__all__ = [
    "Context",
    "Engine",
    "EquivalenceError",
    "InconclusiveError",
    "Pass",
    "PassError",
    "PostcheckError",
    "PrecheckError",
    "Replacement",
    "Result",
    "RewritePass",
    "Rewriter",
    "Stage",
    "Step",
    "optimize",
]
