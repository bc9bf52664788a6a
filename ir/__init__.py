"""The graph IR. It needs NumPy alone. Importing this package registers the ops of every level."""

import npulab.ir.contrib
import npulab.ir.functions
import npulab.ir.loop_nest
import npulab.ir.ops
import npulab.ir.sharding
import npulab.ir.tile_program  # noqa: F401
from npulab.ir.analysis.binding import Shapes, bind_symbols, input_shapes, specialize
from npulab.ir.analysis.verifier import verify
from npulab.ir.build.builder import Emitter
from npulab.ir.build.wiring import GraphBuilder
from npulab.ir.core.definition import OPS, Trait, has_trait
from npulab.ir.core.dtypes import Array, DType
from npulab.ir.core.graph import LEVELS, Graph, Node, Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Dim, Shape, SymDim

__all__ = [
    "LEVELS",
    "OPS",
    "Array",
    "DType",
    "Dim",
    "Emitter",
    "Graph",
    "GraphBuilder",
    "Node",
    "Shape",
    "Shapes",
    "SymDim",
    "TensorType",
    "Trait",
    "Value",
    "bind_symbols",
    "has_trait",
    "input_shapes",
    "specialize",
    "verify",
]
