"""CANN's ops for layouts and for memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from npulab.ir.core import layout
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.movement import concat, split
from npulab.ir.ops.rules import like, normal_axis, require
from npulab.support.errors import ShapeError

CONCATS = ("Concat", "PhonyConcat")
SPLITS = ("Split", "PhonySplit")


@define("TransData", Trait.MOVEMENT, level="device")
def trans_data(x: Value, *, dst_format: str, src_format: str | None = None, c0: int | None = None) -> TensorType:
    """The same tensor in another layout."""
    return layout.stored_as(like(x), dst_format, c0)


@define("TensorMove", Trait.MOVEMENT, standard=False)
def tensor_move(x: Value) -> TensorType:
    """A copy into bytes of its own, where Identity is a view. It carries no elements, so nothing takes it as known."""
    return like(x)


def _setting(attrs: Mapping[str, Any], *spellings: str) -> int | None:
    """An integer that may be given under ONNX's name or CANN's, and as CANN's list of one entry."""
    found = set()
    for name in spellings:
        if (item := attrs.get(name)) is not None:
            try:
                (entry,) = item if isinstance(item, tuple) else (item,)
                found.add(operator.index(entry))
            except (TypeError, ValueError):
                raise ShapeError(f"{name} must be one integer, not {item!r}: pieces lie along one axis") from None
    require(len(found) < 2, f"{' and '.join(name for name in spellings if attrs.get(name) is not None)} disagree")
    return found.pop() if found else None


def joint_axis(attrs: Mapping[str, Any]) -> int:
    """The axis of a concat or a split, phony or ordinary."""
    return _setting(attrs, "axis", "concat_dim", "split_dim") or 0


@define("PhonyConcat", Trait.MOVEMENT, standard=False)
def phony_concat(*inputs: Value, axis: int | None = None, concat_dim: Any = None, N: Any = None) -> TensorType:
    count = _setting({"N": N}, "N")
    require(count in (None, len(inputs)), f"N is {count}, but it has {len(inputs)} inputs")
    joined = concat(*inputs, axis=joint_axis({"axis": axis, "concat_dim": concat_dim}))
    return replace(joined, format=inputs[0].type.format)


@define("PhonySplit", Trait.MOVEMENT, standard=False, outputs=None)
def phony_split(
    x: Value, *, axis: int | None = None, num_outputs: int | None = None, split_dim: Any = None, num_split: Any = None
) -> list[TensorType]:
    along = joint_axis({"axis": axis, "split_dim": split_dim})
    count = _setting({"num_outputs": num_outputs, "num_split": num_split}, "num_outputs", "num_split") or 0
    require(count > 0, "it needs a positive num_split")
    if x.shape is not None and isinstance(whole := x.shape[normal_axis(along, len(x.shape))], int):
        require(whole % count == 0, f"a size of {whole} does not divide into {count} equal pieces")
    return [replace(piece, format=x.type.format) for piece in split(x, axis=along, num_outputs=count)]
