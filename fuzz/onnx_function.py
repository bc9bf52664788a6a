"""Another tool's optimizer, as a pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import onnx
from onnx import ModelProto

from npulab.frontends.onnx import from_onnx, to_onnx
from npulab.ir import Graph
from npulab.passes import Context, Pass
from npulab.support.errors import GraphError, NpulabError, UnsupportedError

OnnxFunction = Callable[[ModelProto], ModelProto]


class InvalidModelError(GraphError):
    """The function gave something that is not valid ONNX."""


class UnreadableModelError(NpulabError):
    """The function gave a model that may well be right, but that npulab cannot run."""


def onnx_pass(function: OnnxFunction) -> Pass:
    @dataclass(frozen=True)
    class FromOnnxFunction(Pass):
        name = getattr(function, "__name__", type(function).__name__)

        def precheck(self, graph: Graph, context: Context) -> None:
            _read(to_onnx(graph))

        def run(self, graph: Graph, context: Context) -> Graph:
            model = to_onnx(graph)
            given = from_onnx(model)  # read first, since the function may work in place
            result = _read(function(model))
            return graph if (result.digest, _ports(result)) == (given.digest, _ports(given)) else result

    return FromOnnxFunction()


def as_exported(graph: Graph) -> Graph:
    """What the function is really given: ONNX rounds attributes to float32, and no optimizer is to blame for that."""
    with suppress(NpulabError):  # the precheck refuses it later
        return from_onnx(to_onnx(graph))
    return graph


def _ports(graph: Graph) -> list[str]:
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def _read(model: object) -> Graph:
    if not isinstance(model, ModelProto):
        raise InvalidModelError(f"it returned {type(model).__name__}, not a ModelProto")
    try:
        onnx.checker.check_model(model, full_check=True)
        graph = from_onnx(model)
    except UnsupportedError as error:
        raise UnreadableModelError(f"its result is {error}") from None
    except (NpulabError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InvalidModelError(f"its result is not valid ONNX: {' '.join(str(error).split())}") from None
    return graph
