"""Prints a graph for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from npulab.ir.core.definition import OPS
from npulab.ir.core.graph import Graph, Node, Value, fingerprint
from npulab.ir.core.marks import ONNX, RECIPE
from npulab.support.text import printable

_INLINE_ELEMENTS = 8


def print_graph(graph: Graph) -> str:
    return "\n".join(map(printable, _lines(graph, "")))


def print_node(node: Node) -> str:
    """One line: results, op, operands, and the attributes that are not at their defaults."""
    defaults = {name: each.default for name, each in OPS[node.op].attributes.items()} if node.op in OPS else {}
    attrs = {
        name: item
        for name, item in node.attrs.items()
        if not isinstance(item, Graph) and not (name in defaults and _is_default(item, defaults[name]))
    }
    arguments = [*map(_operand, node.inputs), *_pairs(attrs)]
    results = ", ".join(map(_declaration, node.outputs))
    line = f"{results + ' = ' if results else ''}{node.op}({', '.join(arguments)}){_marks(node.marks)}"
    line += f" after {', '.join(node.after)}" if node.after else ""
    return line if [node.name] == [value.name for value in node.outputs] else f"{line}  # {node.name}"


def _lines(graph: Graph, indent: str) -> Iterator[str]:
    level = "" if graph.level == "graph" else f" at the {graph.level} level"
    yield f"{indent}graph {graph.name}({', '.join(map(_declaration, graph.inputs))}){level} {{"
    for value in graph.constants.values():
        if not _is_inline(value):
            yield f"{indent}  const {_declaration(value)}"
    for node in graph.nodes:
        yield f"{indent}  {print_node(node)}"
        # An op is known by its name, so its body is spelled out only on request, as `print(node.decomposition)`.
        for name, subgraph in () if node.decomposition else node.subgraphs.items():
            yield f"{indent}    {name}:"
            yield from _lines(subgraph, indent + "    ")
    waits = f" after {', '.join(graph.after)}" if graph.after else ""
    yield f"{indent}  return {', '.join(map(_operand, graph.outputs))}{waits}"
    yield f"{indent}}}"


def _is_default(item: Any, default: Any) -> bool:
    return item == default if isinstance(item, float) else bool(fingerprint(item) == fingerprint(default))


def _is_inline(value: Value) -> bool:
    return value.data is not None and value.data.size <= _INLINE_ELEMENTS and not value.marks


def _operand(value: Value | None) -> str:
    return "_" if value is None else _item(value.data) if _is_inline(value) else f"%{value.name}"


def _declaration(value: Value) -> str:
    return f"{value!r}{_marks(value.marks)}"


def _marks(marks: Mapping[str, Any]) -> str:
    shown = _pairs({name: item for name, item in marks.items() if name != RECIPE})
    return f" {{{', '.join(shown)}}}" if shown else ""


def _pairs(items: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_item(item)}" for name, item in items.items() if name != ONNX]


def _item(item: Any) -> str:
    if isinstance(item, np.ndarray):
        text = np.array2string(item, separator=", ", threshold=_INLINE_ELEMENTS, formatter={"all": str})
        return f"{item.dtype.name}({' '.join(text.split())})"
    if isinstance(item, tuple):
        return f"[{', '.join(map(_item, item))}]"
    return f"{item:.7g}" if isinstance(item, float) else str(item)
