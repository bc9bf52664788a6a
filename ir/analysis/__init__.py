"""What can be found out about a graph: its shapes, its order and whether it is sound."""
