"""The two keys of a compiled function. Each covers all the code that made it.

The program's own text covers code wherever it lies, with all that it closes over, but it takes a trace. A key by
name saves that, and is sound only for our own code, whose source is hashed.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Hashable
from functools import cache, partial
from importlib import resources
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib.version
import numpy as np

from npulab.interp.backend.implementation import IMPLEMENTATIONS, Call

_HASHED = ("interp", "ir")
# These are covered by the source's hash, or by a version.
_COVERED = (*(f"npulab.{name}." for name in _HASHED), "jax.", "jaxlib.", "numpy.", "_operator.")


def _hash_source() -> str:
    folders = [Path(str(resources.files(f"npulab.{name}"))) for name in _HASHED]
    files = sorted(file for folder in folders for file in folder.rglob("*.py") if file.is_file())
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


# Taken as the code is imported: a file that is edited later is not the code that runs.
_SOURCE = _hash_source()


def key_by_name(function: Callable[..., Any], static: Hashable, signature: object) -> str | None:
    """None where code of the user's may take part. A call may hold a graph, and so reach any op's implementation."""
    implementations = [each.function for each in IMPLEMENTATIONS.by_op.values()] if isinstance(static, Call) else []
    if (
        not isinstance(function, FunctionType)
        or "<" in function.__qualname__
        or not _are_covered([function, *implementations])
    ):
        return None
    return repr((_machine(), _SOURCE, function.__module__, function.__qualname__, static, signature))


def key_by_program(lowered: Any, options: object) -> str | None:
    """None where the text leaves out constants, as newer versions of JAX do with arrays that a function closes over."""
    text = lowered.as_text()
    return None if "jax.const" in text else repr((_machine(), text, str(lowered.in_tree), options))


def _are_covered(functions: list[Any]) -> bool:
    """Whether these, and the functions that they wrap, are ours or JAX's."""
    seen = set()
    while functions:
        if not callable(each := functions.pop()) or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, partial):
            functions += [each.func, *each.args, *each.keywords.values()]
            continue
        module = getattr(each, "__module__", type(each).__module__)
        if isinstance(each, FunctionType):
            module = each.__globals__.get("__name__")
            functions += [*(cell.cell_contents for cell in each.__closure__ or ()), *(each.__defaults__ or ())]
        if not f"{module}.".startswith(_COVERED):
            return False
    return True


@cache
def _machine() -> str:
    device = jax.devices()[0]
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    versions = jax.__version__, jaxlib.version.__version__, device.client.platform_version, np.__version__
    return repr((versions, device.device_kind, jax.device_count(), features, os.environ.get("XLA_FLAGS")))
