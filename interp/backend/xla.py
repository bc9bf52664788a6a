"""Compiles small functions so that XLA keeps their arithmetic as written, and remembers them on disk.

JAX's own persistent cache is a global switch in the user's config, and a hit there still pays for tracing.
"""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable
from platformdirs import user_cache_path

import npulab.ir
from npulab.ir import Array, DType
from npulab.support.errors import InputError
from npulab.support.files import replacing

# Without these XLA turns x/c into x*(1/c), and splits small programs over threads at a loss.
_NEVER = ("algsimp", "cpu-parallel-task-assigner")
# These contract to FMA and skip roundings. The second hands chains of ops to YNNPACK, which fails on some broadcasts.
_FUSING = ("fusion", "dot-library-rewriter")
_SINGLE = {"add", "sub", "mul", "div", "max", "min", "dot_general", "reduce_sum", "reduce_max", "reduce_min"}
# Past this many files, the older half of the cache is deleted. A file has about 10 KB.
_MOST_ENTRIES = 40_000
_SUFFIX = ".program"
_DIGEST_BYTES = hashlib.sha256().digest_size
_JAX_CACHE_HIT = "/jax/compilation_cache/cache_hits"

Signature = tuple[tuple[tuple[int, ...], DType] | None, ...]


def on_xla(function: Callable[..., Any], static: Hashable, *arrays: Any) -> tuple[Array, ...]:
    """Run `function(static, *arrays)`, which gives a tuple. `repr(static)` must say all that the code depends on."""
    return tuple(map(np.asarray, executable(function, static, signature_of(arrays))(*arrays)))


def signature_of(arrays: Sequence[Any]) -> Signature:
    return tuple(None if array is None else (array.shape, array.dtype) for array in arrays)


@contextmanager
def tracing() -> Iterator[None]:
    """The settings that kernels are written for, whatever the user's are."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@lru_cache(maxsize=4096)
def executable(function: Callable[..., Any], static: Hashable, signature: Signature) -> Any:
    """The compiled function. Call it, and this, inside `jax.enable_x64(True)`."""
    by_call = _entry(_source_hash(), function.__module__, function.__qualname__, repr(static), repr(signature))
    if compiled := _load(by_call):
        return compiled
    abstract = [each and jax.ShapeDtypeStruct(*each) for each in signature]
    with tracing():
        traced = jax.jit(partial(function, static), keep_unused=True).trace(*abstract)
        lowered = traced.lower()
    # A second key, by the program itself, outlives changes to our source that leave this kernel alone.
    options = _as_written(traced.jaxpr)
    by_program = _entry(lowered.as_text(), str(lowered.in_tree), repr(options))
    if compiled := _load(by_program):
        # Copied, since an executable that was loaded loses its code when it is serialized again.
        _store([by_call], by_program.read_bytes)
        return compiled
    with _jax_events() as events:
        compiled = lowered.compile(options)
    # For the same reason, nothing is stored that came from JAX's own cache, which the user may have turned on.
    if _JAX_CACHE_HIT not in events:
        _store([by_call, by_program], partial(_serialized, compiled))
    return compiled


@contextmanager
def _jax_events() -> Iterator[list[str]]:
    events: list[str] = []

    def listen(event: str, **_: str | int) -> None:
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _as_written(jaxpr: Any) -> dict[str, str | bool]:
    """Options that keep the arithmetic as it stands. A single operation has nothing to be fused with but its own
    broadcasts, and that halves both compile and run."""
    operations = [equation for equation in jaxpr.eqns if equation.primitive.name != "broadcast_in_dim"]
    is_single = len(operations) == 1 and operations[0].primitive.name in _SINGLE
    return {"xla_disable_hlo_passes": ",".join(_NEVER + _FUSING * (not is_single)), "xla_allow_excess_precision": False}


def cache_folder() -> Path:
    return Path(os.environ.get("NPULAB_CACHE") or user_cache_path("npulab"))


def _entry(*key: str) -> Path:
    return cache_folder() / (hashlib.sha256(repr((_machine(), key)).encode()).hexdigest() + _SUFFIX)


@cache
def _machine() -> str:
    device = jax.devices()[0]
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    versions = jax.__version__, jaxlib.version.__version__, device.client.platform_version
    return repr((versions, device.device_kind, jax.device_count(), features, os.environ.get("XLA_FLAGS")))


@cache
def _source_hash() -> str:
    folders = Path(__file__).parents[1], Path(npulab.ir.__file__).parent
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _serialized(compiled: Any) -> bytes:
    """It starts with a digest, since machine code with a damaged byte would still load, and give wrong numbers."""
    content = pickle.dumps(serialize_executable.serialize(compiled))
    return hashlib.sha256(content).digest() + content


def _load(entry: Path) -> Any:
    # Whatever is wrong with an entry, compiling again mends it.
    with suppress(Exception):
        stored = entry.read_bytes()
        if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            code, takes, gives = pickle.loads(content)
            return serialize_executable.deserialize_and_load(code, takes, gives, execution_devices=jax.devices()[:1])
    return None


@cache
def _trim(folder: Path) -> None:
    # The user may have named a folder that holds other files too.
    entries = list(folder.glob("[0-9a-f]" * 64 + _SUFFIX))
    if len(entries) > _MOST_ENTRIES:
        for entry in sorted(entries, key=os.path.getmtime)[: len(entries) // 2]:
            entry.unlink(missing_ok=True)


def _store(entries: Sequence[Path], serialize: Callable[[], bytes]) -> None:
    # A cache that cannot be written costs time, and nothing else.
    with suppress(OSError, InputError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        content = serialize()
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim(cache_folder())
        for entry in entries:
            with replacing(entry) as scratch:
                scratch.write_bytes(content)
