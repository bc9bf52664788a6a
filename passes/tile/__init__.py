"""Passes that lower a graph to the tile level."""

from npulab.passes.base import Engine, Pass

ENGINES: tuple[Engine, ...] = ()
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = ()
