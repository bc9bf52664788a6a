"""Named arrays in NumPy's .npz format, as inputs and counterexamples are stored."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping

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


def save_arrays(arrays: Mapping[str, Array], path: PathLike) -> None:
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = _COMMENT + str(VERSION).encode()
        for name, array in arrays.items():
            # The format has no name for bfloat16 and its kin, but a record's one field can bear it.
            if array.dtype.type.__module__ != "numpy":
                array = array.view([(array.dtype.name, f"u{array.itemsize}")])
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load_arrays(path: PathLike) -> dict[str, Array]:
    require_content(path)
    arrays = {}
    try:
        with zipfile.ZipFile(expanded(path)) as archive:
            if archive.comment.startswith(_COMMENT) and int(archive.comment.removeprefix(_COMMENT)) > VERSION:
                raise InputError(f"{path} needs a newer npulab")
            for entry in archive.infolist():
                check_tensor_bytes(entry.file_size, f"{entry.filename} in {path}")
                with archive.open(entry) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                name, fields = entry.filename.removesuffix(".npy"), array.dtype.names
                arrays[name] = array.view(dtypes.as_dtype(fields[0])) if fields else array
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"out of memory while reading {path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OverflowError, OSError, RuntimeError) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from None
    return arrays
