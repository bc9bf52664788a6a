"""The tile machine, which runs tiled kernels in buffers of their chip's sizes."""
