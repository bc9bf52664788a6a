"""The kinds of kernel, with their tilings and their prices."""
