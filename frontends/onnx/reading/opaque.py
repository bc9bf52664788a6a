"""Reads a node whose op nobody has defined. The types of what it gives come from all that the file says around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, checker, helper, shape_inference

from npulab.frontends.onnx import contrib, foreign, tensors
from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.opsets.schemas import Schema, schema_of
from npulab.frontends.onnx.protos import domain_of, subgraphs
from npulab.frontends.onnx.reading.scope import Body, Scope
from npulab.ir import OPS, DType, Node, TensorType, Value
from npulab.ir.core import dtypes
from npulab.ir.core.definition import is_opaque
from npulab.ir.core.marks import GUESSED, LEFT_OUT, ONNX
from npulab.support.errors import UnsupportedError

Operands = Sequence[Value | None]


class OpaqueNodes:
    def __init__(self, path: Path | None) -> None:
        self.ops: set[str] = set()
        self.symbols: set[object] = set()  # those of the model's inputs; any other label can never be bound
        self.guessed: set[str] = set()  # the names in the file of the values whose dtypes rest on a guess
        self._path = path
        self._surroundings: dict[Body, _Surroundings] = {}

    def read(
        self, node: NodeProto, draft: Draft, attributes: Mapping[str, AttributeProto], scope: Scope
    ) -> list[Value | None]:
        op, body = foreign.op_name(node), scope.body
        schema = schema_of(node.op_type, draft.opset, domain_of(node))
        takes_tensors = schema is None or all(port.dtypes for port in (*schema.inputs, *schema.outputs))
        if not takes_tensors or not foreign.can_hold(attributes) or foreign.is_primitive(op):
            raise UnsupportedError(f"op {op}")
        attrs = foreign.read_attributes(attributes, partial(tensors.read_tensor, model_path=self._path))
        marks: dict[str, object] = {}
        if op in OPS and not contrib.defines(op):  # the user has given it a meaning
            return list(body.add(op, draft.inputs, attrs, name=draft.name, outputs=draft.outputs).outputs)
        if op in OPS and self.guessed.isdisjoint(node.input):  # a body is made for its operands' dtypes
            try:
                return foreign.at_their_places(contrib.read_node(op, draft, attrs, attributes).outputs, draft.outputs)
            except UnsupportedError as error:
                marks[LEFT_OUT] = error.missing
        elif op in OPS:
            marks[LEFT_OUT] = (f"op {op} behind an opaque node whose type the file does not state",)
        else:
            self.ops.add(op)
        if body not in self._surroundings:
            self._surroundings[body] = _Surroundings(body.proto, scope.opsets)
        found = self._surroundings[body].results(node, draft.inputs, scope.values, self.guessed)
        self.guessed.update(name for name, each in zip(filter(None, node.output), found) if each.is_guessed)
        names = map(body.value_names.fresh, filter(None, draft.outputs))
        outputs = tuple(Value(name, self._bindable(each.type)) for name, each in zip(names, found))
        attrs[ONNX] = foreign.source_note(node, draft.opset, attributes, draft.outputs)
        if guesses := [at for at, each in enumerate(found) if each.is_guessed]:
            marks[GUESSED] = guesses
        body.append(Node(body.node_names.fresh(draft.name), op, tuple(draft.inputs), outputs, attrs, marks=marks))
        return foreign.at_their_places(outputs, draft.outputs)

    def _bindable(self, declared: TensorType) -> TensorType:
        sizes = declared.shape and tuple(n if type(n) is int or n in self.symbols else None for n in declared.shape)
        return replace(declared, shape=sizes)

    def hand_on_guesses(
        self, node: NodeProto, inputs: Operands, results: Operands, made: list[Node], first: int
    ) -> None:
        """Mark the nodes, from the `first` on, that were made of a guessed dtype, so that no rewrite leans on it."""
        if not self.guessed or (len(made) > first and is_opaque(made[-1])):
            return
        if node.op_type == "CastLike" and node.input[1] in self.guessed:
            raise UnsupportedError("op CastLike to what an opaque node gives, whose type the file does not state")
        if self.guessed.isdisjoint((*node.input, *(info.name for graph in subgraphs(node) for info in graph.output))):
            return
        made[first:] = [replace(each, marks={**each.marks, GUESSED: True}) for each in made[first:]]
        doubted = {value.dtype for name, value in zip(node.input, inputs) if value and name in self.guessed}
        for name, value in zip(node.output, results if node.op_type != "Cast" else ()):
            if value and (value.dtype in doubted or subgraphs(node)):
                self.guessed.add(name)


class Found(NamedTuple):
    type: TensorType
    is_guessed: bool


class _Surroundings:
    """One graph's declared types, and which of its values must share a dtype by their ops' schemas."""

    def __init__(self, graph: GraphProto, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self.declared = {info.name: info for info in (*graph.value_info, *graph.output)}
        self._peers: dict[str, list[list[str]]] = defaultdict(list)
        self._allowed: dict[str, frozenset[DType]] = defaultdict(lambda: frozenset(dtypes.CODES))
        for node in graph.node:
            if schema := self._schema(node):
                self._link(node, schema)

    def results(
        self, node: NodeProto, inputs: Sequence[Value | None], known: Mapping[str, Value | None], guessed: set[str]
    ) -> list[Found]:
        """For each output that is present. `known` has the values that have been read so far."""
        inferred, found = self._inferred(node, inputs, guessed), []
        for name in filter(None, node.output):
            info = self.declared.get(name) or ValueInfoProto()
            info = info if info.type.WhichOneof("value") else inferred.get(name, info)
            tensors.require_tensor(info)
            allowed = self._narrowed(name, known, guessed, info.type.tensor_type.elem_type)
            liked = (*(value.dtype for value in inputs if value), dtypes.FLOAT32, dtypes.INT64, *dtypes.CODES)
            dtype = next(each for each in liked if each in allowed)
            found.append(Found(TensorType(dtype, tensors.declared_shape(info)), len(allowed) > 1))
        return found

    def _schema(self, node: NodeProto) -> Schema | None:
        return schema_of(node.op_type, self.opsets.get(domain_of(node), 0), domain_of(node))

    def _link(self, node: NodeProto, schema: Schema) -> None:
        groups: dict[str, list[str]] = defaultdict(list)
        for names, ports in ((node.input, schema.inputs), (node.output, schema.outputs)):
            for index, name in enumerate(names if ports else ()):
                port = ports[min(index, len(ports) - 1)]
                self._allowed[name] &= port.dtypes
                if name and port.group:
                    groups[port.group].append(name)
                    self._peers[name].append(groups[port.group])
        for each in node.attribute if node.op_type in ("Cast", "Constant") and node.output else ():
            if each.name in ("to", "value"):
                self._allowed[node.output[0]] &= {dtypes.BY_CODE.get(each.i or each.t.data_type)}

    def _narrowed(self, name: str, known: Mapping[str, Value | None], guessed: set[str], code: int) -> set[DType]:
        """The dtypes that the value can have. One that is declared for it settles the matter."""
        if code:
            return {tensors.read_dtype(code, "")}
        allowed, seen, pending = set(dtypes.CODES), {name}, [name]
        while pending and len(allowed) > 1:
            value, info = known.get(each := pending.pop()), self.declared.get(each)
            if value and value.name and each not in guessed:
                return {value.dtype}
            if info and info.type.tensor_type.elem_type:
                return {tensors.read_dtype(info.type.tensor_type.elem_type, "")}
            allowed = allowed & self._allowed[each] or allowed
            fresh = {peer for group in self._peers[each] for peer in group} - seen
            seen |= fresh
            pending += sorted(fresh)
        return allowed

    def _inferred(
        self, node: NodeProto, inputs: Sequence[Value | None], guessed: set[str]
    ) -> dict[str, ValueInfoProto]:
        """What ONNX itself makes of an op that it knows and we do not."""
        if (schema := self._schema(node)) and guessed.isdisjoint(node.input):
            given = {name: tensors.write_type(v.dtype, v.shape) for name, v in zip(node.input, inputs) if v}
            with suppress(shape_inference.InferenceError, checker.ValidationError):
                types = shape_inference.infer_node_outputs(schema.source, node, given)
                return {name: helper.make_value_info(name, kind) for name, kind in types.items()}
        return {}
