"""How control-flow ops run the graphs that they hold. Memory mode swaps it, so that it reaches into them."""

from collections.abc import Callable
from contextvars import ContextVar

from npulab.interp.step import run_steps
from npulab.ir import Array

BODY_RUNNER: ContextVar[Callable[..., dict[str, Array]]] = ContextVar("body_runner", default=run_steps)
