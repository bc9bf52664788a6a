"""The wiring style of CANN's graph tests: nodes with declared ports first, then the edges between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from npulab.ir.analysis.inference import with_input_types
from npulab.ir.analysis.order import topological
from npulab.ir.analysis.verifier import verify as verify_graph
from npulab.ir.build.builder import FluentBuilder, completed_attributes, name_outputs
from npulab.ir.core import dtypes
from npulab.ir.core.definition import OPS
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.marks import WIRING_FAULTS
from npulab.ir.core.types import TensorType
from npulab.support.errors import GraphError, InputError, ShapeError

_CONSTANTS = ("Const", "Constant")
_BOUNDARY = ("Data", "NetOutput", *_CONSTANTS)
_CONTROL_INDEX = -1


@dataclass(slots=True)
class Port:
    """One port's own descriptor, which may be changed until `build`. As in CANN, -1 is unknown and [-2] any rank."""

    name: str
    dtype: Any
    shape: Sequence[Any] | None
    format: str
    origin_dtype: Any
    origin_shape: Sequence[Any] | None
    origin_format: str

    def __setattr__(self, name: str, item: Any) -> None:
        # The origin follows along until it is set apart.
        origin = f"origin_{name}"
        if hasattr(self, origin) and getattr(self, origin) is getattr(self, name):
            object.__setattr__(self, origin, item)
        object.__setattr__(self, name, item)

    @property
    def type(self) -> TensorType:
        stored = _described(self.dtype, self.shape, self.format)
        origin = _described(self.origin_dtype, self.origin_shape, self.origin_format)
        return stored if origin == stored else replace(stored, origin=origin)


def _described(dtype: Any, shape: Sequence[Any] | None, format: str) -> TensorType:
    if shape is None or list(shape) == [-2]:
        return TensorType(dtype, None, format)
    return TensorType(dtype, [None if size == -1 else size for size in shape], format)


@dataclass(eq=False)
class WiredNode:
    name: str
    op: str
    inputs: list[Port]
    outputs: list[Port]
    attrs: dict[str, Any]
    sources: dict[int, Value | tuple[WiredNode, int]] = field(default_factory=dict, repr=False)
    after: list[WiredNode] = field(default_factory=list, repr=False)


class GraphBuilder(FluentBuilder):
    """Builds a graph fluently (`input`, `constant`, `op`), or by wiring (`add_node` and the edges), or both."""

    def __init__(self, name: str = "graph", level: str = "graph") -> None:
        super().__init__(name, level)
        self._wired: dict[str, WiredNode] = {}
        self._faults: list[str] = []
        self._values: dict[tuple[str, int], Value] = {}

    def add_node(
        self,
        name: str,
        op: str,
        inputs: int | Iterable[str] = 0,
        outputs: int | Iterable[str] = 1,
        format: str = "ND",
        dtype: Any = "float32",
        shape: Sequence[Any] | None = None,
        **attrs: Any,
    ) -> WiredNode:
        """Add an unlinked node with so many ports, or ports of these names, each with a descriptor of its own."""
        if name in self.node_names.taken:
            raise GraphError(f"the node name {name!r} is taken")
        self.node_names.fresh(name)
        self.value_names.taken.add(name)

        def ports(spec: int | Iterable[str], prefix: str) -> list[Port]:
            names = [f"{prefix}{index}" for index in range(spec)] if isinstance(spec, int) else list(spec)
            sizes = None if shape is None else tuple(shape)
            return [Port(port, dtype, sizes, format, dtype, sizes, format) for port in names]

        self._wired[name] = WiredNode(name, op, ports(inputs, "x"), ports(outputs, "y"), attrs)
        return self._wired[name]

    def add_data_edge(
        self, source: WiredNode | Value | str, output: int | str, target: WiredNode | str, input: int | str
    ) -> None:
        """Link an output port to an input port, by index or name. An index of -1 at both ends is a control edge."""
        if output == input == _CONTROL_INDEX and not isinstance(source, Value):
            return self.add_control_edge(source, target)
        end = self._find(target)
        port = self._port_index(end, end.inputs, input, "input")
        link: Value | tuple[WiredNode, int] | None = None
        if isinstance(source, Value):
            link = source
        elif (index := self._port_index(start := self._find(source), start.outputs, output, "output")) is not None:
            link = start, index
        if link is None or port is None:
            return None
        if port in end.sources:
            first, second = ((s if isinstance(s, Value) else s[0]).name for s in (end.sources[port], link))
            self._faults.append(
                f"{end.op} node {end.name!r}: input {port} has a second producer, {second!r} after {first!r}"
            )
        end.sources.setdefault(port, link)
        return None

    def add_control_edge(self, source: WiredNode | str, target: WiredNode | str) -> None:
        self._find(target).after.append(self._find(source))

    def output_of(self, node: WiredNode | str, index: int = 0) -> Value:
        """A wired node's output as a value, for the fluent style. Its descriptor is fixed from here on."""
        wired = self._find(node)
        if (wired.name, index) not in self._values:
            if not 0 <= index < len(wired.outputs):
                raise GraphError(f"{wired.op} node {wired.name!r} has no output {index}")
            self._values[wired.name, index] = self._declared_output(wired, index)
        return self._values[wired.name, index]

    def build(self, *outputs: Value, verify: bool = True, **named: Value) -> Graph:
        """The graph. NetOutput's inputs come first among its outputs; `verify=False` lets a broken one through."""
        if not self._wired:
            return super().build(*outputs, verify=verify, **named)
        fixed = dict(self._values)
        try:
            graph = self._assemble((*outputs, *named.values()))
        finally:
            self._values = fixed  # descriptors stay open to change for another build
        if verify:
            verify_graph(graph)
            graph = with_input_types(graph, [value.type for value in graph.inputs])
        kept = graph.outputs[: len(graph.outputs) - len(named)]
        return name_outputs(graph, [value.name for value in kept] + list(named))

    def _assemble(self, more_outputs: tuple[Value, ...]) -> Graph:
        wired = list(self._wired.values())
        data = [node for node in wired if node.op == "Data"]
        data = [node for _, node in sorted(enumerate(data), key=lambda pair: pair[1].attrs.get("index", pair[0]))]
        ends = [node for node in wired if node.op == "NetOutput"]
        faults = list(self._faults)
        nodes = [self._node(node, faults) for node in wired if node.op not in _BOUNDARY]
        results = [value for node in ends for value in self._operands(node, faults) if value is not None]
        return Graph(
            self.name,
            (*map(self.output_of, data), *self.inputs),
            topological([*nodes, *self.nodes]),
            (*results, *more_outputs),
            self.level,
            tuple(name for node in ends for name in self._waits(node)),
            {WIRING_FAULTS: faults} if faults else {},
        )

    def _node(self, node: WiredNode, faults: list[str]) -> Node:
        attrs, marks = node.attrs, {}
        operands = self._operands(node, faults)
        if node.op in OPS:
            own = OPS[node.op].attributes
            marks = {key: item for key, item in attrs.items() if key.startswith("_") and key not in own}
            attrs = {key: item for key, item in attrs.items() if key not in marks}
            if "num_outputs" in own and len([value for value in operands if value]) == 1:
                attrs.setdefault("num_outputs", len(node.outputs))
            with suppress(ShapeError):  # the verifier reports it
                attrs = dict(completed_attributes(OPS[node.op], operands, attrs))
            while operands and operands[-1] is None:
                operands.pop()
        results = tuple(self.output_of(node, index) for index in range(len(node.outputs)))
        return Node(node.name, node.op, tuple(operands), results, attrs, self._waits(node), marks)

    def _operands(self, node: WiredNode, faults: list[str]) -> list[Value | None]:
        operands: list[Value | None] = []
        for index, port in enumerate(node.inputs):
            link = node.sources.get(index)
            value = self.output_of(*link) if isinstance(link, tuple) else link
            if value and not (port.type.agrees_with(value.type) and port.format == value.type.format):
                faults.append(
                    f"{node.op} node {node.name!r}: the ends of an edge disagree: "
                    f"input {index} is {port.type}, but {value.name!r} is {value.type}"
                )
            operands.append(value)
        return operands

    def _waits(self, node: WiredNode) -> tuple[str, ...]:
        """Control edges into the node. Data and Const are no nodes here, so edges through them pass along."""
        through = [link[0] for link in node.sources.values() if isinstance(link, tuple) and link[0].op in _BOUNDARY]
        pending, seen = [*node.after, *through], {}
        while pending:
            source = pending.pop(0)
            if source.name not in seen:
                seen[source.name] = source
                pending += source.after if source.op in _BOUNDARY else []
        return tuple(name for name, source in seen.items() if source.op not in _BOUNDARY)

    def _find(self, node: WiredNode | str) -> WiredNode:
        name = node if isinstance(node, str) else node.name
        if name not in self._wired or (not isinstance(node, str) and self._wired[name] is not node):
            raise GraphError(f"this builder has no wired node {name!r}")
        return self._wired[name]

    def _port_index(self, node: WiredNode, ports: list[Port], port: int | str, side: str) -> int | None:
        names = [each.name for each in ports]
        if port in names:
            return names.index(str(port))
        if isinstance(port, int) and 0 <= port < len(ports):
            return port
        self._faults.append(f"{node.op} node {node.name!r}: an edge uses {side} {port!r}, but it has {len(ports)}")
        return None

    def _declared_output(self, node: WiredNode, index: int) -> Value:
        name = node.name if len(node.outputs) == 1 else f"{node.name}:{index}"
        declared = node.outputs[index].type
        if node.op not in _CONSTANTS:
            return Value(name, declared)
        if "value" not in node.attrs:
            if not declared.is_static:
                raise InputError(f"{node.op} node {node.name!r} needs a value, or a fixed shape to fill with zeros")
            array = np.zeros(declared.static_shape, declared.dtype)
        elif isinstance(array := node.attrs["value"], np.ndarray | np.generic):
            array = np.asarray(array)
        else:
            array = np.asarray(array).astype(dtypes.as_dtype(declared.dtype))
        constant = Value.of(name, array)
        if declared.shape is not None and not declared.agrees_with(constant.type):
            raise GraphError(f"{node.op} node {node.name!r} is declared {declared} but holds {constant.type}")
        return replace(constant, type=replace(constant.type, format=declared.format, origin=declared.origin))
