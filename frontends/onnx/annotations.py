"""Doc strings, metadata, denotations and quantization annotations.

None of them changes a result, so the IR does not model them. A graph carries them as one mark, by the names of nodes
and values, and each goes back on whatever still has its name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx import GraphProto, NodeProto, TensorAnnotation, TensorProto, TypeProto, ValueInfoProto, numpy_helper

from npulab.frontends.onnx.protos import subgraphs, walk
from npulab.frontends.onnx.tensors import read_tensor
from npulab.support.errors import MissingDataError, UnsupportedError

_NOTES = ("doc_string", "metadata_props")


def read_annotations(proto: GraphProto, path: Path | None = None) -> dict[str, Any]:
    """Each as a serialized message that holds nothing else. Kinds of which there are none are left out."""
    # A branch's nodes may be lifted out of it. The graph's own come later, and so win a name.
    nodes = (*(inner for node in proto.node for graph in subgraphs(node) for inner in walk(graph.node)), *proto.node)
    infos = (*proto.value_info, *proto.input, *proto.output)
    constants = [(node.output[0], node) for node in proto.node if node.op_type == "Constant" and node.output]
    stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in proto.initializer]
    stored += [(name, holder) for name, node in constants for holder in (*(each.t for each in node.attribute), node)]
    quantizers = {entry.value for each in proto.quantization_annotation for entry in each.quant_parameter_tensor_names}
    found = {
        "graph": _notes(proto),
        "nodes": _present((node.name or next(filter(None, node.output), ""), _notes(node)) for node in nodes),
        "tensors": _present((name, _notes(holder, TensorProto)) for name, holder in stored),
        "values": _present((info.name, _notes(info)) for info in infos),
        "denotations": _present((info.name, _denotations(info)) for info in infos),
        "quantization": [each.SerializeToString() for each in proto.quantization_annotation],
        # Mostly no node reads these, so the graph would not keep them.
        "quantizers": _present(
            (tensor.name, _with_data(tensor, path)) for tensor in proto.initializer if tensor.name in quantizers
        ),
    }
    return {kind: notes for kind, notes in found.items() if notes}


def write_annotations(proto: GraphProto, notes: Mapping[str, Any], inner: Iterable[ValueInfoProto]) -> None:
    """`inner` describes the annotated values that are neither inputs nor outputs."""
    proto.MergeFromString(notes.get("graph", b""))
    proto.value_info.extend(inner)
    infos = (*proto.value_info, *proto.input, *proto.output)
    for kind, holders in (("nodes", proto.node), ("tensors", proto.initializer), ("values", infos)):
        for holder in holders if kind in notes else ():
            holder.MergeFromString(notes[kind].get(holder.name, b""))
    for info in infos if "denotations" in notes else ():
        whole, *axes = notes["denotations"].get(info.name, ("",))
        sizes = info.type.tensor_type.shape.dim
        for size, text in zip(sizes, axes) if len(sizes) == len(axes) else ():
            size.MergeFrom(type(size)(denotation=text or None))
        info.type.MergeFrom(TypeProto(denotation=whole or None))
    _write_quantization(proto, notes)


def annotated_values(notes: Mapping[str, Any]) -> list[str]:
    return list({**notes.get("values", {}), **notes.get("denotations", {})})


def _write_quantization(proto: GraphProto, notes: Mapping[str, Any]) -> None:
    names = {name for node in proto.node for name in node.output}
    names.update((info.name for info in proto.input), (tensor.name for tensor in proto.initializer))
    spare = notes.get("quantizers", {})
    for annotation in map(TensorAnnotation.FromString, notes.get("quantization", ())):
        lacking = {entry.value for entry in annotation.quant_parameter_tensor_names} - names
        if annotation.tensor_name in names and lacking <= spare.keys():
            proto.quantization_annotation.append(annotation)
            proto.initializer.extend(TensorProto.FromString(spare[name]) for name in sorted(lacking))
            names |= lacking


def _notes(holder: GraphProto | NodeProto | TensorProto | ValueInfoProto, kind: Any = None) -> bytes:
    # Protobuf hands over bytes in place of a string that it cannot decode.
    fields = {name: item for name in _NOTES if (item := getattr(holder, name)) and not isinstance(item, bytes)}
    return bytes((kind or type(holder))(**fields).SerializeToString()) if fields else b""


def _with_data(tensor: TensorProto, path: Path | None) -> bytes:
    with suppress(MissingDataError, UnsupportedError):
        return numpy_helper.from_array(read_tensor(tensor, path), tensor.name).SerializeToString()
    return b""


def _denotations(info: ValueInfoProto) -> tuple[str, ...]:
    texts = info.type.denotation, *(size.denotation for size in info.type.tensor_type.shape.dim)
    return texts if any(texts) and all(isinstance(text, str) for text in texts) else ()


def _present(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: item for name, item in entries if item and isinstance(name, str)}
