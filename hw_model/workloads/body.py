"""The body of a decomposed node as the launches that its ops would make, and what passes between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from npulab.hw_model.allocation.sizes import is_view, known_values, settle
from npulab.hw_model.fused_nodes.loading import is_packed
from npulab.hw_model.workloads.describe import describe
from npulab.hw_model.workloads.launch import DESCRIBERS, Launch
from npulab.ir import Node, Value
from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.build.inlining import inlined
from npulab.ir.core.definition import ANY_DECOMPOSED


class Body:
    """`launches` has each node that does work at run time, in order. Fusing takes nodes out of it."""

    def __init__(self, node: Node) -> None:
        assert node.decomposition is not None
        by_body = DESCRIBERS.find(ANY_DECOMPOSED, node.attrs)
        graph = inlined(node.decomposition, lambda inner: DESCRIBERS.get(inner) is by_body)
        self.graph, _ = settle(without_dead_nodes(graph), [value.type for value in node.operands])
        self.outer = dict(zip((value.name for value in self.graph.inputs), node.operands))
        # Quantized weights stay packed in memory, which is their purpose, so no compiler works on them beforehand.
        constant = [name for name, value in self.outer.items() if value.is_constant and not is_packed(value)]
        self.known = known_values(self.graph, constant)
        self.launches: dict[Node, list[Launch]] = {
            each: [launch for launch in describe(each) if launch.part != "TransData"]
            for each in self.graph.nodes
            if not self._is_alias(each) and any(v.type.size and v.name not in self.known for v in each.outputs)
        }
        self._readers: dict[str, list[Node | None]] = defaultdict(list)
        for each in self.launches:
            for name in {self.stored(value).name for value in each.operands}:
                self._readers[name].append(each)
        for value in self.graph.outputs:
            self._readers[self.stored(value).name].append(None)

    @staticmethod
    def _is_alias(node: Node) -> bool:
        return is_view(node) or (node.op == "Cast" and node.operands[0].dtype == node.output.dtype)

    def stored(self, value: Value) -> Value:
        """The tensor whose bytes a value is a view of."""
        while (maker := self.graph.producers.get(value.name)) and self._is_alias(maker):
            value = maker.operands[0]
        return value

    def maker(self, value: Value) -> Node | None:
        """The node that works a value out at run time."""
        maker = self.graph.producers.get(self.stored(value).name)
        return maker if maker in self.launches else None

    def readers(self, value: Value) -> list[Node | None]:
        """None stands for whatever reads the body's results."""
        return self._readers[self.stored(value).name]

    def escaping(self, nodes: Iterable[Node]) -> list[Value]:
        """Their results that something else reads."""
        inside = dict.fromkeys(nodes)
        return [v for each in inside for v in each.outputs if any(r not in inside for r in self.readers(v))]

    def outside(self, value: Value | None) -> Value | None:
        """The node's own operand behind a value."""
        return value and self.outer.get(self.stored(value).name)
