"""Keeps track of names while an ONNX graph is read: its own, those around it, and those of inlined bodies."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnx import AttributeProto, GraphProto

from npulab.frontends.onnx.protos import defined_names
from npulab.ir import Emitter, TensorType, Value
from npulab.ir.build.builder import Names
from npulab.support.errors import GraphError, UnsupportedError

# Stands for what an unsupported node would have made, so that reading can go on and find the rest.
UNREADABLE = Value("", TensorType("bool", None))

Tensors = tuple[Value, ...]


class _Reserved(Names):
    """Keeps the model's own names free until they are asked for."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self._waiting = set(self.taken)

    def fresh(self, wish: str) -> str:
        if wish not in self._waiting:
            return super().fresh(wish)
        self._waiting.remove(wish)
        return wish


class Body(Emitter):
    """One IR graph in the making. What it reads from the graphs around it becomes further inputs."""

    def __init__(self, graph: GraphProto, blurred: bool = False, careful: bool = False) -> None:
        super().__init__()
        self.proto = graph
        self.value_names = _Reserved(defined_names(graph))
        self.node_names = _Reserved(node.name for node in graph.node)
        # Whether captured values lose their shapes, for a body that does not fit the ones that they have.
        self.blurred = blurred
        # Inside such a second attempt there is no third, which would double the work at each depth.
        self.careful = careful
        self.captures: dict[Value, Value] = {}
        self._copies: dict[Value, Value] = {}

    def capture(self, outer: Value) -> Value:
        # Small constants are axes and shapes, which are more use inside.
        inline = outer.data is not None and outer.elements is not None and not self.blurred
        inner = self._copies if inline else self.captures
        if outer not in inner:
            kind = TensorType(outer.dtype, None) if self.blurred else outer.type
            inner[outer] = Value(self.value_names.fresh(outer.name), kind, outer.data if inline else None)
        return inner[outer]


@dataclass
class Scope:
    """The names that one ONNX graph or function body sees. Inlined bodies share their caller's `body`."""

    body: Body
    opsets: Mapping[str, int]
    outer: Scope | None = None
    path: tuple[str, ...] = ()  # the nodes within which it lies
    # In a function: its caller's attributes, the prefix of its inner names, and the caller's names for its results.
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    results: Mapping[str, str] = field(default_factory=dict)
    values: dict[str, Value | None] = field(default_factory=dict)
    sequences: dict[str, Tensors] = field(default_factory=dict)

    def wish(self, name: str) -> str:
        return self.results.get(name) or self.prefix + name

    def define(self, name: str, value: Value | Tensors | None, maker: str) -> None:
        if name in self.values or name in self.sequences:
            raise GraphError(f"{maker}: {name!r} has a second producer")
        if isinstance(value, tuple):
            self.sequences[name] = value
        else:
            self.values[name] = value

    def has_sequence(self, name: str) -> bool:
        is_outer = name not in self.values and self.outer is not None and self.outer.has_sequence(name)
        return is_outer or name in self.sequences

    def read_sequence(self, name: str) -> Tensors:
        if name in self.sequences or self.outer is None:
            return self.sequences[name]
        tensors = self.outer.read_sequence(name)
        return tensors if self.outer.body is self.body else tuple(map(self.body.capture, tensors))

    def read(self, name: str, reader: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if name in self.sequences:
            raise UnsupportedError(f"a sequence that {reader} takes whole")
        if self.outer is None:
            raise GraphError(f"{reader}: it reads {name!r}, which nothing makes")
        value = self.outer.read(name, reader)
        if value is None or value is UNREADABLE or self.outer.body is self.body:
            return value
        return self.body.capture(value)
