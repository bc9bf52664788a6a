"""Whole-model costs that need passes or a front end."""
