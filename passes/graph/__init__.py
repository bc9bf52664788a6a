"""Passes that keep a graph standard ONNX."""

from npulab.passes.base import Engine, Pass, Stage
from npulab.passes.graph.dead_code import DeadCode
from npulab.passes.graph.fold_constants import FoldConstants

ENGINES = (Engine("graph", {Stage.INITIALIZE: [DeadCode()], Stage.ORIGINAL_GRAPH: [FoldConstants()]}),)
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = ()
