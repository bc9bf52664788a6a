"""Runs two computations on the same arrays, and judges their results against measured noise."""
