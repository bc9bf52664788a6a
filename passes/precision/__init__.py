"""Converting a graph to 16-bit floats, but for the nodes that need float32."""
