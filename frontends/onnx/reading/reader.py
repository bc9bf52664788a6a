"""Reads an ONNX model into the IR. An op that the IR defines needs no code here.

Shapes come from inference alone: what a file says about inner values is often stale.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from npulab.frontends.onnx import contrib, foreign, tensors
from npulab.frontends.onnx.header import read_header
from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.opsets.schemas import plain, schema_of
from npulab.frontends.onnx.opsets.upgrade import needs_body, upgrade
from npulab.frontends.onnx.protos import Key, domain_of, in_order, key_of, opsets_of, subgraphs, walk
from npulab.frontends.onnx.reading import functions, sequences
from npulab.frontends.onnx.reading.calls import Calls
from npulab.frontends.onnx.reading.checks import check_call, fit_attributes, is_known, is_native, supported_schema
from npulab.frontends.onnx.reading.control import CONTROL_READERS
from npulab.frontends.onnx.reading.opaque import OpaqueNodes
from npulab.frontends.onnx.reading.scope import UNREADABLE, Body, Scope, Tensors
from npulab.ir import OPS, Graph, Value
from npulab.ir.analysis.defaults import with_defaults
from npulab.ir.analysis.labels import untied_types
from npulab.ir.build.builder import name_outputs
from npulab.ir.build.defining import is_free_domain
from npulab.ir.core import dtypes
from npulab.ir.core.limits import check_nesting, check_node_count
from npulab.ir.core.marks import ONNX, OPSET
from npulab.ir.formats.opset import OLDEST
from npulab.ir.ops.control import inferred_afresh
from npulab.support.errors import GraphError, InputError, ShapeError, UnsupportedError
from npulab.support.text import printable

# An unnamed last output still counts for these.
_COUNTED_OUTPUTS = ("Split", *CONTROL_READERS)

# ONNX's function ops that an NPU runs as one kernel. The others, such as its losses, are inlined.
_ONE_KERNEL = ("SwiGLU",)


def from_onnx(model: ModelProto, path: Path | None = None, weights: bool = True) -> Graph:
    """The model as a graph. `path` is where it was read from, which external data needs."""
    source = path or "the model"
    opsets = opsets_of(model)
    if not model.graph.output or not opsets:
        lack = "no graph" if not model.HasField("graph") else "no outputs" if opsets else "no opset"
        raise InputError(f"{source} has {lack}: it is cut short, or not an ONNX model")
    if not _is_text(model):
        raise InputError(f"{source} is damaged: it has a name that is not UTF-8")
    reader = Reader(model, path, weights)
    try:
        graph = reader.main_graph(model.graph, opsets)
    except GraphError:
        if not reader.missing:
            raise
    if reader.missing:
        # Opaque nodes load, but whoever is refused a model wants to know of those too.
        raise UnsupportedError(map(printable, [*reader.missing, *(f"op {op}" for op in reader.opaque.ops)]))
    return replace(graph, marks={**graph.marks, OPSET: opsets.get("", OLDEST), ONNX: read_header(model, graph, path)})


def _is_text(message: Message) -> bool:
    """Protobuf hands over bytes in place of a string that it cannot decode."""
    if isinstance(message, TensorProto):
        return isinstance(message.name, str) and all(map(_is_text, message.external_data))
    for field, item in message.ListFields():
        if field.type == field.TYPE_MESSAGE and field.name != "value_info":
            sound = _is_text(item) if isinstance(item, Message) else all(map(_is_text, item))
        elif field.type == field.TYPE_STRING and field.name != "doc_string":
            sound = isinstance(item, str) or all(isinstance(part, str) for part in item)
        else:
            continue
        if not sound:
            return False
    return True


class Reader:
    def __init__(self, model: ModelProto, path: Path | None = None, weights: bool = True) -> None:
        self.path = path
        self._read_weight = tensors.read_tensor if weights else tensors.outline_tensor
        self.keeps_defaults = model.ir_version >= 4
        self.functions = functions.local_functions(model)
        self.missing: set[str] = set()
        self._surveyed: set[Key] = set()
        self._count = 0
        self.opaque = OpaqueNodes(path)
        self.calls = Calls(self._node, path, self.opaque.guessed)

    def main_graph(self, proto: GraphProto, opsets: Mapping[str, int]) -> Graph:
        scope = Scope(Body(proto), opsets)
        weights = self._weights(proto)
        # Before IR version 4 each weight had to be listed as an input. Since then, that makes it a default value.
        constants = {
            name for name, array in weights.items() if not (self.keeps_defaults and isinstance(array, np.ndarray))
        }
        infos = [info for info in proto.input if info.name not in constants]
        types = {}
        for info in infos:
            with self._noting():
                types[info.name] = tensors.read_input_type(info)
        # An If whose condition is known is replaced by its branch, and that must not rest on a shared label.
        has_if = any(node.op_type == "If" for node in self._all_nodes(proto))
        loose = dict(zip(types, untied_types(list(types.values())))) if has_if else types
        self.opaque.symbols = {size for kind in loose.values() for size in kind.shape or ()}
        inputs = [Value(scope.body.value_names.fresh(name), kind) for name, kind in loose.items()]
        readable = dict(zip(loose, inputs))
        for info in infos:
            scope.define(info.name, readable.get(info.name, UNREADABLE), "a graph input")
        defaults = {info.name: weights.pop(info.name) for info in infos if info.name in weights}
        outputs = self.contents(proto, scope, weights)
        for info, value in zip(proto.output, outputs):
            with self._noting():
                tensors.require_tensor(info)
                code = info.type.tensor_type.elem_type
                if code and (dtype := tensors.read_dtype(code, "")) != value.dtype and value is not UNREADABLE:
                    raise ShapeError(f"output {info.name!r} is declared {dtype.name}, but comes out {value.dtype.name}")
        graph = Graph(proto.name or "graph", tuple(inputs), tuple(scope.body.nodes), tuple(outputs))
        if self.missing:
            return graph
        graph = with_defaults(graph if loose == types else inferred_afresh(graph, list(types.values())), defaults)
        return name_outputs(graph, [info.name for info in proto.output])

    def _all_nodes(self, proto: GraphProto) -> Iterator[NodeProto]:
        return walk(chain(proto.node, *(function.node for function in self.functions.values())))

    def _weights(self, proto: GraphProto) -> dict[str, Any]:
        """The initializers' arrays, with None for each of a type that the IR lacks."""
        stored: list[tuple[str, Any, Any]] = [(each.name, self._read_weight, each) for each in proto.initializer]
        stored += [(each.values.name, tensors.read_sparse_tensor, each) for each in proto.sparse_initializer]
        arrays: dict[str, Any] = {}
        for name, read, tensor in stored:
            if name in arrays:
                raise GraphError(f"an initializer: {name!r} has a second producer")
            arrays[name] = None
            with self._noting():
                arrays[name] = read(tensor, self.path)
        return arrays

    def contents(self, proto: GraphProto, scope: Scope, weights: Mapping[str, Any] | None = None) -> list[Value]:
        """Read a graph's weights and nodes into the scope, and give its outputs."""
        check_nesting(len(scope.path))
        for name, array in (self._weights(proto) if weights is None else weights).items():
            value = UNREADABLE if array is None else scope.body.constant(array, name=scope.wish(name))
            scope.define(name, value, "an initializer")
        for node in in_order(proto.node):
            self._node(node, scope)
        outputs = [self._read(info.name, scope, "the graph's output") for info in proto.output]
        if None in outputs:
            raise GraphError(f"an output of graph {proto.name!r} is an absent input")
        return [value for value in outputs if value]

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.missing.update(error.missing)

    def _read(self, name: str, scope: Scope, reader: str) -> Value | None:
        try:
            return scope.read(name, reader)
        except UnsupportedError as error:
            self.missing.update(error.missing)
            return UNREADABLE

    def _node(self, node: NodeProto, scope: Scope) -> None:
        self._count += 1
        check_node_count(self._count)
        names = list(node.output)
        if node.op_type == "Dropout" and scope.opsets.get("", 0) < 10:
            del names[1:]  # outside training, the mask of these opsets has no defined value
        while names and not names[-1] and node.op_type not in _COUNTED_OUTPUTS:
            names.pop()
        wishes = [scope.wish(name) if name else None for name in names]
        name = scope.prefix + node.name if node.name else next(filter(None, wishes), node.op_type)
        label = f"{printable(node.op_type)} node {name!r}"
        is_on_sequences = sequences.is_on_sequences(node, scope)
        skipped = int(is_on_sequences and any(map(scope.has_sequence, node.input[:1])))
        inputs = [None] * skipped + [self._read(each, scope, label) if each else None for each in node.input[skipped:]]
        draft = Draft(name, node.op_type, scope.opsets.get(domain_of(node), 0), inputs, {}, wishes, scope.body)
        results: Sequence[Value | Tensors | None] = [UNREADABLE] * len(names)
        if UNREADABLE in inputs:
            self._survey(node, scope.opsets)
        elif names or not is_known(node, scope.opsets, self.functions):
            try:
                first = len(scope.body.nodes)
                if is_on_sequences:
                    results = [self._on_sequences(node, draft, scope)]
                else:
                    results = made = self._results(node, draft, scope)
                    self.opaque.hand_on_guesses(node, inputs, made, scope.body.nodes, first)
            except UnsupportedError as error:
                self.missing.update(error.missing)
                self._survey(node, scope.opsets)
            except ShapeError as error:
                # An error from inference, or from a body, names its node already.
                raise error if " node " in str(error) else ShapeError(f"{label}: {error}") from None
        if len(results) < len(names):
            raise ShapeError(f"{label}: it has {len(results)} outputs, not {len(names)}")
        for each, result in zip(names, results):
            if each:
                scope.define(each, result, label)

    def _on_sequences(self, node: NodeProto, draft: Draft, scope: Scope) -> Value | Tensors:
        attributes, schema = _attributes(node, scope), schema_of(node.op_type, draft.opset)
        if schema is None:
            raise UnsupportedError(f"op {node.op_type} in opset {draft.opset}")
        if not self.opaque.guessed.isdisjoint(node.input):
            raise UnsupportedError("a sequence of what an opaque node gives, whose type the file does not state")
        sequence = scope.read_sequence(node.input[0]) if node.input and scope.has_sequence(node.input[0]) else None
        check_call(
            schema, draft if sequence is None else replace(draft, inputs=[UNREADABLE, *draft.inputs[1:]]), attributes
        )
        draft.attrs = {name: plain(attribute) for name, attribute in attributes.items()}
        return sequences.read(draft, sequence)

    def _results(self, node: NodeProto, draft: Draft, scope: Scope) -> Sequence[Value | None]:
        attributes = _attributes(node, scope)
        if function := self.functions.get(key_of(node)):
            return self.calls.read(node, function, draft, attributes, scope, is_free_domain(domain_of(node)))
        if not is_known(node, scope.opsets, self.functions):
            return self.opaque.read(node, draft, attributes, scope)
        schema = supported_schema(node, scope.opsets)
        if schema and draft.op in contrib.IGNORE_OTHER_ATTRIBUTES:
            attributes = {name: attribute for name, attribute in attributes.items() if name in schema.kinds}
        if schema:
            check_call(schema, draft, attributes)
        if not domain_of(node) and contrib.is_standard(draft.op):
            attrs = {name: self._attribute(attribute) for name, attribute in attributes.items()}
            return foreign.at_their_places(contrib.read_node(draft.op, draft, attrs, attributes).outputs, draft.outputs)
        if is_native(node) and not needs_body(draft):
            if draft.op == "Constant" and len(attributes) == 1 and "value" in attributes:
                return [scope.body.constant(self._read_weight(attributes["value"].t, self.path), name=draft.outputs[0])]
            draft.attrs = {name: self._attribute(attribute) for name, attribute in attributes.items()}
            if draft.op == "Constant":
                return [_constant(draft)]
            if draft.op in CONTROL_READERS:
                return CONTROL_READERS[draft.op](draft, scope, self.contents)
            if whole := self.calls.old_form(node, draft, attributes):
                return whole
            upgrade(draft)
            if not (lacking := fit_attributes(draft, schema)):
                return scope.body.add(
                    draft.op, draft.inputs, draft.attrs, name=draft.name, outputs=draft.outputs
                ).outputs
            if not functions.schema_with_body(node, draft.opset):
                raise UnsupportedError(f"attribute {name} of op {node.op_type}" for name in lacking)
        with_body = functions.schema_with_body(node, draft.opset)
        assert with_body is not None
        function = functions.schema_body(with_body, node, draft.inputs, attributes)
        return self.calls.read(node, function, draft, attributes, scope, foreign.op_name(node) in _ONE_KERNEL)

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return tensors.read_tensor(attribute.t, self.path)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return tensors.read_sparse_tensor(attribute.sparse_tensor, self.path)
        return plain(attribute)

    def _survey(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        """Note what is missing in a node that cannot be read, going by names alone."""
        for each in [node, *(inner for graph in subgraphs(node) for inner in walk(graph.node))]:
            key = key_of(each)
            if key not in self.functions and each.op_type not in sequences.OPS_ON_SEQUENCES:
                if not is_known(each, opsets, self.functions) and foreign.op_name(each) not in OPS:
                    self.opaque.ops.add(foreign.op_name(each))
                    continue
                with self._noting():
                    supported_schema(each, opsets)
            elif key in self.functions and key not in self._surveyed:
                self._surveyed.add(key)
                for inner in self.functions[key].node:
                    self._survey(inner, {**opsets, **opsets_of(self.functions[key])})


def _attributes(node: NodeProto, scope: Scope) -> dict[str, AttributeProto]:
    return {
        each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
        for each in node.attribute
        # Two underscores mark a tool's own notes.
        if not each.name.startswith("__") and (not each.ref_attr_name or each.ref_attr_name in scope.attributes)
    }


def _constant(node: Draft) -> Value:
    if len(node.attrs) != 1:
        raise ShapeError("it needs exactly one value")
    ((name, item),) = node.attrs.items()
    if "string" in name:
        raise UnsupportedError("element type string")
    array = (
        item if isinstance(item, np.ndarray) else np.array(item, dtypes.FLOAT32 if "float" in name else dtypes.INT64)
    )
    return node.emitter.constant(array, name=node.outputs[0])
