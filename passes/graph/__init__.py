"""Passes that keep a graph standard ONNX."""

from npulab.passes.base import Engine, Pass, Stage
from npulab.passes.graph.common_subexpressions import CommonSubexpressions
from npulab.passes.graph.dead_code import DeadCode
from npulab.passes.graph.fold_constants import FoldConstants
from npulab.passes.graph.identities import Identities
from npulab.passes.graph.shape_arithmetic import ShapeArithmetic

_CLEAN_UP = (ShapeArithmetic(), FoldConstants(), Identities(), CommonSubexpressions())

ENGINES = (Engine("graph", {Stage.INITIALIZE: [DeadCode()], Stage.ORIGINAL_GRAPH: _CLEAN_UP}),)
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = ()
