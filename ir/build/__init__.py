"""The two ways to build a graph by hand."""
