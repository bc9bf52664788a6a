"""Reads If, Loop and Scan: what their subgraphs capture by name becomes operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx import GraphProto

from npulab.frontends.onnx.annotations import read_annotations
from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.reading.scope import UNREADABLE, Body, Scope
from npulab.frontends.onnx.tensors import declared_shape
from npulab.ir import Graph, TensorType, Value
from npulab.ir.build.builder import Names
from npulab.ir.core.marks import ONNX
from npulab.ir.ops.control import BRANCHES, decided, loop_counters, settled, slice_types
from npulab.ir.ops.rules import require
from npulab.support.errors import ShapeError, UnsupportedError

# Reads a graph's nodes into a scope, and gives its outputs.
Contents = Callable[[GraphProto, Scope], list[Value]]


class _Subgraph:
    """One subgraph, read for the given types of its own inputs."""

    def __init__(
        self,
        place: str,
        proto: GraphProto,
        types: Sequence[TensorType],
        outer: Scope,
        contents: Contents,
        blurred: bool = False,
    ) -> None:
        require(len(proto.input) == len(types), f"its body takes {len(proto.input)} inputs, but is given {len(types)}")
        body = Body(proto, blurred, careful=blurred or outer.body.careful)
        scope = Scope(body, outer.opsets, outer, (*outer.path, place), outer.attributes)
        inputs = tuple(Value(body.value_names.fresh(info.name), kind) for info, kind in zip(proto.input, types))
        for info, value in zip(proto.input, inputs):
            scope.define(info.name, value, "a subgraph's input")
        outputs = contents(proto, scope)
        if UNREADABLE in outputs:
            raise UnsupportedError(())
        self.captures = body.captures
        marks = {ONNX: {"notes": notes}} if (notes := read_annotations(proto)) else {}
        self.open = Graph(proto.name or "body", inputs, tuple(body.nodes), tuple(outputs), marks=marks)

    def closed(self, captured: Sequence[Value]) -> Graph:
        """The graph with an input for each of these outer values, whether it reads them or not."""
        names = Names([*self.open.values, *(value.name for value in self.captures.values())])
        inputs = [self.captures.get(value) or Value(names.fresh(value.name), value.type) for value in captured]
        return replace(self.open, inputs=(*self.open.inputs, *inputs))


def _read_if(node: Draft, scope: Scope, contents: Contents) -> Sequence[Value]:
    protos = [node.attrs[name] for name in BRANCHES]
    if (taken := decided(node.x)) is not None:
        # Exporters guard shape-dependent code so, and the other branch need not even fit the shapes.
        proto = protos[not taken]
        made = {name for each in proto.node for name in each.output}
        results = {info.name: wish for info, wish in zip(proto.output, node.outputs) if wish and info.name in made}
        inner = replace(scope, outer=scope, path=(*scope.path, node.name), results=results, values={}, sequences={})
        return contents(proto, inner)
    branches = []
    for name, proto in zip(BRANCHES, protos):
        place = f"{node.name}/{name}"
        try:
            branches.append(_Subgraph(place, proto, [], scope, contents))
        except ShapeError:
            if scope.body.careful:
                raise
            branches.append(_Subgraph(place, proto, [], scope, contents, blurred=True))
    captured = list(dict.fromkeys(value for branch in branches for value in branch.captures))
    attrs = {name: branch.closed(captured) for name, branch in zip(BRANCHES, branches)}
    return scope.body.add("If", [node.x, *captured], attrs, name=node.name, outputs=node.outputs).outputs


def _read_loop(node: Draft, scope: Scope, contents: Contents) -> Sequence[Value]:
    counters = node.attrs["body"].input[:2]
    require(len(counters) == 2, "its body must take an index and a condition")
    node.put(1, node.input(1))
    before = loop_counters([(None,) * len(declared_shape(info) or ()) for info in counters])
    return _read_rounds(node, scope, contents, before, _present(node.inputs[2:]), [])


def _read_scan(node: Draft, scope: Scope, contents: Contents) -> Sequence[Value]:
    if node.opset < 9:
        raise UnsupportedError(f"op Scan in opset {node.opset} (it is read from opset 9 on)")
    values, count = _present(node.inputs), node.attrs["num_scan_inputs"]
    require(0 < count <= len(values), f"it cannot scan {count} of {len(values)} inputs")
    after = slice_types(values[-count:], node.attrs.get("scan_input_axes"))
    return _read_rounds(node, scope, contents, [], values[:-count], after)


def _read_rounds(
    node: Draft,
    scope: Scope,
    contents: Contents,
    before: list[TensorType],
    start: list[Value],
    after: list[TensorType],
) -> Sequence[Value]:
    """The body is read again until its carried types hold in every round, since reading relies on shapes."""
    attempts = []

    def read(carried: list[TensorType]) -> Graph:
        attempts.append(_Subgraph(node.name, node.attrs["body"], [*before, *carried, *after], scope, contents))
        return attempts[-1].open

    settled((scope.path, node.name), start, read, 1 if before else 0)
    captured = list(attempts[-1].captures)
    attrs = node.attrs | {"body": attempts[-1].closed(captured), "num_captures": len(captured)}
    return scope.body.add(node.op, [*node.inputs, *captured], attrs, name=node.name, outputs=node.outputs).outputs


def _present(values: Sequence[Value | None]) -> list[Value]:
    require(None not in values, "an input is missing")
    return [value for value in values if value]


CONTROL_READERS = {"If": _read_if, "Loop": _read_loop, "Scan": _read_scan}
