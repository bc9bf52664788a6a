"""Nodes whose ops the IR does not define itself: calls of functions, and opaque nodes. Each goes back as it came."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from npulab.frontends.onnx.opsets.schemas import schema_of
from npulab.frontends.onnx.protos import domain_of
from npulab.ir import OPS, Node, Value
from npulab.ir.core import dtypes
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.marks import ONNX

_PLAIN_KINDS = [AttributeProto.AttributeType.Value(kind + s) for kind in ("FLOAT", "INT", "STRING") for s in ("", "S")]


def is_primitive(op: str) -> bool:
    return op in OPS and not OPS[op].decomposition


def op_name(node: NodeProto) -> str:
    """An old op, or a runtime's own, may have the name of one of the IR's, and must not be taken for that."""
    is_taken = is_primitive(node.op_type) or (node.op_type in OPS and OPS[node.op_type].standard)
    domain = domain_of(node) or ("ai.onnx" if is_taken else "")
    return ".".join(filter(None, (domain, node.op_type)))


def can_hold(attributes: Mapping[str, AttributeProto]) -> bool:
    kinds = {attribute.type for attribute in attributes.values()}
    return attributes.keys().isdisjoint((DECOMPOSITION, ONNX)) and kinds <= {*_PLAIN_KINDS, AttributeProto.TENSOR}


def read_attributes(attributes: Mapping[str, AttributeProto], read_tensor: Callable[[Any], Any]) -> dict[str, Any]:
    def item(attribute: AttributeProto) -> Any:
        content = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return read_tensor(content)
        return tuple(map(_as_text, content)) if isinstance(content, list) else _as_text(content)

    return {name: item(attribute) for name, attribute in attributes.items()}


def _as_text(item: Any) -> Any:
    """Vendors keep compiled code in string attributes, and that stays bytes."""
    try:
        return item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        return item


def source_note(
    node: NodeProto, opset: int, attributes: Mapping[str, AttributeProto], wishes: Sequence[str | None]
) -> dict[str, Any]:
    """What else tells the node's op from others, and what writing it back takes.

    An opaque node has it as an attribute, so that whatever compares nodes sees it. A call has it on its body.
    """
    schema = schema_of(node.op_type, opset, domain_of(node))
    return {
        "domain": domain_of(node),
        "op_type": node.op_type,
        "overload": node.overload,
        "version": opset if domain_of(node) else 0,
        "since": schema.since if schema else 0,
        "kinds": {name: attribute.type for name, attribute in attributes.items()},
        # A node of the IR has no absent outputs.
        "results": [index for index, wish in enumerate(wishes) if wish],
        "outputs": len(node.output),
    }


def note_of(node: Node) -> Mapping[str, Any]:
    """Empty for a node that did not come from ONNX."""
    return (node.decomposition.marks if node.decomposition else node.attrs).get(ONNX, {})  # type: ignore[no-any-return]


def domain_and_type(node: Node) -> tuple[str, str]:
    domain, _, op_type = node.op.rpartition(".")
    return note_of(node).get("domain", domain), note_of(node).get("op_type", op_type)


def written_call(node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> NodeProto:
    note, (domain, op_type) = note_of(node), domain_and_type(node)
    places = dict(zip(note.get("results", range(len(outputs))), outputs))
    return NodeProto(
        name=node.name,
        domain=domain or None,
        op_type=op_type,
        overload=note.get("overload") or None,
        input=inputs,
        output=[places.get(index, "") for index in range(note.get("outputs", len(outputs)))],
        attribute=_written_attributes(node, note.get("kinds")),
    )


def _written_attributes(node: Node, kinds: Mapping[str, Any] | None) -> Iterator[AttributeProto]:
    """Of a node from a file, those that it had there: the others are defaults that were filled in."""
    for name, item in node.attrs.items():
        if name == DECOMPOSITION or item is None or (kinds is not None and name not in kinds):
            continue
        if isinstance(item, np.ndarray | np.dtype):
            item = numpy_helper.from_array(item) if isinstance(item, np.ndarray) else dtypes.CODES[item]
        kind = kinds[name] if kinds else AttributeProto.INTS if isinstance(item, tuple) and not item else None
        try:
            yield helper.make_attribute(name, item, attr_type=kind)
        except (TypeError, ValueError):  # the body has its meaning, so this is only there to be read
            yield helper.make_attribute(name, repr(item))


def at_their_places(results: Sequence[Value], wishes: Sequence[str | None]) -> list[Value | None]:
    supply = iter(results)
    return [next(supply) if wish else None for wish in wishes]
