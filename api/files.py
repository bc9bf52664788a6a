"""Opens and writes graphs. Each format is imported when it is first used."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from npulab.ir import Graph
from npulab.ir.analysis.defaults import with_frozen_defaults
from npulab.ir.analysis.weights import SAVING_AS_ONNX, require_weights, without_weights
from npulab.ir.formats.opset import allowing_opset
from npulab.support.errors import InputError
from npulab.support.files import PathLike
from npulab.support.guard import expanded

if TYPE_CHECKING:
    from onnx import ModelProto

_FORMATS = (".onnx", ".onnxtxt", ".npug")
_DEMO = "demo:"


def load(source: PathLike | ModelProto, *, weights: bool = True, freeze_defaults: bool = False) -> Graph:
    """Open a .onnx, .onnxtxt or .npug file, a config.json, an `onnx.ModelProto`, or a demo such as "demo:mlp".

    With `weights=False` the weights have a type and no data: the graph can be shown, costed and rewritten, but not run.
    `freeze_defaults` makes a constant of each input that has a default value.
    """
    graph = _opened(source, weights)
    graph = graph if weights else without_weights(graph)
    return with_frozen_defaults(graph) if freeze_defaults else graph


def is_config(source: PathLike) -> bool:
    """Whether the path names a language model: its config.json, or the folder of that."""
    path = expanded(source)
    return path.suffix.lower() == ".json" or os.path.isfile(path / "config.json")


def _opened(source: PathLike | ModelProto, weights: bool) -> Graph:
    if isinstance(source, str) and source.startswith(_DEMO):
        from npulab.demos import demo

        return demo(source.removeprefix(_DEMO))
    if not isinstance(source, str | os.PathLike):
        return _from_proto(source, weights)
    if is_config(source):
        from npulab.frontends.config import from_config

        return from_config(source, weights=weights)
    path, suffix = path_and_format(source, "open")
    if suffix == ".npug":
        from npulab.ir.formats.npug import load_npug

        return load_npug(path)
    from npulab.frontends import onnx

    return (onnx.load_binary if suffix == ".onnx" else onnx.load_text)(path, weights)


def save(graph: Graph, path: PathLike, *, external_data: bool | None = None, opset: int | None = None) -> None:
    """Write a .onnx, .onnxtxt or .npug file. A failure leaves what was there before.

    `external_data` puts a .onnx file's weights in PATH.data. By default that happens past 2 GB.
    An ONNX model keeps its source's opset, unless `opset` allows another.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"save takes a graph and then a path, not a {type(graph).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"save takes a path, not a {type(path).__name__}")
    path, suffix = path_and_format(path, "write")
    if external_data and suffix != ".onnx":
        raise InputError(f"only .onnx files have external data, not {suffix} files")
    graph = allowing_opset(graph, opset)
    if suffix == ".npug":
        from npulab.ir.formats.npug import save_npug

        return save_npug(graph, path)
    from npulab.frontends import onnx

    return onnx.save_binary(graph, path, external_data) if suffix == ".onnx" else onnx.save_text(graph, path)


def require_savable(graph: Graph, path: PathLike) -> None:
    """Refuse before long work where the weights of a graph of this size could not be written beside `path`."""
    path, suffix = path_and_format(path, "write")
    if suffix != ".npug":
        require_weights(graph, SAVING_AS_ONNX)
    if suffix == ".onnx":
        from npulab.frontends.onnx.storage import require_room

        require_room(graph, path)


def _from_proto(model: object, weights: bool) -> Graph:
    from onnx import ModelProto

    from npulab.frontends.onnx import from_onnx

    if not isinstance(model, ModelProto):
        raise InputError(f"load takes a path or an onnx.ModelProto, not a {type(model).__name__}")
    return from_onnx(model, weights=weights)


def path_and_format(name: PathLike, verb: str) -> tuple[Path, str]:
    path = expanded(name)
    if os.path.isdir(path):
        raise InputError(f"cannot {verb} {name}: it is a folder")
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot {verb} {name}: its name must end in {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}")
    return path, path.suffix.lower()
