"""A graph against the tensors that a device dumped."""
