"""Runs graphs on JAX/XLA. Importing this package registers how every op runs."""

import npulab.interp.jit.control
import npulab.interp.jit.decomposed
import npulab.interp.ops
import npulab.interp.step.fused
import npulab.interp.tile.ops  # noqa: F401
from npulab.interp.jit.function import to_jax
from npulab.interp.runner import run
from npulab.interp.step.nodes import run_node, run_steps, running

__all__ = ["run", "run_node", "run_steps", "running", "to_jax"]
