"""What 16 bits cannot do whatever error is allowed: huge masks, tiny guards, positions, and values out of range."""
