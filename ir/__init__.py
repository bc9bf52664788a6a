"""The graph IR. It needs NumPy alone."""

from npulab.ir.binding import Shapes, bind_symbols, input_shapes, specialize
from npulab.ir.builder import Emitter
from npulab.ir.dims import Dim, Shape, SymDim
from npulab.ir.dtypes import Array, DType
from npulab.ir.errors import (
    ExecutionError,
    GraphError,
    InputError,
    LimitError,
    NpulabError,
    ShapeError,
    UnsupportedError,
)
from npulab.ir.graph import LEVELS, Graph, Node, Value
from npulab.ir.ops import OPS, Trait, has_trait
from npulab.ir.types import TensorType
from npulab.ir.verifier import verify
from npulab.ir.wiring import GraphBuilder

__all__ = [
    "LEVELS",
    "OPS",
    "Array",
    "DType",
    "Dim",
    "Emitter",
    "ExecutionError",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "InputError",
    "LimitError",
    "Node",
    "NpulabError",
    "Shape",
    "ShapeError",
    "Shapes",
    "SymDim",
    "TensorType",
    "Trait",
    "UnsupportedError",
    "Value",
    "bind_symbols",
    "has_trait",
    "input_shapes",
    "specialize",
    "verify",
]
