"""Finds the body that stands for a node: a function of the model's own, or the one in ONNX's schema."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto

from npulab.frontends.onnx.opsets.schemas import NEWEST, Schema, schema_of
from npulab.frontends.onnx.protos import Key, domain_of, key_of, walk
from npulab.frontends.onnx.tensors import write_type
from npulab.ir import Value
from npulab.ir.core.limits import check_nesting, check_node_count
from npulab.support.errors import GraphError, ShapeError


def local_functions(model: ModelProto) -> dict[Key, FunctionProto]:
    """The model's functions. Those that call themselves, or would expand past the limits, are refused unexpanded."""
    functions = {(domain_of(each), each.name, each.overload): each for each in model.functions}
    sizes: dict[Key, int] = {}

    def size_of(nodes: Iterable[NodeProto], callers: tuple[Key, ...]) -> int:
        check_nesting(len(callers))
        total = 0
        for key in map(key_of, walk(nodes)):
            if key in callers:
                raise GraphError(f"the function {key[1]!r} calls itself")
            if key in functions and key not in sizes:
                sizes[key] = size_of(functions[key].node, (*callers, key))
            total += 1 + sizes.get(key, 0)
        return total

    check_node_count(size_of(model.graph.node, ()) if functions else len(model.graph.node))
    return functions


def schema_with_body(node: NodeProto, opset: int) -> Schema | None:
    """The op's schema in that opset if it has a body, or else the newest one, if that has."""
    for version in (opset, NEWEST):
        schema = schema_of(node.op_type, version, domain_of(node))
        if schema and (schema.source.has_function or schema.source.has_context_dependent_function):
            return schema
    return None


def schema_body(
    schema: Schema, node: NodeProto, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]
) -> FunctionProto:
    """The body for these operands, with the schema's defaults as its own."""
    source = schema.source
    if source.has_function:
        content = source.get_function_with_opset_version(min(source.function_opset_versions))
    else:
        names = [name if value else "" for name, value in zip(node.input, inputs)]
        call = NodeProto(op_type=node.op_type, input=names, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [write_type(value.dtype, value.shape) if value else TypeProto() for value in inputs]
        try:
            content = source.get_context_dependent_function_with_opset_version(
                min(source.context_dependent_function_opset_versions),
                call.SerializeToString(),
                [each.SerializeToString() for each in types],
            )
        except Exception as error:  # ONNX's builders raise whatever their C++ threw
            raise ShapeError(" ".join(str(error).split())) from None
    function: FunctionProto = FunctionProto.FromString(content)
    if not function.node:
        raise ShapeError("ONNX defines no body for these operands and attributes")
    function.attribute_proto.extend(
        each.default_value for each in source.attributes.values() if each.default_value.type
    )
    return function
