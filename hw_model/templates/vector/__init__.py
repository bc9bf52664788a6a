"""Kernels of the vector unit: elementwise ops, reductions, norms and copies."""
