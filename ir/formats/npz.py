"""Named arrays in NumPy's .npz format, as inputs and counterexamples are stored."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from tokenize import TokenError
from typing import IO

import numpy as np

from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import Array
from npulab.ir.core.limits import check_tensor_bytes
from npulab.support.errors import InputError
from npulab.support.files import PathLike, replacing, require_content
from npulab.support.guard import expanded

VERSION = 1
# The archive's comment gives the version, so that every member stays an input and `np.load` reads it as it is.
_COMMENT = b"npulab arrays "
_DAMAGE = (zipfile.BadZipFile, zlib.error, TokenError, ValueError, EOFError, OverflowError, OSError, RuntimeError)


def save_arrays(arrays: Mapping[str, Array] | Iterable[tuple[str, Array]], path: PathLike) -> None:
    """Pairs of a name and an array are written as they come, so they need not all be in memory."""
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = _COMMENT + str(VERSION).encode()
        for name, array in arrays.items() if isinstance(arrays, Mapping) else arrays:
            # The format has no name for bfloat16 and its kin, but a record's one field can bear it.
            if array.dtype.type.__module__ != "numpy":
                array = array.view([(array.dtype.name, f"u{array.itemsize}")])
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load_arrays(path: PathLike) -> dict[str, Array]:
    with _opened(path) as archive:
        return {entry.filename.removesuffix(".npy"): _member(archive, entry, path) for entry in archive.infolist()}


def array_readers(path: PathLike) -> dict[str, Callable[[], Array]]:
    """For each array of the file, a function that reads it alone."""

    def read(entry: zipfile.ZipInfo) -> Array:
        with _opened(path) as archive:
            return _member(archive, entry, path)

    with _opened(path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    return {entry.filename.removesuffix(".npy"): partial(read, entry) for entry in entries}


def read_npy(file: IO[bytes]) -> Array:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if fields := array.dtype.names:
        return array.view(dtypes.as_dtype(fields[0]))
    # NumPy's own `save` leaves of bfloat16 only its size.
    return array.view(dtypes.BFLOAT16) if array.dtype == np.dtype("V2") else array


def _member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: PathLike) -> Array:
    check_tensor_bytes(entry.file_size, f"{entry.filename} in {path}")
    with archive.open(entry) as member:
        return read_npy(member)


@contextmanager
def _opened(path: PathLike) -> Iterator[zipfile.ZipFile]:
    require_content(path)
    with reading(path, "an .npz file of plain arrays"), zipfile.ZipFile(expanded(path)) as archive:
        if archive.comment.startswith(_COMMENT) and int(archive.comment.removeprefix(_COMMENT)) > VERSION:
            raise InputError(f"{path} needs a newer npulab")
        yield archive


@contextmanager
def reading(path: PathLike, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns what a damaged file raises into one line that says what `kind` of file it should have been."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *errors)
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"out of memory while reading {path}: {error}") from None
    except damage as error:
        raise InputError(f"{path} is not {kind}: {error}") from None
