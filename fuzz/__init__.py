"""Random graphs, and campaigns against a pass."""
