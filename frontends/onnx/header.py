"""What a model says about itself. The graph carries it as a mark, so that an export says the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, helper

from npulab.frontends.onnx.annotations import read_annotations
from npulab.frontends.onnx.protos import opsets_of
from npulab.frontends.onnx.tensors import Declared, declared_shape
from npulab.ir import Dim, Graph, Shape, SymDim
from npulab.ir.core.marks import ONNX

_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def read_header(model: ModelProto, graph: Graph, path: Path | None) -> dict[str, Any]:
    return {
        "fields": {name: item for name in _FIELDS if (item := getattr(model, name)) and not isinstance(item, bytes)},
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "symbols": graph.symbols,
        "outputs": {info.name: declared_shape(info) for info in model.graph.output},
        # The IR gives an output that is listed twice a second name.
        "repeats": {v.name: info.name for v, info in zip(graph.outputs, model.graph.output) if v.name != info.name},
        "versions": (model.ir_version, opsets_of(model).get("")),
        "imports": {domain: version for domain, version in opsets_of(model).items() if domain},
        "functions": [function.SerializeToString() for function in model.functions],
        "notes": read_annotations(model.graph, path),
    }


def write_header(model: ModelProto, graph: Graph) -> None:
    header = graph.marks.get(ONNX, {})
    model.MergeFrom(ModelProto(**{"producer_name": "npulab", **header.get("fields", {})}))
    helper.set_model_props(model, dict(header.get("metadata", {})))


def with_repeated_outputs(graph: Graph) -> Graph:
    """The graph with an output listed twice wherever its source did so, in place of the copy that stood for it."""
    repeats, copies = graph.marks.get(ONNX, {}).get("repeats", {}), {}
    for value in graph.outputs:
        maker, first = graph.producers.get(value.name), graph.values.get(repeats.get(value.name))
        is_copy = maker.op == "Identity" and maker.inputs[0] is first if maker else first and value.data is first.data
        if first and is_copy and not graph.consumers[value.name]:
            copies[value.name] = first
    nodes = tuple(node for node in graph.nodes if not node.outputs or node.output.name not in copies)
    return replace(graph, nodes=nodes, outputs=tuple(copies.get(v.name, v) for v in graph.outputs)) if copies else graph


def output_shapes(graph: Graph) -> list[list[Any] | None]:
    """The shapes that the source declared, as far as inference does not contradict them."""
    header: Mapping[str, Any] = graph.marks.get(ONNX, {})
    symbols, declared = set(graph.symbols), header.get("outputs", {})
    bound = set(header.get("symbols", ())) - symbols
    return [_output_shape(declared.get(value.name), value.shape, symbols, bound) for value in graph.outputs]


def _output_shape(declared: Declared | None, inferred: Shape | None, symbols: set[str], bound: set[str]) -> Any:
    if declared is None or (inferred is not None and len(inferred) != len(declared)):
        return None if inferred is None else list(inferred)

    def choose(said: int | str | None, found: Dim) -> Any:
        if found is None:
            return None if said in bound else said
        # A name of an input's dimension makes a claim; any other name is only a label.
        mistaken = said in symbols and (not isinstance(found, SymDim) or found.is_symbol)
        return said if isinstance(said, str) and not mistaken and not (bound and isinstance(found, int)) else found

    return [choose(said, found) for said, found in zip(declared, inferred or [None] * len(declared))]


def without_source_functions(graph: Graph) -> Graph:
    """The graph such that each function is written anew, with no default values for its attributes."""
    header = graph.marks.get(ONNX)
    return replace(graph, marks={**graph.marks, ONNX: {**header, "functions": ()}}) if header else graph
