"""Step mode: node by node, with every op rounded to its dtype."""
