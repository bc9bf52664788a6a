"""Converts ONNX's types and tensors, those in files beside the model too."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from npulab.ir import Array, DType, TensorType
from npulab.ir.analysis.weights import is_weight
from npulab.ir.core import dtypes
from npulab.ir.core.limits import check_tensor_bytes
from npulab.support.errors import InputError, MissingDataError, UnsupportedError
from npulab.support.guard import note_read

Declared = tuple[int | str | None, ...]
# What exporters write for a size that they do not know. Two such axes need not be equal, as two of one name must.
_UNKNOWN = re.compile(r"\W*|-\s*\d+|<?(none|null|nil|nan|n/a|unk|unknown|undefined|dyn|dynamic|any|_)>?", re.IGNORECASE)


def read_dtype(code: int, owner: str) -> DType:
    if code in dtypes.BY_CODE:
        return dtypes.BY_CODE[code]
    if code == TensorProto.UNDEFINED:
        raise InputError(f"{owner} has no element type")
    name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
    raise UnsupportedError(f"element type {name}")


def declared_shape(info: ValueInfoProto) -> Declared | None:
    """The shape as the file has it. An unknown size is None."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    sizes = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in info.type.tensor_type.shape.dim]
    return tuple(None if _UNKNOWN.fullmatch(str(size).strip()) else size for size in sizes)


def require_tensor(info: ValueInfoProto) -> None:
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"{kind.removesuffix('_type').replace('_', ' ')} values")


def read_input_type(info: ValueInfoProto) -> TensorType:
    require_tensor(info)
    result = TensorType(read_dtype(info.type.tensor_type.elem_type, f"input {info.name!r}"), declared_shape(info))
    if result.is_static:
        check_tensor_bytes(result.nbytes, f"input {info.name!r}")
    return result


def write_type(dtype: DType, shape: Iterable[Any] | None) -> TypeProto:
    return helper.make_tensor_type_proto(dtypes.CODES[dtype], None if shape is None else list(map(_write_dim, shape)))


def _write_dim(size: Any) -> int | str | None:
    if isinstance(size, int):
        return size if size < 2**63 else None
    return None if size is None else str(size)


def read_tensor(tensor: TensorProto, model_path: Path | None) -> Array:
    """A read-only array of its own, so that the model's memory can go."""
    owner = f"tensor {tensor.name!r}"
    kind = _checked_type(tensor.data_type, tensor.dims, owner)
    if tensor.data_location == TensorProto.EXTERNAL:
        content = _read_external(tensor, kind.nbytes, model_path)
        if dtypes.BITS[kind.dtype] >= 8:
            return _frozen(content.view(kind.dtype).reshape(kind.static_shape))
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=content.tobytes())
    if model_path and model_path.suffix.lower() == ".onnxtxt":
        _require_in_range(tensor, kind.dtype, owner)
    try:
        return dtypes.frozen_copy(numpy_helper.to_array(tensor))
    except (ValueError, IndexError):
        raise InputError(f"the data of {owner} does not fit its type, {kind}") from None


def _require_in_range(tensor: TensorProto, dtype: DType, owner: str) -> None:
    """Text puts a narrow number into a wide field, from which it would be read modulo the type's size."""
    bits, typed = max(dtypes.BITS[dtype], 8), tensor.int32_data or tensor.uint64_data
    least = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
    if (wrong := next((number for number in typed if not least <= number < least + 2**bits), None)) is not None:
        note = "; ONNX text gives such floats by their bits" * (dtype in dtypes.FLOATS)
        raise InputError(f"{owner} has the element {wrong}, which {dtype.name} cannot hold{note}")


def outline_tensor(tensor: TensorProto, model_path: Path | None) -> Array | TensorType:
    """The type alone of a weight. A setting, such as a shape, is read wherever its data is there."""
    kind = _checked_type(tensor.data_type, tensor.dims, f"tensor {tensor.name!r}")
    if not is_weight(kind):
        with suppress(MissingDataError):
            return read_tensor(tensor, model_path)
    for entry in tensor.external_data:
        if entry.key == "location" and model_path:
            note_read(model_path.parent / entry.value, by_model=model_path)  # unread, it is still not to be replaced
    return kind


def read_sparse_tensor(sparse: SparseTensorProto, model_path: Path | None) -> Array:
    owner = f"sparse tensor {sparse.values.name!r}"
    kind = _checked_type(sparse.values.data_type, sparse.dims, owner)
    values, indices = read_tensor(sparse.values, model_path), read_tensor(sparse.indices, model_path)
    dense = dtypes.aligned_empty(kind.static_shape, kind.dtype)
    dense.fill(0)
    try:
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError):
        raise InputError(f"the indices of {owner} do not fit its type, {kind}") from None
    return _frozen(dense)


def packed_bytes(array: Array) -> memoryview:
    """The array as ONNX stores it, without a copy where the layouts agree."""
    if dtypes.BITS[array.dtype] < 8:
        return memoryview(numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _checked_type(code: int, sizes: Iterable[int], owner: str) -> TensorType:
    shape = tuple(sizes)
    if any(size < 0 for size in shape):
        raise InputError(f"{owner} has a negative size: {list(shape)}")
    kind = TensorType(read_dtype(code, owner), shape)
    check_tensor_bytes(math.prod(shape) * kind.dtype.itemsize, owner)
    return kind


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


def _read_external(tensor: TensorProto, size: int, model_path: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    whereabouts = f"tensor {tensor.name!r} is stored in {location!r}"
    if model_path is None:
        raise MissingDataError(f"{whereabouts}; load the model by its path, so that the file can be found")
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        source = (model_path.parent / location).resolve()
        # Where the model is itself a link, as in a download cache, its data lies beside the link's target.
        folders = model_path.parent.resolve(), model_path.resolve().parent
        if Path(location).is_absolute() or not any(map(source.is_relative_to, folders)):
            raise InputError(f"{whereabouts}, which is outside the model's folder")
        if offset < 0 or length != size:
            raise InputError(f"{whereabouts} as {length} bytes at offset {offset}, but its type needs {size}")
        if source.stat().st_size < offset + size or not source.is_file():
            raise InputError(f"{whereabouts}, which is cut short")
        note_read(source, by_model=model_path)
        content = dtypes.aligned_empty((size,), np.dtype("uint8"))
        with source.open("rb") as file:
            file.seek(offset)
            file.readinto(content.data)
    except InputError:
        raise
    except FileNotFoundError:
        raise MissingDataError(f"{whereabouts}, which does not exist") from None
    except OSError as error:
        raise InputError(f"{whereabouts}, which cannot be read: {error.strerror}") from None
    except (ValueError, RuntimeError):
        raise InputError(f"{whereabouts}, with an invalid location, offset or length") from None
    return content
