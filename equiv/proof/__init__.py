"""Asks z3: whether a region is equal for all inputs, and which inputs take a branch."""
