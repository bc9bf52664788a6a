"""Turns JAX functions and Flax modules into graphs."""

from npulab.frontends.jax import casts, contraction, control, elementwise, indexing, movement, ordering, reduce  # noqa: F401
from npulab.frontends.jax.modules import from_flax
from npulab.frontends.jax.trace import from_jax

__all__ = ["from_flax", "from_jax"]
