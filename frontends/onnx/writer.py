"""Writes a graph as an ONNX model, in the oldest opset from its source's on that can express it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from npulab.frontends.onnx.downgrade import TooOld, as_int64, downgrade
from npulab.frontends.onnx.draft import Draft
from npulab.frontends.onnx.header import output_shape, write_header
from npulab.frontends.onnx.schemas import NEWEST, OLDEST, Port, Schema, schema_of
from npulab.frontends.onnx.tensors import packed_bytes, write_type
from npulab.ir import OPS, Array, Emitter, Graph, Node, Value, verify
from npulab.ir.build.builder import Names, name_outputs
from npulab.ir.core import dtypes
from npulab.ir.core.layout import uses_layouts
from npulab.ir.core.marks import OPSET
from npulab.support.errors import InputError, UnsupportedError

# For graphs that did not come from ONNX.
DEFAULT_OPSET = 18
# Before this IR version every initializer had to be an input too.
_OLDEST_IR = 4


def to_onnx(graph: Graph) -> ModelProto:
    """The graph as a model in memory, with its weights inside."""
    model, weights = outline(graph)
    for tensor, array in zip(model.graph.initializer, weights):
        tensor.raw_data = bytes(packed_bytes(array))
    return model


def outline(graph: Graph) -> tuple[ModelProto, list[Array]]:
    """The model without its initializers' data, and that data in their order."""
    verify(graph)
    if graph.level != "graph":
        raise InputError(f"only the graph level can be written as ONNX; save a {graph.level} graph as .npug")
    if laid_out := next(filter(uses_layouts, graph.walk()), None):
        raise InputError(f"ONNX has no layouts, but {laid_out!r} uses one; save the graph as .npug")
    graph = name_outputs(graph, [value.name for value in graph.outputs])
    opset = max(graph.marks.get(OPSET, DEFAULT_OPSET), OLDEST)
    while True:
        writer, model = _Writer(graph, opset), ModelProto()
        writer.main_graph(graph, model.graph)
        if writer.missing:
            raise UnsupportedError(writer.missing)
        if writer.opset == opset:
            break
        opset = writer.opset
    model.opset_import.add(domain="", version=opset)
    model.ir_version = max(helper.find_min_ir_version_for(model.opset_import), _OLDEST_IR)
    write_header(model, graph)
    return model, list(writer.weights.values())


@dataclass(frozen=True)
class _Spelled:
    draft: Draft
    schema: Schema
    outputs: tuple[Value, ...]


class _Writer:
    """One attempt. It raises its opset when a node needs that, and then what it wrote before is void."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self.opset = opset
        self.missing: set[str] = set()
        self.weights: dict[str, Array] = {}
        # ONNX's subgraphs see the names around them, so every name in the model is unique.
        self.names = Names(graph.values)
        self._weight_names: dict[int, str] = {}

    def main_graph(self, graph: Graph, proto: GraphProto) -> None:
        names = {name: name for name, value in graph.values.items() if value.data is None}
        for value in graph.outputs:
            if value.data is not None:
                names[value.name], self.weights[value.name] = value.name, value.data
        proto.name = graph.name or "graph"
        proto.input.extend(_info(value.name, value, value.shape) for value in graph.inputs)
        proto.output.extend(_info(value.name, value, output_shape(graph, value)) for value in graph.outputs)
        self._nodes(graph, proto, names, own=graph.constants)
        for name, array in self.weights.items():
            proto.initializer.add(name=name, data_type=dtypes.CODES[array.dtype], dims=array.shape)

    def _subgraph(self, graph: Graph, captured: Sequence[str]) -> GraphProto:
        """A closed graph, with its last inputs turned back into names from around it."""
        formal = graph.inputs[: len(graph.inputs) - len(captured)]
        names = {value.name: name for value, name in zip(graph.inputs[len(formal) :], captured)}
        names |= {value.name: self.names.fresh(value.name) for value in formal}
        proto = GraphProto(name=graph.name or "body")
        proto.input.extend(_info(names[value.name], value, value.shape) for value in formal)
        self._nodes(graph, proto, names, own={})
        given: set[str] = set()
        for value in graph.outputs:
            name = self._name(value, names, {})
            # Runtimes want each result made by a node of the subgraph, and once.
            if value.name not in graph.producers or name in given:
                name = self.names.fresh(f"{value.name}/result")
                names[name] = name
                self._node(Node("", "Identity", (value,), (Value(name, value.type),)), Emitter(), proto, names, {})
            given.add(name)
            proto.output.append(_info(name, value, None if value.shape is None else [None] * len(value.shape)))
        return proto

    def _nodes(self, graph: Graph, proto: GraphProto, names: dict[str, str], own: Mapping[str, Value]) -> None:
        emitter = Emitter(graph.values, [node.name for node in graph.nodes])
        for node in graph.nodes:
            self._node(node, emitter, proto, names, own)

    def _node(
        self, node: Node, emitter: Emitter, proto: GraphProto, names: dict[str, str], own: Mapping[str, Value]
    ) -> None:
        for spelled in self._spell(node, emitter):
            draft = spelled.draft
            inputs = [self._name(value, names, own) if value else "" for value in draft.inputs]
            outputs = [self._name(value, names, own) for value in spelled.outputs]
            count = len(inputs) - _capture_count(draft)
            written = proto.node.add(name=draft.name, op_type=draft.op, input=inputs[:count], output=outputs)
            for name, item in draft.attrs.items():
                if name in spelled.schema.kinds:
                    content = self._subgraph(item, inputs[count:]) if isinstance(item, Graph) else item
                    _add_attribute(written, name, content, spelled.schema.kinds[name])

    def _name(self, value: Value, names: dict[str, str], own: Mapping[str, Value]) -> str:
        if value.name in names:
            return names[value.name]
        if value.data is None:
            return names.setdefault(value.name, self.names.fresh(value.name))
        # Constants that share an array, as tied weights do, are stored once.
        if id(value.data) not in self._weight_names:
            name = value.name if value.name in own else self.names.fresh(value.name)
            self._weight_names[id(value.data)], self.weights[name] = name, value.data
        return self._weight_names[id(value.data)]

    def _spell(self, node: Node, emitter: Emitter) -> list[_Spelled]:
        lack = ""
        for opset in range(self.opset, NEWEST + 1):
            try:
                spelled = list(_spelled(node, opset, emitter))
            except TooOld as error:
                lack = str(error)
            else:
                self.opset = opset
                return spelled
        self.missing.add(f"op {node.op}{lack and ' with ' + lack} in ONNX")
        return []


def _spelled(node: Node, opset: int, emitter: Emitter) -> Iterator[_Spelled]:
    if node.op not in OPS:
        raise TooOld("")
    emitter.nodes = []
    outputs: list[str | None] = [value.name for value in node.outputs]
    draft = Draft(node.name, node.op, opset, list(node.inputs), dict(node.attrs), outputs, emitter)
    downgrade(draft)
    schema = schema_of(draft.op, opset)
    if schema is None or schema.source.deprecated or (draft.op == node.op and not OPS[node.op].standard):
        raise TooOld("")
    while draft.inputs and draft.inputs[-1] is None and len(draft.inputs) > schema.source.min_input:
        draft.inputs.pop()
    if draft.op == "Loop":
        draft.put(1, draft.input(1))
    _widen_lists(draft, schema)
    _check_ports(draft, node.outputs, schema)
    draft.attrs = dict(_needed_attributes(draft, node, schema))
    if absent := schema.required - draft.attrs.keys():
        raise TooOld(f"no {min(absent)}")
    for added in emitter.nodes:
        yield from _spelled(added, opset, emitter)
    yield _Spelled(draft, schema, node.outputs)


def _widen_lists(node: Draft, schema: Schema) -> None:
    """The IR takes shapes, axes and indices as int32 too, where ONNX may want int64."""
    pairs = list(zip(node.inputs, schema.inputs))
    wide = {port.group for value, port in pairs if value and value.dtype == dtypes.INT64}
    for index, (value, port) in enumerate(pairs):
        is_list = value and value.dtype == dtypes.INT32 and dtypes.INT64 in port.dtypes <= dtypes.INDICES
        if value and is_list and (dtypes.INT32 not in port.dtypes or port.group in wide):
            node.inputs[index] = as_int64(node, value)


def _check_ports(node: Draft, outputs: Sequence[Value], schema: Schema) -> None:
    inputs = node.inputs[: len(node.inputs) - _capture_count(node)]
    if not schema.source.min_input <= len(inputs) <= schema.source.max_input:
        raise TooOld(f"{len(inputs)} inputs")
    if len(outputs) > schema.source.max_output:
        raise TooOld(f"{len(outputs)} outputs")
    groups: dict[str, Any] = {}
    ports: list[tuple[Value | None, Port]] = []
    for values, formal in ((inputs, schema.inputs), (outputs, schema.outputs)):
        ports += [(value, formal[min(index, len(formal) - 1)]) for index, value in enumerate(values)]
    for value, port in ports:
        if value is None:
            if not port.optional:
                raise TooOld("an absent input")
        elif value.dtype not in port.dtypes:
            raise TooOld(value.dtype.name)
        elif port.group and groups.setdefault(port.group, value.dtype) != value.dtype:
            raise TooOld(f"both {groups[port.group].name} and {value.dtype.name}")


def _capture_count(node: Draft) -> int:
    return len(node.inputs) - 1 if node.op == "If" else int(node.attrs.get("num_captures", 0))


def _needed_attributes(node: Draft, source: Node, schema: Schema) -> Iterator[tuple[str, Any]]:
    """Those that differ from the opset's defaults. One that the opset lacks must be at the IR's default."""
    for name, item in node.attrs.items():
        if item is None:
            continue
        if name in schema.kinds or name == "num_captures":
            is_default = name in schema.defaults and _stored(item) == schema.defaults[name]
            # ONNX's checker expands this op's function without its defaults, and then fails.
            if not is_default or node.op == "MeanVarianceNormalization":
                yield name, item
        elif not _says_nothing(source.op, name, item):
            raise TooOld(f"the attribute {name}")


def _says_nothing(op: str, name: str, item: Any) -> bool:
    if name == "dilations":
        return set(item) <= {1}
    attribute = OPS[op].attributes.get(name)
    return attribute is not None and _stored(item) == _stored(attribute.default)


def _stored(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return dtypes.CODES[item]
    return float(np.float32(item)) if isinstance(item, float) else item


def _add_attribute(node: NodeProto, name: str, item: Any, kind: Any) -> None:
    if kind == AttributeProto.TENSOR:
        item = numpy_helper.from_array(item.reshape(1) if node.op_type == "ConstantOfShape" else item)
    elif kind == AttributeProto.FLOAT:
        item = float(item)
    node.attribute.append(helper.make_attribute(name, _stored(item), attr_type=kind))


def _info(name: str, value: Value, shape: Sequence[Any] | None) -> ValueInfoProto:
    return helper.make_value_info(name, write_type(value.dtype, shape))
