"""Chips, tiling search, memory planning and latency."""
