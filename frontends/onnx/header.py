"""What a model says about itself. The graph carries it as a mark, so that an export says the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, helper

from npulab.frontends.onnx.tensors import declared_shape
from npulab.ir import Dim, Graph, SymDim, Value

HEADER = "onnx"
_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def read_header(model: ModelProto, graph: Graph) -> dict[str, Any]:
    return {
        "fields": {name: item for name in _FIELDS if (item := getattr(model, name)) and not isinstance(item, bytes)},
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "symbols": graph.symbols,
        "outputs": {info.name: declared_shape(info) for info in model.graph.output},
    }


def write_header(model: ModelProto, graph: Graph) -> None:
    header = graph.marks.get(HEADER, {})
    model.MergeFrom(ModelProto(**{"producer_name": "npulab", **header.get("fields", {})}))
    helper.set_model_props(model, dict(header.get("metadata", {})))


def output_shape(graph: Graph, output: Value) -> list[Any] | None:
    """The shape that the source declared, as far as inference does not contradict it."""
    header: Mapping[str, Any] = graph.marks.get(HEADER, {})
    declared = header.get("outputs", {}).get(output.name)
    inferred = output.shape
    if declared is None or (inferred is not None and len(inferred) != len(declared)):
        return None if inferred is None else list(inferred)
    bound = set(header["symbols"]) - set(graph.symbols)

    def choose(said: int | str | None, found: Dim) -> Any:
        if found is None:
            return None if said in bound else said
        # A name of an input's dimension makes a claim; any other name is only a label.
        mistaken = said in graph.symbols and (not isinstance(found, SymDim) or found.is_symbol)
        return said if isinstance(said, str) and not mistaken and not (bound and isinstance(found, int)) else found

    return [choose(said, found) for said, found in zip(declared, inferred or [None] * len(declared))]
