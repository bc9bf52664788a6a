"""Holds a node to its schema, and tells whether anything says what its op means."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import AttributeProto, FunctionProto, NodeProto

from npulab.frontends.onnx import tensors
from npulab.frontends.onnx.foreign import is_primitive
from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.opsets.schemas import NEWEST, Schema, schema_of
from npulab.frontends.onnx.opsets.upgrade import RENAMED
from npulab.frontends.onnx.protos import Key, domain_of, key_of
from npulab.frontends.onnx.reading import functions
from npulab.ir import OPS
from npulab.ir.formats.opset import OLDEST
from npulab.support.errors import ShapeError, UnsupportedError


def is_native(node: NodeProto) -> bool:
    op = RENAMED.get(node.op_type, node.op_type)
    return not domain_of(node) and (op == "Constant" or (is_primitive(op) and OPS[op].level == "graph"))


def is_known(node: NodeProto, opsets: Mapping[str, int], local: Mapping[Key, FunctionProto]) -> bool:
    """Whether the IR, the model or ONNX's schema says what the op means."""
    opset = opsets.get(domain_of(node), 0)
    if key_of(node) in local:
        return True
    if is_native(node):  # CANN's ops have no schema, and a runtime's own may be older than ONNX's of that name
        return bool(schema_of(node.op_type, opset)) or not schema_of(node.op_type, NEWEST)
    return bool(schema_of(node.op_type, opset, domain_of(node)) and functions.schema_with_body(node, opset))


def supported_schema(node: NodeProto, opsets: Mapping[str, int]) -> Schema | None:
    """The schema of a node that can be read. CANN's ops have none."""
    op, domain = node.op_type, domain_of(node)
    opset = opsets.get(domain, 0)
    if domain:
        return schema_of(op, opset, domain)
    if opset > NEWEST:
        raise UnsupportedError(f"opset {opset} (the newest is {NEWEST})")
    schema, oldest = schema_of(op, opset), schema_of(op, OLDEST)
    if schema and oldest and schema.since < oldest.since:
        raise UnsupportedError(f"op {op} in opset {opset} (it is read from opset {oldest.since} on)")
    return schema


def check_call(schema: Schema, node: Draft, attributes: Mapping[str, AttributeProto]) -> None:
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


def fit_attributes(node: Draft, schema: Schema | None) -> list[str]:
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
