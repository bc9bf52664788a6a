"""Which opsets have a node of one of ONNX's ops that the IR defines by a body."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

from npulab.frontends.onnx.opsets.schemas import NEWEST, schema_of
from npulab.ir import OPS, Node, Value, dims
from npulab.ir.core.definition import RESULTS
from npulab.ir.core.marks import STANDARD

# No file has these.
OWN_ATTRIBUTES = frozenset({RESULTS, "broadcasts_mask"})


def first_opset(node: Node, start: int) -> int | None:
    """The first opset, from `start` on, whose schema gives the node's meaning. For any other kind of node, `start`."""
    if node.decomposition is None or STANDARD not in node.decomposition.marks:
        return start
    return next((opset for opset in range(start, NEWEST + 1) if _is_in(node, opset)), None)


def _is_in(node: Node, opset: int) -> bool:
    schema = schema_of(node.op, opset)
    if not schema or len(node.inputs) > len(schema.inputs) or off_default(node) - schema.kinds.keys():
        return False
    return implied_attributes(node.op, node.inputs, opset).items() <= node.attrs.items() or _mask_spans_keys(node)


def implied_attributes(op: str, inputs: Sequence[Value | None], opset: int) -> dict[str, int]:
    """Our own attributes that stand for what changed between an op's schemas."""
    return {"broadcasts_mask": int(opset < 24)} if op == "Attention" and any(inputs[3:4]) else {}


def _mask_spans_keys(node: Node) -> bool:
    _, key, _, mask, past = (*node.inputs, None)[:5]
    lengths = [each.shape[-2] if each.shape else None for each in (key, past) if each]
    total = reduce(partial(dims.known, operator.add), lengths)
    return bool(mask and mask.shape and total is not None and mask.shape[-1] == total)


def off_default(node: Node) -> set[str]:
    return {name for name, each in OPS[node.op].attributes.items() if node.attrs[name] != each.default} - OWN_ATTRIBUTES
