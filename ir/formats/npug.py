"""The .npug file: a safetensors container that holds the graph as JSON, and each array as bytes."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import Array
from npulab.ir.core.graph import Graph, Node, Origin, Value
from npulab.ir.core.limits import check_nesting, check_node_count
from npulab.ir.core.types import TensorType
from npulab.support.errors import GraphError, InputError, NpulabError
from npulab.support.files import PathLike, replacing, require_content

# Version 2 added a last entry to nodes, their origin, and to values, the identity of a constant without data.
VERSION = 2


def save_npug(graph: Graph, path: PathLike) -> None:
    writer = _Writer()
    text = json.dumps(writer.graph(graph), separators=(",", ":"), allow_nan=False)
    blobs = {"graph": np.frombuffer(text.encode(), np.uint8), **writer.blobs}
    metadata = {"format": "npug", "version": str(VERSION), "crc32": checksum(blobs)}
    with replacing(path) as scratch:
        try:
            safetensors.numpy.save_file(blobs, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from None


def load_npug(path: PathLike) -> Graph:
    """The graph as it was saved. A broken graph may be saved too, so it is not verified here."""
    require_content(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "npug":
                raise InputError(f"{path} is a safetensors file, but holds no npulab graph")
            if int(metadata["version"]) > VERSION:
                raise InputError(f"{path} has format version {metadata['version']}; it needs a newer npulab")
            blobs = {name: dtypes.frozen_copy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        if checksum(blobs) != metadata["crc32"]:
            raise ValueError("its checksum does not match")
        return _Reader(blobs, int(metadata["version"])).graph(json.loads(blobs["graph"].tobytes()), 0)
    except InputError:
        raise
    except (safetensors.SafetensorError, NpulabError, *_MALFORMED) as error:
        raise InputError(f"{path} is not a whole .npug file: {error}") from None


_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def checksum(blobs: Mapping[str, Array]) -> str:
    total = 0
    for name in sorted(blobs):
        total = zlib.crc32(blobs[name].data, total)
    return str(total)


class _Writer:
    def __init__(self) -> None:
        self.blobs: dict[str, Array] = {}
        self._blob_names: dict[int, str] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        numbers: dict[Value, int] = {}

        def ports(values: tuple[Value | None, ...]) -> list[int | None]:
            return [value and numbers.setdefault(value, len(numbers)) for value in values]

        def node(n: Node) -> list[Any]:
            attrs, marks = self.table(n.attrs), self.table(n.marks)
            return [n.name, n.op, ports(n.inputs), ports(n.outputs), attrs, n.after, marks, n.origin]

        return {
            "name": graph.name,
            "level": graph.level,
            "inputs": ports(graph.inputs),
            "nodes": list(map(node, graph.nodes)),
            "outputs": ports(graph.outputs),
            "after": graph.after,
            "marks": self.table(graph.marks),
            "values": [
                [v.name, self.type(v.type), self.item(v.data), self.table(v.marks), v.identity] for v in numbers
            ],
        }

    def type(self, described: TensorType) -> list[Any]:
        origin = described.origin and self.type(described.origin)
        return [
            described.dtype.name,
            self.item(described.shape),
            described.format,
            origin,
            self.item(described.elements),
        ]

    def table(self, items: Mapping[str, Any]) -> dict[str, Any]:
        if not all(isinstance(key, str) for key in items):
            raise GraphError(f"a .npug file cannot hold a mapping with the keys {list(items)}")
        return {key: self.item(item) for key, item in items.items()}

    def item(self, item: Any) -> Any:
        """JSON's own types stand for themselves; any other is an object whose one key names its kind."""
        match item:
            case float() if not math.isfinite(item):
                return {"float": str(item)}
            case None | bool() | int() | float() | str():
                return item
            case tuple():
                return list(map(self.item, item))
            case Mapping():
                return {"table": self.table(item)}
            case bytes():
                return {"bytes": item.hex()}
            case np.dtype():
                return {"dtype": item.name}
            case np.ndarray():
                name = self._blob_names.setdefault(id(item), str(len(self._blob_names)))
                self.blobs[name] = np.ascontiguousarray(item).reshape(-1).view(np.uint8)
                return {"array": [name, item.dtype.name, item.shape]}
            case dims.SymDim():
                return {"dim": [[factor, list(map(self.atom, atoms))] for atoms, factor in item.terms.items()]}
            case TensorType():
                return {"type": self.type(item)}
            case Graph():
                return {"graph": self.graph(item)}
        raise GraphError(f"a .npug file cannot hold a {type(item).__name__} as an attribute or a mark")

    def atom(self, atom: dims.Atom) -> Any:
        return [atom.function, *map(self.item, atom.arguments)] if atom.function else atom.text


class _Reader:
    def __init__(self, blobs: Mapping[str, Array], version: int) -> None:
        self.blobs, self.version = blobs, version
        self._arrays: dict[str, Array] = {}

    def _current(self, entry: list[Any]) -> list[Any]:
        return [*entry, None] if self.version == 1 else entry

    def graph(self, entry: Any, depth: int) -> Graph:
        check_nesting(depth)
        check_node_count(len(entry["nodes"]))
        values = {
            number: Value(
                _text(name),
                self.type(described),
                None if data is None else self.array(*data["array"]),
                self.table(marks, depth),
                identity and _text(identity),
            )
            for number, (name, described, data, marks, identity) in enumerate(map(self._current, entry["values"]))
        }
        nodes = [
            Node(
                _text(name),
                _text(op),
                tuple(None if number is None else values[number] for number in inputs),
                tuple(values[number] for number in outputs),
                _LATER_ATTRIBUTES.get(op, {}) | self.table(attrs, depth),
                tuple(map(_text, after)),
                self.table(marks, depth),
                origin and Origin(*map(_text, origin)),
            )
            for name, op, inputs, outputs, attrs, after, marks, origin in map(self._current, entry["nodes"])
        ]
        return Graph(
            _text(entry["name"]),
            tuple(values[number] for number in entry["inputs"]),
            tuple(nodes),
            tuple(values[number] for number in entry["outputs"]),
            _text(entry["level"]),
            tuple(map(_text, entry["after"])),
            self.table(entry["marks"], depth),
        )

    def type(self, entry: Any) -> TensorType:
        dtype, shape, format, origin, elements = entry
        origin = None if origin is None else self.type(origin)
        described = TensorType(_text(dtype), self.item(shape), format, origin, self.item(elements))
        known = described.elements
        if known is not None and not (len(known) == described.size and all(isinstance(e, _ELEMENT) for e in known)):
            raise ValueError(f"{described} cannot have the elements {known}")
        return described

    def table(self, entry: Any, depth: int) -> dict[str, Any]:
        return {key: self.item(item, depth) for key, item in entry.items()}

    def array(self, name: str, dtype: str, shape: list[int]) -> Array:
        if name not in self._arrays:
            self._arrays[name] = self.blobs[name].view(dtypes.as_dtype(dtype)).reshape(shape)
        return self._arrays[name]

    def item(self, entry: Any, depth: int = 0) -> Any:
        match entry:
            case list():
                return tuple(self.item(part, depth) for part in entry)
            case {"float": text}:
                return float(text)
            case {"table": table}:
                return self.table(table, depth)
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"dtype": name}:
                return dtypes.as_dtype(name)
            case {"array": parts}:
                return self.array(*parts)
            case {"dim": terms}:
                return dims.polynomial((tuple(map(self.atom, atoms)), int(factor)) for factor, atoms in terms)
            case {"type": described}:
                return self.type(described)
            case {"graph": graph}:
                return self.graph(graph, depth + 1)
            case dict():
                raise ValueError(f"it has an item of the unknown kind {list(entry)}")
        return entry

    def atom(self, entry: Any) -> dims.Atom:
        if isinstance(entry, str):
            return dims.Atom(entry)
        function, a, b = map(self.item, entry)
        if function not in dims.FUNCTIONS or not isinstance(a, dims.Known) or not isinstance(b, dims.Known):
            raise ValueError(f"{entry} is no dimension")
        return dims.Atom.applied(function, a, b)


# Those that an op gained after files had been written, with the values that keep its meaning.
_LATER_ATTRIBUTES = {op: {"steps": None} for op in ("tile.CopyIn", "tile.Move", "tile.CopyOut")}
_ELEMENT = int | float | dims.SymDim | None


def _text(entry: Any) -> str:
    if not isinstance(entry, str):
        raise TypeError(f"{entry!r} is no name")
    return entry
