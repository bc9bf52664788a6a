"""The files in which graphs and arrays are stored."""
