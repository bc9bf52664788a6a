"""Tests someone's runtime, a function from inputs to outputs, with the graph as the reference."""
