"""Replaces computed shapes with what inference knows of them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from npulab.ir import Graph, Node, SymDim, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.passes.graph.doubtful_sizes import sizes_hold
from npulab.passes.graph.matching import reshape_target
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

Places = dict[SymDim, tuple[Value, int]]


@dataclass(frozen=True)
class ShapeArithmetic(TensorRewrite):
    """Make known sizes and Reshape targets constants, and read symbolic sizes straight from the graph's inputs."""

    name = "shape-arithmetic"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if has_trait(node, Trait.CONTROL) or not sizes_hold(node, rw):
            return None
        return _from_elements(node, rw) or (_plain_reshape(node, rw) if node.op == "Reshape" else None)


def _from_elements(node: Node, rw: Rewriter) -> Value | None:
    result, elements = node.output, node.output.elements
    if len(node.outputs) > 1 or elements is None or result.dtype in dtypes.FLOATS or not result.type.is_static:
        return None
    if all(isinstance(element, int) for element in elements):
        return rw.constant(np.array(elements, result.dtype).reshape(result.type.static_shape))
    places = rw.once(_places)
    if result.dtype != dtypes.INT64 or not all(type(size) is int or size in places for size in elements):
        return None
    if result.rank not in (0, 1) or _is_direct(node, rw):
        return None
    pieces = _pieces(elements, places, rw)
    if node.op == "Shape" and len(pieces) > 1:
        return None  # one node is the shorter way
    if result.rank == 0:
        return rw.add("Squeeze", pieces).output
    return pieces[0] if len(pieces) == 1 else rw.add("Concat", pieces, {"axis": 0}).output


def _places(graph: Graph) -> Places:
    """For each symbolic size, the first input and axis that has it."""
    places: Places = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, SymDim):
                places.setdefault(size, (value, axis))
    return places


def _input_names(graph: Graph) -> set[str]:
    return {value.name for value in graph.inputs}


def _is_direct(node: Node, rw: Rewriter) -> bool:
    """Whether the node already is as short a way from the inputs' shapes as `_pieces` would make."""
    if node.op == "Shape":
        return node.operands[0].name in rw.once(_input_names)
    sources = [rw.producer(value, "Shape") for value in node.operands if value.data is None]
    return node.op in ("Squeeze", "Concat") and all(source and _is_direct(source, rw) for source in sources)


def _pieces(elements: tuple[Any, ...], places: Places, rw: Rewriter) -> list[Value]:
    """Constants, and runs of an input's shape, that make up a list of sizes."""

    def run_of(entry: tuple[int, Any]) -> tuple[Value, int] | None:
        index, size = entry
        return (places[size][0], places[size][1] - index) if size in places else None

    pieces = []
    for run, entries in groupby(enumerate(elements), run_of):
        indices, sizes = zip(*entries)
        if run is None:
            pieces.append(rw.constant(sizes, dtypes.INT64))
        else:
            x, start, end = run[0], run[1] + indices[0], run[1] + indices[-1] + 1
            pieces.append(rw.op("Shape", x, start=start, end=None if end == x.rank else end))
    return pieces


def _plain_reshape(node: Node, rw: Rewriter) -> Replacement:
    (x, target), shape = node.operands, node.output.shape
    if target.data is not None or shape is None or target.elements is None:
        return None
    if found := reshape_target(x, shape):
        return rw.add("Reshape", [x, found[0]], {"allowzero": found[1]})
    if node.attrs["allowzero"]:
        return None
    # A -1 that the model itself has is as safe as it was.
    own = dict(enumerate(x.shape or ()))
    entries = [0 if isinstance(size, SymDim) and size == own.get(i) else size for i, size in enumerate(target.elements)]
    if all(type(entry) is int for entry in entries):
        return rw.add("Reshape", [x, entries])
    # No entry copies a size. Say so, since the nodes that show it may go.
    copies_nothing = not {0, -1, None} & set(target.elements) and None not in shape
    return rw.op("Reshape", x, target, allowzero=1) if copies_nothing else None
