"""A graph against its narrowed form: how far it moved, and in which layer."""
