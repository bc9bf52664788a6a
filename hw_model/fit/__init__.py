"""Fits a chip to measured durations."""
