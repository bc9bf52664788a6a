"""Finds what changed between two graphs, in the bodies of their nodes too."""
