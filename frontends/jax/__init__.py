"""JAX and Flax in."""
