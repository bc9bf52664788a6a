"""Runs graphs on JAX/XLA. Importing this package registers the kernels of every op family."""

import importlib
import pkgutil

from npulab.interp.function import to_jax
from npulab.interp.runner import run
from npulab.interp.step import run_node, run_steps, running

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["run", "run_node", "run_steps", "running", "to_jax"]
