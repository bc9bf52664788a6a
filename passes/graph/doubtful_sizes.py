"""Finds where inferred sizes may be wrong.

A Reshape reads a 0 in its target as "copy the input's size". Inference takes a computed entry `n` to mean n, which
fails when n is 0 and the input has another size there. Inference also takes sizes never to wrap, which a large
multiple of one in int32 may do, and runtimes disagree on a few sizes. Rules that lean on sizes stay clear of what
follows from any of these.
"""

from __future__ import annotations

from npulab.ir import Graph, Node, SymDim, Value, dims
from npulab.ir.core import dtypes
from npulab.ir.ops.rules import size_list
from npulab.passes.graph.portable import has_disputed_size
from npulab.passes.rewrite import Rewriter


def sizes_hold(node: Node, rw: Rewriter) -> bool:
    """Whether the node's inferred sizes, and its operands', are right for every input that the graph accepts."""
    return node.name not in rw.once(_doubted_nodes)


def _doubted_nodes(graph: Graph) -> set[str]:
    """A later node may show that a size is never 0, so a first walk that leaves doubts is followed by another."""
    nonzero: set[dims.Atom] = set()
    return _doubted_given(graph, nonzero) and _doubted_given(graph, nonzero)


def _doubted_given(graph: Graph, nonzero: set[dims.Atom]) -> set[str]:
    nodes: set[str] = set()
    values: set[str] = set()
    for node in graph.nodes:
        follows = any(value.name in values for value in node.operands)
        is_open = has_disputed_size(node) or any(map(_may_wrap, node.outputs))
        if follows or is_open or (node.op == "Reshape" and _may_copy(node, nonzero)):
            nodes.add(node.name)
            values.update(value.name for value in node.outputs)
    return nodes


def _may_wrap(value: Value) -> bool:
    if not value.elements:
        return False
    factors = [factor for size in value.elements if isinstance(size, SymDim) for factor in size.terms.values()]
    return any(abs(factor) >= (2**12 if value.dtype == dtypes.INT32 else 2**32) for factor in factors)


def _may_copy(node: Node, nonzero: set[dims.Atom]) -> bool:
    """Whether the Reshape can run with a computed 0 that copies another size. Adds what it shows to be nonzero."""
    x, target = node.operands[0], size_list(node.operands[1]) or ()
    open_entries = [size for size in target if type(size) is not int or size <= 0]
    has_one_symbol = len(open_entries) == 1 and isinstance(open_entries[0], SymDim)
    if has_one_symbol and x.shape is not None and dims.product(x.shape) == dims.product(target):
        return False  # where that size is 0 the input is empty, and a copy of any other would not fit
    for axis, size in enumerate(target):
        if node.attrs["allowzero"] or not isinstance(size, SymDim) or dims.at_least(size, 1):
            continue
        if x.shape is None:
            return True
        copied = x.shape[axis] if axis < len(x.shape) else 0
        is_zero_too = copied is not None and copied // size * size == copied
        if not is_zero_too and not _factors(size) <= nonzero:
            return True
    if -1 in target:
        # A -1 beside a size of 0 is an error, so no accepted input has one.
        for entry, size in zip(target, node.output.shape or ()):
            if entry != -1 and isinstance(size, SymDim):
                nonzero |= _factors(size)
    return False


def _factors(size: SymDim) -> set[dims.Atom]:
    """The size is 0 just where one of these is."""
    return set(next(iter(size.terms))) if len(size.terms) == 1 else {dims.Atom(size.text, "sum")}
