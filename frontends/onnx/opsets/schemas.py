"""What ONNX's own op schemas say, remembered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, TensorProto, defs, helper

from npulab.ir import DType
from npulab.ir.core import dtypes

NEWEST = defs.onnx_opset_version()

_DTYPES = {f"tensor({TensorProto.DataType.Name(code).lower()})": dtype for code, dtype in dtypes.BY_CODE.items()}


@dataclass(frozen=True)
class Port:
    # Ports of one group must have one dtype.
    group: str | None
    dtypes: frozenset[DType]
    optional: bool


@dataclass(frozen=True)
class Schema:
    source: Any  # an OpSchema, whose type stub lacks what concerns functions
    since: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    kinds: Mapping[str, Any]
    defaults: Mapping[str, Any]
    required: frozenset[str]


@lru_cache(maxsize=8192)
def schema_of(op: str, opset: int, domain: str = "") -> Schema | None:
    try:
        source = defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        return None
    return Schema(
        source,
        source.since_version,
        tuple(map(_port, source.inputs)),
        tuple(map(_port, source.outputs)),
        {name: int(attribute.type) for name, attribute in source.attributes.items()},  # type: ignore[call-overload]
        {name: plain(each.default_value) for name, each in source.attributes.items() if each.default_value.type},
        frozenset(name for name, each in source.attributes.items() if each.required),
    )


def plain(attribute: AttributeProto) -> Any:
    """An attribute as numbers, text and tuples. Tensors and graphs stay as they are."""
    item = helper.get_attribute_value(attribute)
    if isinstance(item, list):
        return tuple(part.decode(errors="replace") if isinstance(part, bytes) else part for part in item)
    return item.decode(errors="replace") if isinstance(item, bytes) else item


def _port(formal: defs.OpSchema.FormalParameter) -> Port:
    allowed = frozenset(_DTYPES[name] for name in formal.types if name in _DTYPES)
    optional = formal.option == defs.OpSchema.FormalParameterOption.Optional
    return Port(formal.type_str if formal.is_homogeneous else None, allowed, optional)
