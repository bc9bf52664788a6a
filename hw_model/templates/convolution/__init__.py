"""Convolutions on the cube."""
