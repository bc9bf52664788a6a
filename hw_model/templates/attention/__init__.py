"""Attention with an online softmax, across the cube and the vector unit."""
