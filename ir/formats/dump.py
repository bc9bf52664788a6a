"""Tensors that a runtime or a device dumped, read one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from npulab.ir.core.dtypes import Array
from npulab.ir.core.limits import check_tensor_bytes
from npulab.ir.formats.npz import array_readers, read_npy, reading, save_arrays
from npulab.support.errors import InputError
from npulab.support.files import PathLike, replacing, require_content
from npulab.support.guard import expanded, note_read


class DumpFiles(Mapping[str, Array]):
    """An .npz or .safetensors file, or a folder of .npy files. Nothing is kept: each look-up reads.

    In a folder a tensor goes by its file's path without ".npy". Any other file keeps its name, and gives its bytes.
    """

    def __init__(self, path: PathLike) -> None:
        source = expanded(path)
        self._readers: Mapping[str, Callable[[], Array]]
        if source.is_dir():
            self._readers = _folder(source)
        elif source.suffix.lower() == ".npz":
            self._readers = array_readers(path)
        elif source.suffix.lower() == ".safetensors":
            self._readers = _safetensors(source)
        else:
            require_content(path)
            raise InputError(f"{path} is no dump: give an .npz or .safetensors file, or a folder of .npy files")

    def __getitem__(self, name: str) -> Array:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def save_dump(tensors: Iterable[tuple[str, Array]], path: PathLike) -> None:
    """As .safetensors if the name says so, which needs all tensors in memory; or else as .npz."""
    if expanded(path).suffix.lower() != ".safetensors":
        return save_arrays(tensors, path)
    arrays = {name: np.asarray(array, order="C") for name, array in tensors}
    with replacing(path) as scratch:
        try:
            save_file(arrays, scratch)
        except SafetensorError as error:
            raise InputError(f"{path} cannot be written, but an .npz file may do: {error}") from None


def _folder(folder: Path) -> dict[str, Callable[[], Array]]:
    readers: dict[str, Callable[[], Array]] = {}
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        # Hidden files are a file manager's, such as the `._x.npy` that macOS puts beside `x.npy`.
        if not file.is_dir() and not file.name.startswith("."):
            note_read(file)
            is_array = file.suffix.lower() == ".npy"
            readers[name[:-4] if is_array else name] = partial(_npy if is_array else _raw, file)
    return readers


def _npy(file: Path) -> Array:
    require_content(file)
    check_tensor_bytes(file.stat().st_size, str(file))
    with reading(file, "an .npy file of a plain array"), file.open("rb") as stream:
        return read_npy(stream)


def _raw(file: Path) -> Array:
    require_content(file)
    check_tensor_bytes(file.stat().st_size, str(file))
    return np.fromfile(file, np.uint8)


def _safetensors(file: Path) -> dict[str, Callable[[], Array]]:
    kind = "a .safetensors file that NumPy can hold"

    def read(name: str) -> Array:
        # Opened anew, since an open file is mapped, and the pages that were read would stay in memory.
        with reading(file, kind, SafetensorError, TypeError, AttributeError), safe_open(file, "np") as tensors:
            return np.asarray(tensors.get_tensor(name))

    require_content(file)
    with reading(file, kind, SafetensorError), safe_open(file, "np") as tensors:
        return {name: partial(read, name) for name in tensors.keys()}  # noqa: SIM118
