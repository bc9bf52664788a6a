"""Writes a graph as an ONNX model, in the oldest of its allowed opsets that can express it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from npulab.frontends.onnx.annotations import annotated_values, write_annotations
from npulab.frontends.onnx.contrib import is_contrib, written_node
from npulab.frontends.onnx.foreign import domain_and_type, note_of, written_call
from npulab.frontends.onnx.header import output_shapes, with_repeated_outputs, write_header
from npulab.frontends.onnx.opsets.downgrade import TooOld
from npulab.frontends.onnx.opsets.functions import first_opset
from npulab.frontends.onnx.opsets.schemas import schema_of
from npulab.frontends.onnx.opsets.spelling import Spelled, capture_count, spell, stored
from npulab.frontends.onnx.tensors import packed_bytes, write_type
from npulab.frontends.onnx.writing.function_table import FunctionTable
from npulab.ir import OPS, Array, Emitter, Graph, Node, Trait, Value, has_trait, verify
from npulab.ir.analysis.weights import SAVING_AS_ONNX, require_weights
from npulab.ir.build.builder import Names, name_outputs
from npulab.ir.build.inlining import inlined
from npulab.ir.core import dtypes
from npulab.ir.core.definition import is_opaque
from npulab.ir.core.layout import uses_layouts
from npulab.ir.core.marks import GUESSED, ONNX
from npulab.ir.formats.opset import opsets_of
from npulab.ir.sharding import SHARDED
from npulab.support.errors import InputError, UnsupportedError

# Before this IR version every initializer had to be an input too.
_OLDEST_IR = 4
_IR_WITH_FUNCTIONS = 8
_IR_WITH_OVERLOADS = 10


def to_onnx(graph: Graph) -> ModelProto:
    """The graph as a model in memory, with its weights inside."""
    model, weights = outline(graph)
    for tensor, array in zip(model.graph.initializer, weights):
        tensor.raw_data = bytes(packed_bytes(array))
    return model


def outline(graph: Graph) -> tuple[ModelProto, list[Array]]:
    """The model without the data of its first initializers, and that data in their order."""
    verify(graph)
    if graph.level != "graph":
        raise InputError(f"only the graph level can be written as ONNX; save a {graph.level} graph as .npug")
    if any(node.op == SHARDED or has_trait(node, Trait.COLLECTIVE) for node in graph.nodes):
        raise InputError("ONNX has no collectives; save a sharded graph as .npug")
    if laid_out := next(filter(uses_layouts, graph.walk()), None):
        raise InputError(f"ONNX has no layouts, but {laid_out!r} uses one; save the graph as .npug")
    require_weights(graph, SAVING_AS_ONNX)
    graph = with_repeated_outputs(name_outputs(graph, [value.name for value in graph.outputs]))
    opset, limit = opsets_of(graph)
    while True:
        writer, model = _Writer(graph, opset, limit, FunctionTable(graph, opset)), ModelProto()
        writer.main_graph(inlined(graph, writer.lacks), model.graph)
        if writer.missing:
            raise UnsupportedError(writer.missing)
        if limit and writer.opset > limit:
            raise InputError(
                f"{writer.newest!r} needs opset {writer.opset}, but the model is held to opset {limit}; "
                f"allow more with --opset {writer.opset} or opset={writer.opset}"
            )
        if writer.opset == opset:
            break
        opset = writer.opset
    model.opset_import.add(domain="", version=opset)
    model.ir_version = max(_ir_version(graph, model), _OLDEST_IR)
    model.functions.extend(writer.functions.written.values())
    for function in model.functions:
        model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS if function.overload else _IR_WITH_FUNCTIONS)
    imports = {**writer.functions.imports(), **writer.imports, **graph.marks.get(ONNX, {}).get("imports", {})}
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in imports.items() if domain)
    write_header(model, graph)
    return model, list(writer.weights.values())


def _has_changed_by(opset: int, node: Node) -> bool:
    """Whether the node is an old form of one of the IR's ops, which this opset does not have."""
    domain, op_type = domain_and_type(node)
    if is_contrib(node):
        return domain == "ai.onnx" and schema_of(op_type, opset) is not None
    schema = None if domain or op_type not in OPS else schema_of(op_type, opset)
    return schema is not None and schema.since != note_of(node)["since"]


def _ir_version(graph: Graph, model: ModelProto) -> int:
    """The source's with the source's opset, since that loaded. Otherwise the oldest that the opset goes with."""
    version, opset = graph.marks.get(ONNX, {}).get("versions", (0, 0))
    return version if opset == model.opset_import[0].version else helper.find_min_ir_version_for(model.opset_import)


class _Writer:
    """One attempt. It raises its opset when a node needs that, and then what it wrote before is void."""

    def __init__(self, graph: Graph, opset: int, limit: int | None, functions: FunctionTable) -> None:
        self.opset, self.limit, self.functions = opset, limit, functions
        self.imports: dict[str, int] = {}
        self.newest: Node | None = None  # the node that asked for that opset
        self.missing: set[str] = set()
        self.weights: dict[str, Array] = dict(graph.defaults)
        # ONNX's subgraphs see the names around them, so every name in the model is unique.
        self.names = Names(graph.values)
        self._weight_names: dict[int, str] = {}

    def lacks(self, node: Node) -> bool:
        """Whether no opset that is allowed has the node's op, so that its body must stand for it."""
        needed = first_opset(node, self.opset)
        return needed is None or needed > (self.limit or needed) or _has_changed_by(self.opset, node)

    def _needs_a_function(self, node: Node) -> bool:
        return self.lacks(node) if is_contrib(node) else bool(domain_and_type(node)[0])

    def main_graph(self, graph: Graph, proto: GraphProto) -> None:
        names = {name: name for name, value in graph.values.items() if value.data is None}
        for value in graph.outputs:
            if value.data is not None:
                names[value.name], self.weights[value.name] = value.name, value.data
        proto.name = graph.name or "graph"
        proto.input.extend(_info(value.name, value, value.shape) for value in graph.inputs)
        proto.output.extend(
            _info(value.name, value, shape) for value, shape in zip(graph.outputs, output_shapes(graph))
        )
        self._nodes(_Place(graph, proto, names, is_main=True))
        for name, array in self.weights.items():
            proto.initializer.add(name=name, data_type=dtypes.CODES[array.dtype], dims=array.shape)
        _annotate(graph, proto, names)

    def _subgraph(self, graph: Graph, captured: Sequence[str]) -> GraphProto:
        """A closed graph, with its last inputs turned back into names from around it."""
        formal = graph.inputs[: len(graph.inputs) - len(captured)]
        names = {value.name: name for value, name in zip(graph.inputs[len(formal) :], captured)}
        names |= {value.name: self.names.fresh(value.name) for value in formal}
        proto = GraphProto(name=graph.name or "body")
        proto.input.extend(_info(names[value.name], value, value.shape) for value in formal)
        self._nodes(place := _Place(graph, proto, names))
        given: set[str] = set()
        for value in graph.outputs:
            name = self._name(value, place)
            # Runtimes want each result made by a node of the subgraph, and once.
            if value.name not in graph.producers or name in given:
                source, name = name, self.names.fresh(f"{value.name}/result")
                proto.node.add(op_type="Identity", input=[source], output=[name])
            given.add(name)
            maker, shape = graph.producers.get(value.name), None if value.shape is None else [None] * len(value.shape)
            is_guessed = maker is not None and GUESSED in maker.marks
            proto.output.append(ValueInfoProto(name=name) if is_guessed else _info(name, value, shape))
        _annotate(graph, proto, names)
        return proto

    def _nodes(self, place: _Place) -> None:
        emitter = Emitter(place.graph.values, [node.name for node in place.graph.nodes])
        for node in place.graph.nodes:
            if node.decomposition or (is_opaque(node) and note_of(node)):
                self._foreign(node, place)
                continue
            for spelled in self._spell(node, emitter):
                self._node(spelled, place)

    def _foreign(self, node: Node, place: _Place) -> None:
        names = (
            [self._name(value, place) if value else "" for value in ports] for ports in (node.inputs, node.outputs)
        )
        if is_contrib(node):
            self._require_opset(first_opset(node, self.opset) or self.opset, node)
            place.proto.node.append(call := written_node(node, *names, opset=self.opset))
            self.imports.setdefault(call.domain, 1)
            return
        call, note = written_call(node, *names), note_of(node)
        self.imports[call.domain] = note.get("version") or 1
        if node.decomposition and call.domain:
            self.functions.define(node, call, partial(self._function, node, call))
        elif node.decomposition:
            self._require_opset(note["since"], node)
        elif not call.domain and (schema := schema_of(call.op_type, self.opset)) and schema.since != note["since"]:
            self.missing.add(f"op {node.op} in another opset than its source's")
        place.proto.node.append(call)
        # Nothing else could tell a reader these types.
        for index, value in enumerate(() if node.decomposition else node.outputs):
            if index not in node.marks.get(GUESSED, ()) and value not in place.graph.outputs:
                place.proto.value_info.append(_info(place.names[value.name], value, value.shape))

    def _function(self, node: Node, call: NodeProto) -> FunctionProto:
        assert node.decomposition is not None
        # Within a function onnxruntime ignores a call's overload, and runs another body. So none is left to call.
        body = inlined(replace(node.decomposition, marks={}), self._needs_a_function)
        fresh = Names(body.values).fresh
        body = name_outputs(body, [fresh("result") for _ in node.outputs])
        inner, proto = _Writer(body, self.opset, self.limit, self.functions), GraphProto()
        inner.main_graph(body, proto)
        self._require_opset(inner.opset, inner.newest)
        self.missing |= inner.missing
        constants = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in inner.weights.items()
        ]
        present = iter(body.inputs)
        return FunctionProto(
            domain=call.domain,
            name=call.op_type,
            input=[next(present).name if value else inner.names.fresh("absent") for value in node.inputs],
            output=[value.name for value in body.outputs],
            attribute=[each.name for each in call.attribute],
            node=[*constants, *proto.node],
            opset_import=[helper.make_opsetid(*entry) for entry in {**inner.imports, "": self.opset}.items()],
        )

    def _require_opset(self, opset: int, node: Node | None) -> None:
        if opset > self.opset:
            self.opset, self.newest = opset, node

    def _node(self, spelled: Spelled, place: _Place) -> None:
        draft = spelled.draft
        inputs = [self._name(value, place) if value else "" for value in draft.inputs]
        outputs = [self._name(value, place) for value in spelled.outputs]
        count = len(inputs) - capture_count(draft)
        written = place.proto.node.add(name=draft.name, op_type=draft.op, input=inputs[:count], output=outputs)
        for name, item in draft.attrs.items():
            if name in spelled.schema.kinds:
                content = self._subgraph(item, inputs[count:]) if isinstance(item, Graph) else item
                _add_attribute(written, name, content, spelled.schema.kinds[name])

    def _name(self, value: Value, place: _Place) -> str:
        if value.name in place.names:
            return place.names[value.name]
        # ONNX's shape inference reads axes and sizes only from the graph in which they are used.
        if value.data is None or (not place.is_main and value.elements is not None):
            name = place.names[value.name] = self.names.fresh(value.name)
            if value.data is not None:
                place.proto.initializer.append(numpy_helper.from_array(value.data, name))
            return name
        # Constants that share an array, as tied weights do, are stored once.
        if id(value.data) not in self._weight_names:
            is_own = place.is_main and value.name in place.graph.constants
            name = value.name if is_own else self.names.fresh(value.name)
            self._weight_names[id(value.data)], self.weights[name] = name, value.data
        return self._weight_names[id(value.data)]

    def _spell(self, node: Node, emitter: Emitter) -> list[Spelled]:
        try:
            opset, spelled = spell(node, self.opset, emitter)
        except TooOld as lack:
            self.missing.add(f"op {node.op}{str(lack) and f' with {lack}'} in ONNX")
            return []
        self._require_opset(opset, node)
        return spelled


@dataclass(frozen=True)
class _Place:
    """A graph that is being written, with the name that each of its values has in the model."""

    graph: Graph
    proto: GraphProto
    names: dict[str, str]
    is_main: bool = False


def _annotate(graph: Graph, proto: GraphProto, names: Mapping[str, str]) -> None:
    if notes := graph.marks.get(ONNX, {}).get("notes"):
        ends = {value.name for value in (*graph.inputs, *graph.outputs)} | {info.name for info in proto.value_info}
        inner = [graph.values[name] for name in annotated_values(notes) if name in graph.values and name not in ends]
        sizes = ([n if type(n) is int else None for n in v.shape] if v.shape is not None else None for v in inner)
        # A changed copy, such as a Conv that has taken in its BatchNormalization, has the notes of its original.
        own = notes.get("nodes", {})
        copies = {
            node.name: own[node.origin.node]
            for node in graph.nodes
            if node.origin and not node.origin.inner and node.origin.node in own
        }
        write_annotations(
            proto,
            {**notes, "nodes": {**own, **copies}},
            [_info(names.get(v.name, v.name), v, shape) for v, shape in zip(inner, sizes)],
        )


def _add_attribute(node: NodeProto, name: str, item: Any, kind: Any) -> None:
    if kind == AttributeProto.TENSOR:
        item = numpy_helper.from_array(item.reshape(1) if node.op_type == "ConstantOfShape" else item)
    elif kind == AttributeProto.FLOAT:
        item = float(item)
    node.attribute.append(helper.make_attribute(name, stored(item), attr_type=kind))


def _info(name: str, value: Value, shape: Sequence[Any] | None) -> ValueInfoProto:
    return helper.make_value_info(name, write_type(value.dtype, shape))
