"""Builds a tiled kernel, by hand or in a pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from npulab.hw_model import ALIGNMENT, ChipLike, load_chip
from npulab.ir import Emitter, Graph, GraphBuilder, Node, SymDim, TensorType, Value, dims
from npulab.ir import verify as verify_graph
from npulab.ir.build.builder import name_outputs
from npulab.ir.core.graph import NOTHING
from npulab.ir.tile_program import ops as tile
from npulab.passes.tile.placement import place
from npulab.support.errors import InputError

_PLACEMENT = (tile.ADDRESS, tile.SLOT, tile.BUFFERS, tile.RAW, tile.RAW_OFFSET)


def chip_record(chip: ChipLike) -> dict[str, Any]:
    """What a kernel keeps of its chip, so that it can be verified and run without the hardware model."""
    loaded = load_chip(chip)
    figures = {name: getattr(loaded, name) for name in ("name", "buffers", "paths", "cube_cores", "vector_cores")}
    return figures | {"alignment": {name: ALIGNMENT[name] for name in loaded.buffers}}


class TileBuilder(GraphBuilder):
    """Builds one kernel. Its inputs, and its constants of more than one element, lie in global memory.

    Beside an op's attributes, `op` takes the place of its result: `address`, `buffers` and `slot`, or `raw` and
    `raw_offset`. Tiles without one are placed when the kernel is built.
    """

    def __init__(self, name: str = "kernel", chip: ChipLike = "910b2") -> None:
        super().__init__(name, "tile")
        self.chip = chip_record(chip)
        self._weights: dict[Value, Value] = {}
        self._depth = 0

    def constant(self, array: Any, dtype: Any = None, *, name: str | None = None) -> Value:
        constant = super().constant(array, dtype, name=name)
        if constant.type.size == 1:
            return constant
        inner = Value(constant.name, TensorType(constant.dtype, constant.shape))
        self._weights[inner] = constant
        return inner

    def add(self, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any] = NOTHING, **options: Any) -> Node:
        node = super().add(op, inputs, {key: item for key, item in attrs.items() if key not in _PLACEMENT}, **options)
        marks = {key: attrs[key] for key in _PLACEMENT if key in attrs}
        if isinstance(marks.get(tile.RAW), Value):
            marks[tile.RAW] = marks[tile.RAW].name
        if marks:
            self.nodes[-1] = node = replace(node, outputs=(replace(node.output, marks=marks),))
        return node

    def loop(
        self, count: int | SymDim, body: Callable[..., Any], *carried: Value, cores: int = 1, index: str | None = None
    ) -> Any:
        """Run `body(i, *carried)` for each i below `count`. It gives the next versions of the carried tensors.

        The body is called once, with a symbol for i, and may read whatever has been made before it.
        """
        index = index or "ijklmn"[self._depth % 6] * (1 + self._depth // 6)
        first = len(self.nodes)
        inner = [Value(self.value_names.fresh(value.name), value.type) for value in carried]
        self._depth += 1
        try:
            results = body(dims.symbol(index), *inner)
        finally:
            self._depth -= 1
            nodes, self.nodes[first:] = self.nodes[first:], []
        outputs = (results,) if isinstance(results, Value) else tuple(results or ())
        if len(outputs) != len(carried):
            raise InputError(f"the loop carries {len(carried)} tensors, but its body gives {len(outputs)}")
        own = {value.name for value in inner}.union(value.name for node in nodes for value in node.outputs)
        read = {value.name: value for node in nodes for value in node.operands if value.data is None}
        captured = [value for name, value in read.items() if name not in own]
        graph = Graph(index, (*inner, *captured), tuple(nodes), outputs, "tile")
        attrs = {"body": graph, "index": index, "count": count, "cores": cores}
        names = [value.name for value in carried]
        versions = self.add(tile.LOOP, [*carried, *captured], attrs, name=f"for_{index}", outputs=names).outputs
        return versions[0] if len(versions) == 1 else versions

    def body(self, *outputs: Value, verify: bool = True) -> Graph:
        """The graph that the kernel holds. Without `verify` nothing is checked, and no tile is placed."""
        graph = super().build(*outputs, verify=False)
        graph = replace(graph, inputs=(*graph.inputs, *self._weights))
        if not verify:
            return graph
        verify_graph(graph)
        return place(graph, self.chip)

    def call(self, builder: Emitter, *operands: Any, outputs: Sequence[Value]) -> Any:
        """Add the kernel to a larger graph, with an operand for each input. Gives its result, or a tuple of them."""
        weights = [builder.constant(each.data, name=each.name) for each in self._weights.values()]
        return builder.op(tile.KERNEL, *operands, *weights, name=self.name, body=self.body(*outputs), chip=self.chip)

    def build(self, *outputs: Value, verify: bool = True, **named: Value) -> Graph:
        """A graph of this one kernel. With `verify=False` a broken one is let through, and no tile is placed."""
        body = self.body(*outputs, *named.values(), verify=verify)
        inputs = body.inputs[: len(body.inputs) - len(self._weights)]
        results = tuple(Value(value.name, value.type) for value in body.outputs)
        attrs = {"body": body, "chip": self.chip, "source": None}
        kernel = Node(self.name, tile.KERNEL, (*inputs, *self._weights.values()), results, attrs)
        graph = Graph(self.name, inputs, (kernel,), results, "tile")
        if verify:
            verify_graph(graph)
        return name_outputs(graph, [value.name for value in results[: len(results) - len(named)]] + list(named))
