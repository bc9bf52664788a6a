"""The ops of onnxruntime and ONNX that the IR defines by bodies. In a file each is a plain node, so its kernel runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.opsets.functions import OWN_ATTRIBUTES, implied_attributes, off_default
from npulab.frontends.onnx.opsets.schemas import schema_of
from npulab.ir import OPS, Node
from npulab.ir.build.builder import completed_attributes
from npulab.ir.contrib.defining import ContribDecomposer
from npulab.ir.core.definition import RESULTS
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.marks import CONTRIB, ONNX
from npulab.support.errors import ShapeError, UnsupportedError

# Their schemas let any attribute pass, and onnxruntime's own tools have written "epsion" into such nodes.
IGNORE_OTHER_ATTRIBUTES = ("LayerNormalization", "SimplifiedLayerNormalization")

_KINDS = {
    "int": AttributeProto.INT,
    "float": AttributeProto.FLOAT,
    "str": AttributeProto.STRING,
    "Ints": AttributeProto.INTS,
    "Floats": AttributeProto.FLOATS,
}


def defines(op: str) -> bool:
    return op in OPS and isinstance(OPS[op].decomposition, ContribDecomposer)


def is_contrib(node: Node) -> bool:
    """A function of a model, or a user's op, may have the same name."""
    return node.decomposition is not None and CONTRIB in node.decomposition.marks


def is_standard(op: str) -> bool:
    return defines(op) and OPS[op].standard


def read_node(op: str, draft: Draft, given: Mapping[str, Any], attributes: Mapping[str, AttributeProto]) -> Node:
    """Raises UnsupportedError for a form that the op's body leaves out, and has then added nothing."""
    known = OPS[op].attributes.keys() - OWN_ATTRIBUTES
    attrs: dict[str, Any] = {name: item for name, item in given.items() if name in known}
    attrs |= implied_attributes(op, draft.inputs, draft.opset)
    places = tuple(index for index, wish in enumerate(draft.outputs) if wish)
    lacking = [f"the attribute {name}" for name in given.keys() - known if draft.op not in IGNORE_OTHER_ATTRIBUTES]
    if not OPS[op].variadic and any(draft.inputs[len(OPS[op].operands) :]):
        lacking.append(f"{len(draft.inputs)} inputs")
    if RESULTS in OPS[op].attributes and places:
        attrs[RESULTS] = places
    elif places != (0,):
        lacking.append(f"{len(draft.outputs)} outputs")
    if lacking:
        raise UnsupportedError(f"op {op} with {form}" for form in lacking)
    inputs = list(draft.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    try:
        attrs = dict(completed_attributes(OPS[op], inputs, attrs))
    except ShapeError as error:  # which may name a node of the body, and the file has no such node
        raise ShapeError(f"{op} node {draft.name!r}: {error}") from None
    ignored = [each.SerializeToString() for name, each in attributes.items() if name not in known]
    note = {"stated": sorted(given.keys() & known), "ignored": ignored, "inputs": len(draft.inputs)}
    attrs[DECOMPOSITION] = replace(attrs[DECOMPOSITION], marks={**attrs[DECOMPOSITION].marks, ONNX: note})
    return draft.emitter.add(op, inputs, attrs, name=draft.name, outputs=list(filter(None, draft.outputs)))


def written_node(node: Node, inputs: Sequence[str], outputs: Sequence[str], *, opset: int) -> NodeProto:
    """It has the attributes that its source stated, and any other that is not at its default."""
    assert node.decomposition is not None
    note, record = node.decomposition.marks.get(ONNX, {}), OPS[node.op]
    domain, _, op_type = node.op.rpartition(".")
    places = dict(zip(node.attrs.get(RESULTS, (0,)), outputs))
    proto = NodeProto(name=node.name, domain=domain.removeprefix("ai.onnx") or None, op_type=op_type, input=inputs)
    # Some kernels need a last input that is absent to be listed all the same.
    proto.input.extend([""] * (note.get("inputs", 0) - len(inputs)))
    proto.output.extend(places.get(index, "") for index in range(max(places) + 1))
    written = {*off_default(node), *note.get("stated", ())}
    if record.standard and (schema := schema_of(op_type, opset)):  # which may be older than the source's
        written &= schema.kinds.keys()
    for name, attribute in record.attributes.items():
        if name in written:
            proto.attribute.append(helper.make_attribute(name, node.attrs[name], attr_type=_KINDS[attribute.kind]))
    proto.attribute.extend(map(AttributeProto.FromString, note.get("ignored", ())))
    return proto
