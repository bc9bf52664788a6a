"""Remembers results by what a node looks like, since layers repeat and a pipeline prices the same nodes again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar

from npulab.ir import OPS, Node, Value
from npulab.ir.core.graph import fingerprint

T = TypeVar("T")
_LIMIT = 50_000
_ALL: list[Memo[Any]] = []


def signature(node: Node, inputs: tuple[Value | None, ...]) -> Hashable | None:
    """All that inference and pricing see of a tensor op. None for a node that holds more, such as a graph."""
    definition = OPS.get(node.op)
    if definition is None or definition.decomposition or definition.level not in ("graph", "device") or node.subgraphs:
        return None
    operands = []
    for index, value in enumerate(inputs):
        if value and index in definition.static and value.data is not None and value.type.elements is None:
            return None
        operands.append(value and (value.type, value.type.elements, value.is_constant))
    return node.op, fingerprint(node.attrs) if node.attrs else (), *operands, *(value.type for value in node.outputs)


class Memo(Generic[T]):
    def __init__(self) -> None:
        # An empty list for each new key, which `get` fills: `make` can be no part of the key.
        self._slot = lru_cache(_LIMIT)(lambda key: list[T]())
        _ALL.append(self)

    def get(self, key: Hashable | None, make: Callable[[], T]) -> T:
        slot = [] if key is None else self._slot(key)
        if not slot:
            slot.append(make())
        return slot[0]


def forget() -> None:
    """Empty every cache, so that a benchmark can time new queries."""
    for memo in _ALL:
        memo._slot.cache_clear()
