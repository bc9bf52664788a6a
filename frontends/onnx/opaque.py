"""Finds the types of what an opaque node gives, from all that the file says around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx import GraphProto, NodeProto, ValueInfoProto, checker, helper, shape_inference

from npulab.frontends.onnx import tensors
from npulab.frontends.onnx.functions import domain_of
from npulab.frontends.onnx.schemas import Schema, schema_of
from npulab.ir import DType, TensorType, Value
from npulab.ir.core import dtypes


class Found(NamedTuple):
    type: TensorType
    is_guessed: bool


class Surroundings:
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
