"""Writes the loops of small tiled kernels out, iteration by iteration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from npulab.ir import Graph, Node, SymDim, Value, dims
from npulab.ir.build.builder import Names
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.iterations import Space
from npulab.ir.tile_program.verifier import verified_program
from npulab.passes.base import Context, Pass


@dataclass(frozen=True)
class UnrollTiles(Pass):
    """Unroll each kernel that comes to at most `max_nodes` ops. Each op keeps its core, in a mark."""

    name = "unroll-tiles"
    exact = True

    max_nodes: int = 2048

    def run(self, graph: Graph, context: Context) -> Graph:
        nodes = tuple(self._unrolled(node, context) if node.op == tile.KERNEL else node for node in graph.nodes)
        return graph if nodes == graph.nodes else replace(graph, nodes=nodes)

    def _unrolled(self, kernel: Node, context: Context) -> Node:
        body: Graph = kernel.attrs["body"]
        if not any(node.op == tile.LOOP for node in body.nodes):
            return kernel
        space = Space()
        size = sum(space(step.loop).count for step in verified_program(body, kernel.attrs["chip"])[0].walk())
        if size > self.max_nodes:
            context.note(
                f"{kernel!r} keeps its loops: unrolled it has {size:,} ops, and the limit is {self.max_nodes:,}"
            )
            return kernel
        unroller = _Unroller(body)
        outputs = unroller.inline(body, body.inputs, {}, None)
        return replace(
            kernel, attrs={**kernel.attrs, "body": replace(body, nodes=tuple(unroller.nodes), outputs=outputs)}
        )


class _Unroller:
    def __init__(self, body: Graph) -> None:
        self.nodes: list[Node] = []
        self._value_names, self._node_names = Names(value.name for value in body.inputs), Names()
        self._constants: dict[Value, Value] = {}

    def inline(
        self, graph: Graph, operands: tuple[Value, ...], indices: Mapping[str, int], core: int | None
    ) -> tuple[Value, ...]:
        """Add a copy of the graph's nodes for one iteration, and give its outputs."""
        env = dict(zip((value.name for value in graph.inputs), operands))
        suffix = "".join(f".{position}" for position in indices.values())

        def now(value: Value) -> Value:
            if value.data is not None and value not in self._constants:
                self._constants[value] = replace(value, name=self._value_names.fresh(value.name))
            return env[value.name] if value.data is None else self._constants[value]

        for node in graph.nodes:
            inputs = tuple(value and now(value) for value in node.inputs)
            own_core = node.marks.get(tile.CORE, 0) if core is None else core
            if node.op == tile.LOOP:
                results = self._iterations(node, tuple(filter(None, inputs)), indices, own_core)
            else:
                marks = _settled(node.output.marks, indices)
                if tile.RAW in marks:
                    marks[tile.RAW] = env[marks[tile.RAW]].name
                results = (Value(self._value_names.fresh(node.output.name + suffix), node.output.type, marks=marks),)
                name, attrs = self._node_names.fresh(node.name + suffix), _settled(node.attrs, indices)
                on_core = {**node.marks, tile.CORE: own_core} if own_core else node.marks
                self.nodes.append(Node(name, node.op, inputs, results, attrs, marks=on_core))
            env.update(zip((value.name for value in node.outputs), results))
        return tuple(map(now, graph.outputs))

    def _iterations(
        self, loop: Node, operands: tuple[Value, ...], indices: Mapping[str, int], core: int
    ) -> tuple[Value, ...]:
        attrs, carried = loop.attrs, operands[: len(loop.outputs)]
        for position in range(_settled(attrs["count"], indices)):
            inner, inputs = {**indices, attrs["index"]: position}, (*carried, *operands[len(carried) :])
            carried = self.inline(attrs["body"], inputs, inner, core + position % attrs["cores"])
        return carried


def _settled(item: Any, indices: Mapping[str, int]) -> Any:
    if isinstance(item, Mapping):
        return {key: _settled(part, indices) for key, part in item.items()}
    if isinstance(item, tuple):
        return tuple(_settled(part, indices) for part in item)
    return dims.substitute(item, indices) if isinstance(item, SymDim) else item
