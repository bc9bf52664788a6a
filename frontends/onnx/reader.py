"""Reads an ONNX model into the IR. An op that the IR defines needs no code here.

Shapes come from inference alone: what a file says about inner values is often stale.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from npulab.frontends.onnx import foreign, functions, tensors
from npulab.frontends.onnx.control import CONTROL_READERS
from npulab.frontends.onnx.draft import Draft
from npulab.frontends.onnx.header import read_header
from npulab.frontends.onnx.opaque import Surroundings
from npulab.frontends.onnx.schemas import NEWEST, Schema, plain, schema_of
from npulab.frontends.onnx.scope import UNREADABLE, Body, Scope, in_order, subgraphs, walk
from npulab.frontends.onnx.upgrade import RENAMED, needs_body, upgrade
from npulab.ir import OPS, Graph, Node, TensorType, Value
from npulab.ir.analysis.defaults import with_defaults
from npulab.ir.analysis.labels import untied_types
from npulab.ir.build.builder import name_outputs
from npulab.ir.build.defining import is_free_domain
from npulab.ir.core import dtypes
from npulab.ir.core.definition import is_opaque
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.limits import check_nesting, check_node_count
from npulab.ir.core.marks import GUESSED, MADE_FOR, ONNX, OPSET
from npulab.ir.formats.opset import OLDEST
from npulab.ir.ops.control import inferred_afresh
from npulab.support.errors import GraphError, InputError, ShapeError, UnsupportedError
from npulab.support.text import printable

# An unnamed last output still counts for these.
_COUNTED_OUTPUTS = ("Split", *CONTROL_READERS)

# ONNX's function ops that an NPU runs as one kernel. The others, such as its losses, are inlined.
_ONE_KERNEL = ("Attention", "RotaryEmbedding", "SwiGLU")


def from_onnx(model: ModelProto, path: Path | None = None, weights: bool = True) -> Graph:
    """The model as a graph. `path` is where it was read from, which external data needs."""
    source = path or "the model"
    opsets = functions.opsets_of(model)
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
        raise UnsupportedError(map(printable, reader.missing | reader.opaque))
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
    def __init__(self, model: ModelProto, path: Path | None = None, weights: bool = True) -> None:
        self.path = path
        self._read_weight = tensors.read_tensor if weights else tensors.outline_tensor
        self.keeps_defaults = model.ir_version >= 4
        self.functions = functions.local_functions(model)
        self.missing: set[str] = set()
        self.opaque: set[str] = set()  # these load, but whoever is refused a model wants to know of them too
        self._surveyed: set[functions.Key] = set()
        self._count = 0
        # The names in the file of the values whose dtypes rest on a guess about an opaque node.
        self._guessed: set[str] = set()
        self._symbols: set[object] = set()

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
        self._symbols = {size for kind in loose.values() for size in kind.shape or ()}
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
        elif names or not _is_known(node, scope.opsets, self.functions):
            try:
                first = len(scope.body.nodes)
                results = self._results(node, draft, scope)
                self._hand_on_guesses(node, inputs, results, scope.body, first)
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
            return self._call(node, function, draft, attributes, scope, is_free_domain(functions.domain_of(node)))
        if not _is_known(node, scope.opsets, self.functions):
            return self._opaque(node, draft, attributes, scope)
        schema = _supported_schema(node, scope.opsets)
        if schema:
            _check_call(schema, draft, attributes)
        if _is_native(node) and not needs_body(draft):
            if draft.op == "Constant" and len(attributes) == 1 and "value" in attributes:
                return [scope.body.constant(self._read_weight(attributes["value"].t, self.path), name=draft.outputs[0])]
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
        function = functions.schema_body(with_body, node, draft.inputs, attributes)
        return self._call(node, function, draft, attributes, scope, foreign.op_name(node) in _ONE_KERNEL)

    def _opaque(
        self, node: NodeProto, draft: Draft, attributes: Mapping[str, AttributeProto], scope: Scope
    ) -> list[Value | None]:
        _require_opaque(node, scope.opsets)
        op, body = foreign.op_name(node), scope.body
        if not foreign.can_hold(attributes):
            raise UnsupportedError(f"op {op}")
        attrs = foreign.read_attributes(attributes, partial(tensors.read_tensor, model_path=self.path))
        if op in OPS:  # the user has given it a meaning
            return list(body.add(op, draft.inputs, attrs, name=draft.name, outputs=draft.outputs).outputs)
        self.opaque.add(f"op {op}")
        if body.surroundings is None:
            body.surroundings = Surroundings(body.proto, scope.opsets)
        found = body.surroundings.results(node, draft.inputs, scope.values, self._guessed)
        self._guessed.update(name for name, each in zip(filter(None, node.output), found) if each.is_guessed)
        outputs = [
            Value(body.value_names.fresh(wish), self._without_stray_symbols(each.type))
            for wish, each in zip(filter(None, draft.outputs), found)
        ]
        note = foreign.source_note(node, draft.opset, attributes, draft.outputs)
        note["guessed"] = [each.is_guessed for each in found]
        body.append(
            Node(body.node_names.fresh(draft.name), op, tuple(draft.inputs), tuple(outputs), attrs, (), {ONNX: note})
        )
        return _at_their_places(outputs, draft.outputs)

    def _without_stray_symbols(self, declared: TensorType) -> TensorType:
        """A label that no input has can never be bound."""
        sizes = declared.shape and tuple(n if type(n) is int or n in self._symbols else None for n in declared.shape)
        return replace(declared, shape=sizes)

    def _hand_on_guesses(
        self, node: NodeProto, inputs: Sequence[Value | None], results: Sequence[Value | None], body: Body, first: int
    ) -> None:
        """Mark what was made of a value whose dtype is guessed, so that no rewrite leans on the guess."""
        doubted = {value.dtype for name, value in zip(node.input, inputs) if value and name in self._guessed}
        if not doubted or (len(body.nodes) > first and is_opaque(body.nodes[-1])):
            return
        if node.op_type == "CastLike" and node.input[1] in self._guessed:
            raise UnsupportedError(
                "op CastLike to the type of what an opaque node gives, which the file does not state"
            )
        body.nodes[first:] = [replace(each, marks={**each.marks, GUESSED: True}) for each in body.nodes[first:]]
        if node.op_type != "Cast":
            self._guessed.update(name for name, value in zip(node.output, results) if value and value.dtype in doubted)

    def _call(
        self,
        node: NodeProto,
        function: FunctionProto,
        call: Draft,
        attributes: Mapping[str, AttributeProto],
        caller: Scope,
        stays_whole: bool,
    ) -> list[Value | None]:
        defaulted = {**{each.name: each for each in function.attribute_proto}, **attributes}
        if not (stays_whole and any(call.outputs) and foreign.can_hold(defaulted)):
            return self._inline(function, call, attributes, caller)
        attrs = foreign.read_attributes(defaulted, partial(tensors.read_tensor, model_path=self.path))
        note = foreign.source_note(node, call.opset, attributes, call.outputs)
        self._guessed.update(formal for formal, name in zip(function.input, node.input) if name in self._guessed)
        body = self.function_body(
            function, call.inputs, attributes, note["results"], caller.opsets, (*caller.path, call.name)
        )
        attrs[DECOMPOSITION] = replace(body, marks={MADE_FOR: dict(attrs), ONNX: note})
        wishes = list(filter(None, call.outputs))
        results = caller.body.add(foreign.op_name(node), call.inputs, attrs, name=call.name, outputs=wishes).outputs
        self._guessed.update(name for formal, name in zip(function.output, node.output) if formal in self._guessed)
        return _at_their_places(results, call.outputs)

    def function_body(
        self,
        function: FunctionProto,
        operands: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        results: Sequence[int],
        opsets: Mapping[str, int],
        path: tuple[str, ...] = (),
    ) -> Graph:
        """The function as a graph for these operands, which gives the results at those places."""
        if results[-1] >= len(function.output):
            raise ShapeError(f"it has {len(function.output)} outputs, not {results[-1] + 1}")
        body = Body(GraphProto(node=function.node, value_info=function.value_info))
        names = chain(function.input, repeat("surplus"))
        inputs = [value and Value(body.value_names.fresh(name), value.type) for value, name in zip(operands, names)]
        wishes = [name if index in results else None for index, name in enumerate(function.output)]
        call = Draft(function.name, function.name, 0, inputs, {}, wishes, body)
        outputs = self._inline(function, call, attributes, Scope(body, opsets, path=path), prefix="")
        if UNREADABLE in outputs:
            raise UnsupportedError(())
        if len(present := list(filter(None, outputs))) < len(results):
            raise ShapeError(f"an output of the function {function.name!r} is an absent input")
        return Graph(function.name, tuple(filter(None, inputs)), tuple(body.nodes), tuple(present))

    def _inline(
        self,
        function: FunctionProto,
        call: Draft,
        attributes: Mapping[str, AttributeProto],
        caller: Scope,
        prefix: str | None = None,
    ) -> list[Value | None]:
        scope = Scope(
            caller.body,
            {**caller.opsets, **functions.opsets_of(function)},
            path=(*caller.path, call.name) if prefix is None else caller.path,
            attributes={**{each.name: each for each in function.attribute_proto}, **attributes},
            prefix=f"{call.name}/" if prefix is None else prefix,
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
                if not _is_known(each, opsets, self.functions) and foreign.op_name(each) not in OPS:
                    self.opaque.add(f"op {foreign.op_name(each)}")
                    continue
                with self._noting():
                    _supported_schema(each, opsets)
            elif key not in self._surveyed:
                self._surveyed.add(key)
                for inner in self.functions[key].node:
                    self._survey(inner, {**opsets, **functions.opsets_of(self.functions[key])})


def _is_native(node: NodeProto) -> bool:
    op = RENAMED.get(node.op_type, node.op_type)
    return not functions.domain_of(node) and (op == "Constant" or (op in OPS and OPS[op].level == "graph"))


def _is_known(node: NodeProto, opsets: Mapping[str, int], local: Mapping[functions.Key, FunctionProto]) -> bool:
    """Whether the IR, the model or ONNX's schema says what the op means."""
    opset = opsets.get(functions.domain_of(node), 0)
    if _is_native(node) or functions.key_of(node) in local:
        return True
    return bool(schema_of(node.op_type, opset, functions.domain_of(node)) and functions.schema_with_body(node, opset))


def _require_opaque(node: NodeProto, opsets: Mapping[str, int]) -> None:
    """A node can be carried along if it holds no graph, works on tensors, and has no name of the lower levels."""
    op, domain = foreign.op_name(node), functions.domain_of(node)
    schema = schema_of(node.op_type, opsets.get(domain, 0), domain)
    takes_tensors = schema is None or all(port.dtypes for port in (*schema.inputs, *schema.outputs))
    if subgraphs(node) or not takes_tensors or (op in OPS and not OPS[op].decomposition):
        raise UnsupportedError(f"op {op}")


def _at_their_places(results: Sequence[Value], wishes: Sequence[str | None]) -> list[Value | None]:
    supply = iter(results)
    return [next(supply) if wish else None for wish in wishes]


def _supported_schema(node: NodeProto, opsets: Mapping[str, int]) -> Schema | None:
    """The schema of a node that can be read. CANN's ops have none."""
    op, domain = node.op_type, functions.domain_of(node)
    opset = opsets.get(domain, 0)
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
