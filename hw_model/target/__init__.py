"""Chips: their figures, their coefficients and their files."""
