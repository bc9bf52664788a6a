"""Comparing layer by layer: a graph against dumped tensors, or against its narrowed form."""
