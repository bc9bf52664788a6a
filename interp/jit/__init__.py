"""Jit mode: the whole graph as one XLA program."""
