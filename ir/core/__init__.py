"""What a graph is made of: types, values, nodes, layouts and the record of an op."""
