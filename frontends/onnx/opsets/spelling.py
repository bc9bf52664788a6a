"""Spells one node of the IR as ONNX nodes that an opset's schemas accept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.frontends.onnx.opsets.downgrade import TooOld, as_int64, downgrade
from npulab.frontends.onnx.opsets.draft import Draft
from npulab.frontends.onnx.opsets.functions import first_opset
from npulab.frontends.onnx.opsets.schemas import NEWEST, Port, Schema, schema_of
from npulab.ir import OPS, Emitter, Node, Value
from npulab.ir.core import dtypes


@dataclass(frozen=True)
class Spelled:
    draft: Draft
    schema: Schema
    outputs: tuple[Value, ...]


def spell(node: Node, start: int, emitter: Emitter) -> tuple[int, list[Spelled]]:
    """The node in the first opset, from `start` on, that can spell it. Raises TooOld where none can."""
    for opset in range(start, NEWEST):
        with suppress(TooOld):
            return opset, list(_spelled(node, opset, emitter))
    return NEWEST, list(_spelled(node, NEWEST, emitter))


def opset_and_length(node: Node, start: int) -> tuple[int, int] | None:
    if node.decomposition:
        opset = first_opset(node, start)
        return (opset, 1) if opset else None
    try:
        opset, spelled = spell(node, start, Emitter())
    except TooOld:
        return None
    return opset, len(spelled)


def _spelled(node: Node, opset: int, emitter: Emitter) -> Iterator[Spelled]:
    if node.op not in OPS or OPS[node.op].decomposition:
        raise TooOld("")
    emitter.nodes = []
    outputs: list[str | None] = [value.name for value in node.outputs]
    draft = Draft(node.name, node.op, opset, list(node.inputs), dict(node.attrs), outputs, emitter)
    downgrade(draft)
    schema = schema_of(draft.op, opset)
    if schema is None or schema.source.deprecated or (draft.op == node.op and not OPS[node.op].standard):
        raise TooOld("")
    while draft.inputs and draft.inputs[-1] is None and len(draft.inputs) > schema.source.min_input:
        draft.inputs.pop()
    if draft.op == "Loop":
        draft.put(1, draft.input(1))
    _widen_lists(draft, schema)
    _check_ports(draft, node.outputs, schema)
    draft.attrs = dict(_needed_attributes(draft, node, schema))
    if absent := schema.required - draft.attrs.keys():
        raise TooOld(f"no {min(absent)}")
    for added in emitter.nodes:
        yield from _spelled(added, opset, emitter)
    yield Spelled(draft, schema, node.outputs)


def _widen_lists(node: Draft, schema: Schema) -> None:
    """The IR takes shapes, axes and indices as int32 too, where ONNX may want int64."""
    pairs = list(zip(node.inputs, schema.inputs))
    wide = {port.group for value, port in pairs if value and value.dtype == dtypes.INT64}
    for index, (value, port) in enumerate(pairs):
        is_list = value and value.dtype == dtypes.INT32 and dtypes.INT64 in port.dtypes <= dtypes.INDICES
        if value and is_list and (dtypes.INT32 not in port.dtypes or port.group in wide):
            node.inputs[index] = as_int64(node, value)


def _check_ports(node: Draft, outputs: Sequence[Value], schema: Schema) -> None:
    inputs = node.inputs[: len(node.inputs) - capture_count(node)]
    if not schema.source.min_input <= len(inputs) <= schema.source.max_input:
        raise TooOld(f"{len(inputs)} inputs")
    if len(outputs) > schema.source.max_output:
        raise TooOld(f"{len(outputs)} outputs")
    groups: dict[str, Any] = {}
    ports: list[tuple[Value | None, Port]] = []
    for values, formal in ((inputs, schema.inputs), (outputs, schema.outputs)):
        ports += [(value, formal[min(index, len(formal) - 1)]) for index, value in enumerate(values)]
    for value, port in ports:
        if value is None:
            if not port.optional:
                raise TooOld("an absent input")
        elif value.dtype not in port.dtypes:
            raise TooOld(value.dtype.name)
        elif port.group and groups.setdefault(port.group, value.dtype) != value.dtype:
            raise TooOld(f"both {groups[port.group].name} and {value.dtype.name}")


def capture_count(node: Draft) -> int:
    return len(node.inputs) - 1 if node.op == "If" else int(node.attrs.get("num_captures", 0))


def _needed_attributes(node: Draft, source: Node, schema: Schema) -> Iterator[tuple[str, Any]]:
    """Those that differ from the opset's defaults. One that the opset lacks must be at the IR's default."""
    for name, item in node.attrs.items():
        if item is None:
            continue
        if name in schema.kinds or name == "num_captures":
            is_default = name in schema.defaults and stored(item) == schema.defaults[name]
            # ONNX's checker expands this op's function without its defaults, and then fails.
            if not is_default or node.op == "MeanVarianceNormalization":
                yield name, item
        elif not _says_nothing(source.op, name, item):
            raise TooOld(f"the attribute {name}")


def _says_nothing(op: str, name: str, item: Any) -> bool:
    if name == "dilations":
        return set(item) <= {1}
    attribute = OPS[op].attributes.get(name)
    return attribute is not None and stored(item) == stored(attribute.default)


def stored(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return dtypes.CODES[item]
    return float(np.float32(item)) if isinstance(item, float) else item
