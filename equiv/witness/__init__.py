"""Turns a region that differs into graph inputs that show it, and names the first wrong node."""
