"""What the cost model says of each choice: the time that narrowing a node saves, and the time of each Cast."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from npulab.hw_model import Chip
from npulab.hw_model.allocation.sizes import at_shapes, is_view, known_values
from npulab.hw_model.allocation.subgraphs import bodies
from npulab.hw_model.estimator import price_node
from npulab.ir import DType, Emitter, Graph, Node, Shapes, TensorType, Trait, Value, has_trait
from npulab.ir.core.dtypes import FLOAT32
from npulab.passes.precision.dataflow import Dataflow
from npulab.passes.precision.retyping import narrowed_node
from npulab.support.errors import NpulabError


class Prices:
    """In microseconds. A body counts as often as it runs."""

    def __init__(self, flow: Dataflow, chip: Chip, shapes: Shapes) -> None:
        # Choices must be ranked even for a dtype that the chip lacks.
        self._flow, self._chip = flow, replace(chip, missing_dtypes=())
        self._by_size: dict[int, float] = {}
        self.least_cast = self._cast(1)
        self.savings: dict[Node, float] = defaultdict(float)
        self.casts: dict[Value, float] = defaultdict(lambda: self.least_cast)
        self._add(flow.graph, at_shapes(flow.graph, shapes)[0], 1)

    def _add(self, graph: Graph, static: Graph, runs: int) -> None:
        known = known_values(static)
        for name, value in graph.values.items():
            if value.dtype == FLOAT32 and name in static.values:
                self.casts[value] = runs * self._cast(static.values[name].type.size)
        for node in graph.nodes:
            sized = static.node(node.name)
            if has_trait(node, Trait.CONTROL):
                for body in bodies(sized):
                    self._add(node.attrs[body.name], body.graph, runs * body.runs)
            elif node in self._flow.narrowed and not is_view(sized) and sized.output.name not in known:
                with suppress(NpulabError):  # what has no price still converts
                    saved = self._time(sized) - self._time(narrowed_node(sized, self._flow.dtype))
                    self.savings[node] = runs * max(saved, 0)

    def _cast(self, size: int) -> float:
        if size not in self._by_size:
            self._by_size[size] = self._time(_cast_node(max(size, 1), self._flow.dtype))
        return self._by_size[size]

    def _time(self, node: Node) -> float:
        is_empty = not any(value.type.size for value in node.outputs)
        return 0 if is_empty else sum(kernel.latency_us for kernel in price_node(node, self._chip))


def _cast_node(size: int, dtype: DType) -> Node:
    return Emitter().add("Cast", [Value("x", TensorType(FLOAT32, (size,)))], {"to": dtype})
