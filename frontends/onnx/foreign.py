"""Nodes whose ops the IR does not define itself: calls of functions, and opaque nodes. Each goes back as it came."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from npulab.frontends.onnx.opsets.schemas import schema_of
from npulab.frontends.onnx.protos import domain_of
from npulab.ir import Node, Value
from npulab.ir.core import dtypes
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.marks import ONNX
from npulab.support.errors import UnsupportedError

_PLAIN_KINDS = [AttributeProto.AttributeType.Value(kind + s) for kind in ("FLOAT", "INT", "STRING") for s in ("", "S")]


def op_name(node: NodeProto) -> str:
    return ".".join(filter(None, (domain_of(node), node.op_type)))


def can_hold(attributes: Mapping[str, AttributeProto]) -> bool:
    kinds = {attribute.type for attribute in attributes.values()}
    return DECOMPOSITION not in attributes and kinds <= {*_PLAIN_KINDS, AttributeProto.TENSOR}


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
    """What writing the node back takes, beside the node itself."""
    schema = schema_of(node.op_type, opset, domain_of(node))
    return {
        "domain": domain_of(node),
        "overload": node.overload,
        "version": opset,
        "since": schema.since if schema else 0,
        "kinds": {name: attribute.type for name, attribute in attributes.items()},
        # A node of the IR has no absent outputs.
        "results": [index for index, wish in enumerate(wishes) if wish],
    }


def note_of(node: Node) -> Mapping[str, Any]:
    """Empty for a node that did not come from ONNX."""
    return (node.decomposition or node).marks.get(ONNX, {})  # type: ignore[no-any-return]


def written_call(node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> NodeProto:
    note = note_of(node)
    domain = note.get("domain", node.op.rpartition(".")[0])
    places = dict(zip(note.get("results", range(len(outputs))), outputs))
    return NodeProto(
        name=node.name,
        domain=domain or None,
        op_type=node.op.removeprefix(f"{domain}.") if domain else node.op,
        overload=note.get("overload") or None,
        input=inputs,
        output=[places.get(index, "") for index in range(max(places, default=-1) + 1)],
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
        except (TypeError, ValueError):
            raise UnsupportedError(f"the attribute {name}={item!r} of op {node.op} in ONNX") from None


def at_their_places(results: Sequence[Value], wishes: Sequence[str | None]) -> list[Value | None]:
    supply = iter(results)
    return [next(supply) if wish else None for wish in wishes]
