"""Where tensors lie: their sizes, their offsets in global memory, and what L2 holds."""
