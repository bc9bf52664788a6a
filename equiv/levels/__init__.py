"""What the lower levels add to a check: a memory plan to run, and tiled kernels to look into."""
