"""Puts the other nodes in order, by the time that narrowing each saves and the error that it adds."""
