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
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from npulab.frontends.onnx import functions, tensors
from npulab.frontends.onnx.control import CONTROL_READERS
from npulab.frontends.onnx.draft import Draft
from npulab.frontends.onnx.header import read_header
from npulab.frontends.onnx.schemas import NEWEST, Schema, plain, schema_of
from npulab.frontends.onnx.scope import UNREADABLE, Body, Scope, in_order, subgraphs, walk
from npulab.frontends.onnx.upgrade import RENAMED, needs_body, upgrade
from npulab.ir import OPS, Graph, Value
from npulab.ir.analysis.defaults import with_defaults
from npulab.ir.analysis.labels import untied_types
from npulab.ir.build.builder import name_outputs
from npulab.ir.core import dtypes
from npulab.ir.core.limits import check_nesting, check_node_count
from npulab.ir.core.marks import ONNX, OPSET
from npulab.ir.formats.opset import OLDEST
from npulab.ir.ops.control import inferred_afresh
from npulab.support.errors import GraphError, InputError, ShapeError, UnsupportedError
from npulab.support.text import printable

# An unnamed last output still counts for these.
_COUNTED_OUTPUTS = ("Split", *CONTROL_READERS)


def from_onnx(model: ModelProto, path: Path | None = None) -> Graph:
    """The model as a graph. `path` is where it was read from, which external data needs."""
    source = path or "the model"
    opsets = functions.opsets_of(model)
    if not model.graph.output or not opsets:
        lack = "no graph" if not model.HasField("graph") else "no outputs" if opsets else "no opset"
        raise InputError(f"{source} has {lack}: it is cut short, or not an ONNX model")
    if not _is_text(model):
        raise InputError(f"{source} is damaged: it has a name that is not UTF-8")
    reader = Reader(model, path)
    try:
        graph = reader.main_graph(model.graph, opsets)
    except GraphError:
        if not reader.missing:
            raise
    if reader.missing:
        raise UnsupportedError(map(printable, reader.missing))
    return replace(graph, marks={**graph.marks, OPSET: opsets.get("", OLDEST), ONNX: read_header(model, graph)})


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
    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self.path = path
        self.keeps_defaults = model.ir_version >= 4
        self.functions = functions.local_functions(model)
        self.missing: set[str] = set()
        self._surveyed: set[functions.Key] = set()
        self._count = 0

    def main_graph(self, proto: GraphProto, opsets: Mapping[str, int]) -> Graph:
        scope = Scope(Body(proto), opsets)
        weights = self._weights(proto)
        # Before IR version 4 each weight had to be listed as an input. Since then, that makes it a default value.
        infos = [info for info in proto.input if info.name not in weights or self.keeps_defaults]
        types = []
        for info in infos:
            types.append(UNREADABLE.type)
            with self._noting():
                types[-1] = tensors.read_input_type(info)
        # An If whose condition is known is replaced by its branch, and that must not rest on a shared label.
        loose = untied_types(types) if any(node.op_type == "If" for node in self._all_nodes(proto)) else types
        inputs = []
        for info, kind in zip(infos, loose):
            inputs.append(
                UNREADABLE
                if kind == UNREADABLE.type and self.missing
                else Value(scope.body.value_names.fresh(info.name), kind)
            )
            scope.define(info.name, inputs[-1], "a graph input")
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
        graph = with_defaults(graph if loose == types else inferred_afresh(graph, types), defaults)
        return name_outputs(graph, [info.name for info in proto.output])

    def _all_nodes(self, proto: GraphProto) -> Iterator[NodeProto]:
        return walk(chain(proto.node, *(function.node for function in self.functions.values())))

    def _weights(self, proto: GraphProto) -> dict[str, Any]:
        """The initializers' arrays, with None for each of a type that the IR lacks."""
        stored: list[tuple[str, Any, Any]] = [(each.name, tensors.read_tensor, each) for each in proto.initializer]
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
        outputs = [scope.read(info.name, "the graph's output") for info in proto.output]
        if None in outputs:
            raise GraphError(f"an output of graph {proto.name!r} is an absent input")
        return [value for value in outputs if value]

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.missing.update(error.missing)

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
        inputs = [scope.read(each, label) if each else None for each in node.input]
        draft = Draft(
            name, node.op_type, scope.opsets.get(functions.domain_of(node), 0), inputs, {}, wishes, scope.body
        )
        results: Sequence[Value | None] = [UNREADABLE] * len(names)
        if UNREADABLE in inputs:
            self._survey(node, scope.opsets)
        elif names:
            try:
                results = self._results(node, draft, scope)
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

    def _results(self, node: NodeProto, draft: Draft, scope: Scope) -> Sequence[Value | None]:
        attributes = {
            each.name: scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            # Two underscores mark a tool's own notes.
            if not each.name.startswith("__") and (not each.ref_attr_name or each.ref_attr_name in scope.attributes)
        }
        if function := self.functions.get(functions.key_of(node)):
            return self._call(function, draft, attributes, scope)
        schema = _supported_schema(node, scope.opsets)
        if schema:
            _check_call(schema, draft, attributes)
        if _is_native(node) and not needs_body(draft):
            draft.attrs = {name: self._attribute(attribute) for name, attribute in attributes.items()}
            if draft.op == "Constant":
                return [_constant(draft)]
            if draft.op in CONTROL_READERS:
                return CONTROL_READERS[draft.op](draft, scope, self.contents)
            upgrade(draft)
            if not (lacking := _fit_attributes(draft, schema)):
                return scope.body.add(
                    draft.op, draft.inputs, draft.attrs, name=draft.name, outputs=draft.outputs
                ).outputs
            if not functions.schema_with_body(node, draft.opset):
                raise UnsupportedError(f"attribute {name} of op {node.op_type}" for name in lacking)
        with_body = functions.schema_with_body(node, draft.opset)
        assert with_body is not None
        return self._call(functions.schema_body(with_body, node, draft.inputs, attributes), draft, attributes, scope)

    def _call(
        self, function: FunctionProto, call: Draft, attributes: Mapping[str, AttributeProto], caller: Scope
    ) -> list[Value | None]:
        """Inline a function."""
        scope = Scope(
            caller.body,
            {**caller.opsets, **functions.opsets_of(function)},
            path=(*caller.path, call.name),
            attributes={**{each.name: each for each in function.attribute_proto}, **attributes},
            prefix=f"{call.name}/",
            results={formal: wish for formal, wish in zip(function.output, call.outputs) if wish},
            values={formal: call.input(index) for index, formal in enumerate(function.input)},
        )
        check_nesting(len(scope.path))
        if any(call.inputs[len(function.input) :]):
            raise ShapeError(f"it takes at most {len(function.input)} inputs, not {len(call.inputs)}")
        for node in in_order(function.node):
            self._node(node, scope)
        reader = f"the function {function.name!r}"
        return [scope.read(formal, reader) if wish else None for formal, wish in zip(function.output, call.outputs)]

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return tensors.read_tensor(attribute.t, self.path)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return tensors.read_sparse_tensor(attribute.sparse_tensor, self.path)
        return plain(attribute)

    def _survey(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        """Note what is missing in a node that cannot be read, going by names alone."""
        for each in [node, *(inner for graph in subgraphs(node) for inner in walk(graph.node))]:
            key = functions.key_of(each)
            if key not in self.functions:
                with self._noting():
                    _supported_schema(each, opsets)
            elif key not in self._surveyed:
                self._surveyed.add(key)
                for inner in self.functions[key].node:
                    self._survey(inner, {**opsets, **functions.opsets_of(self.functions[key])})


def _is_native(node: NodeProto) -> bool:
    op = RENAMED.get(node.op_type, node.op_type)
    return not functions.domain_of(node) and (op == "Constant" or (op in OPS and OPS[op].level == "graph"))


def _supported_schema(node: NodeProto, opsets: Mapping[str, int]) -> Schema | None:
    """The schema of a node that can be read. CANN's ops have none."""
    op, domain = node.op_type, functions.domain_of(node)
    opset = opsets.get(domain, 0)
    if not _is_native(node) and not (schema_of(op, opset, domain) and functions.schema_with_body(node, opset)):
        raise UnsupportedError(f"op {domain}.{op}" if domain else f"op {op}")
    if domain:
        return schema_of(op, opset, domain)
    if opset > NEWEST:
        raise UnsupportedError(f"opset {opset} (the newest is {NEWEST})")
    schema, oldest = schema_of(op, opset), schema_of(op, OLDEST)
    if schema is None and schema_of(op, NEWEST):
        raise UnsupportedError(f"op {op} in opset {opset}, where ONNX does not have it")
    if schema and oldest and schema.since < oldest.since:
        raise UnsupportedError(f"op {op} in opset {opset} (it is read from opset {oldest.since} on)")
    return schema


def _check_call(schema: Schema, node: Draft, attributes: Mapping[str, AttributeProto]) -> None:
    for index, port in enumerate(schema.inputs[: schema.source.min_input]):
        if node.input(index) is None and not port.optional and node.op != "Resize":
            raise ShapeError(f"input {index} ({schema.source.inputs[index].name}) is missing")
    if not any(node.inputs[:1]) and node.op == "Resize":
        raise ShapeError("input 0 (X) is missing")
    if len(node.inputs) > schema.source.max_input:
        raise ShapeError(f"it takes at most {schema.source.max_input} inputs in opset {node.opset}")
    if absent := schema.required - attributes.keys():
        raise ShapeError(f"the attribute {min(absent)!r} is missing")
    for name, attribute in attributes.items():
        if name not in schema.kinds:
            raise ShapeError(f"it has no attribute {name!r} in opset {node.opset}")
        if attribute.type != schema.kinds[name]:
            raise ShapeError(f"the attribute {name!r} must be {AttributeProto.AttributeType.Name(schema.kinds[name])}")


def _fit_attributes(node: Draft, schema: Schema | None) -> list[str]:
    """Drop the attributes that say nothing, and name those that the IR's op lacks."""
    known, lacking = OPS[node.op].attributes, []
    for name, item in list(node.attrs.items()):
        if name not in known:
            del node.attrs[name]
            if schema is None or name not in schema.defaults or item != schema.defaults[name]:
                lacking.append(name)
        elif known[name].kind == "DType" and isinstance(item, int):
            node.attrs[name] = tensors.read_dtype(item, "") if item else None
    return lacking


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
