"""ONNX files: the binary form, with its weights inside or beside it, and the text form."""

from __future__ import annotations

import mmap
from contextlib import suppress
from pathlib import Path

import onnx.parser
import onnx.printer
from google.protobuf.message import DecodeError
from onnx import ModelProto, StringStringEntryProto, TensorProto

from npulab.frontends.onnx.header import without_source_functions
from npulab.frontends.onnx.reading.reader import from_onnx
from npulab.frontends.onnx.tensors import packed_bytes
from npulab.frontends.onnx.writing.writer import outline, to_onnx
from npulab.ir import Graph
from npulab.support.errors import InputError, LimitError, OutputError
from npulab.support.files import read_bytes, read_text, replacing, replacing_together, write_text
from npulab.support.guard import is_same_entry, require_writable, writing

# Protobuf ends at 2 GiB, and each tensor needs some bytes beyond its data.
_LARGEST_MODEL = 2**31 - 2**26
_LARGEST_TEXT = 2**29
# Runtimes read shapes and axes while they load the graph, so small tensors stay inside.
_SMALLEST_EXTERNAL = 1024
_PAGE = 4096
_TEXT_ERRORS = (onnx.parser.ParseError, ValueError, IndexError, RuntimeError, DecodeError)


def load_binary(path: Path, weights: bool = True) -> Graph:
    try:
        model = ModelProto.FromString(read_bytes(path))
    except DecodeError as error:
        _require_shallow(error, path)
        raise InputError(f"{path} is cut short, or not an ONNX model") from None
    return from_onnx(model, path, weights)


def load_text(path: Path, weights: bool = True) -> Graph:
    text = read_text(path)
    try:
        model = onnx.parser.parse_model(text)
    except _TEXT_ERRORS as error:
        _require_shallow(error, path)
        raise InputError(f"{path} is not ONNX text: {_cause(error)}") from None
    return from_onnx(model, path, weights)


def _require_shallow(error: Exception, path: Path) -> None:
    if "MaxDepth" in str(error):
        raise LimitError(f"{path} nests its graphs deeper than ONNX can hold; the limit is 31") from None


def _cause(error: Exception) -> str:
    """The parser's place and complaint, without the line that it quotes between them."""
    message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    place, *rest = message.strip().splitlines()
    place = place.removeprefix("[ParseError at position (").removesuffix(")]").replace(":", "")
    return f"{place}: {rest[-1][:200]}" if rest else place


def save_binary(graph: Graph, path: Path, external_data: bool | None = None) -> None:
    model, weights = outline(graph)
    if external_data is None:
        external_data = model.ByteSize() + sum(array.nbytes for array in weights) > _LARGEST_MODEL
    outside = []
    for tensor, array in zip(model.graph.initializer, weights):
        if external_data and array.nbytes >= _SMALLEST_EXTERNAL:
            outside.append((tensor, array))
        else:
            tensor.raw_data = bytes(packed_bytes(array))
    if not outside:
        with replacing(path) as scratch:
            scratch.write_bytes(model.SerializeToString())
        return
    data = _data_path(path)
    with replacing_together(path, data) as (scratch, data_scratch), data_scratch.open("wb") as file:
        for tensor, array in outside:
            file.write(bytes(-file.tell() % _PAGE))
            entries = {"location": data.name, "offset": file.tell(), "length": file.write(packed_bytes(array))}
            tensor.data_location = TensorProto.EXTERNAL
            for key, item in entries.items():
                tensor.external_data.add(key=key, value=str(item))
        scratch.write_bytes(model.SerializeToString())


def require_room(graph: Graph, path: Path) -> None:
    if sum(value.type.nbytes for value in graph.constants.values()) > _LARGEST_MODEL:
        _data_path(path)


def _data_path(path: Path) -> Path:
    """Where the model's weights go, unless another model would then load them as its own."""
    data = path.with_name(f"{path.name}.data")
    require_writable(path, data)
    with writing(data):
        if path.resolve().parent != data.resolve().parent and path.is_symlink():
            raise OutputError(f"cannot write {path}: it links to another folder than its weights; name the file itself")
        for other in path.parent.glob("*.[oO][nN][nN][xX]") if data.is_file() else ():
            if not is_same_entry(other, path) and _refers_to(other, data.name):
                raise OutputError(f"cannot write {data}: it holds the weights of {other}")
    return data


def _refers_to(model: Path, location: str) -> bool:
    """Searches the bytes, which takes no memory, where parsing a model may take gigabytes."""
    entry = StringStringEntryProto(key="location", value=location).SerializeToString()
    with suppress(OSError, ValueError):
        if model.is_file():
            with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(entry) >= 0
    return False


def save_text(graph: Graph, path: Path) -> None:
    if sum(value.type.nbytes for value in graph.constants.values()) > _LARGEST_TEXT:
        raise LimitError(f"cannot write {path}: text holds at most {_LARGEST_TEXT >> 20} MiB of weights; use .onnx")
    text = onnx.printer.to_text(to_onnx(without_source_functions(graph)))  # it leaves out a function's defaults
    try:
        onnx.parser.parse_model(text)
    except _TEXT_ERRORS:
        raise InputError(
            f"cannot write {path}: ONNX's text form cannot spell this graph's weights; use .onnx"
        ) from None
    write_text(path, text + "\n")
