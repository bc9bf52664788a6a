"""Matrix products on the cube."""
