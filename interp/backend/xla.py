"""Compiles small functions so that XLA keeps their arithmetic as written, and remembers them on disk.

JAX's own persistent cache is a global switch in the user's config, and a hit there still pays for tracing.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jaxlib import xla_client

from npulab.interp.backend import disk_cache
from npulab.interp.backend.cache_keys import key_by_name, key_by_program
from npulab.ir import Array, DType

# Without these XLA turns x/c into x*(1/c), and splits small programs over threads at a loss.
_NEVER = ("algsimp", "cpu-parallel-task-assigner")
# These contract to FMA and skip roundings. The second hands chains of ops to YNNPACK, which fails on some broadcasts.
_FUSING = ("fusion", "dot-library-rewriter")
_SINGLE = {"add", "sub", "mul", "div", "max", "min", "dot_general", "reduce_sum", "reduce_max", "reduce_min"}
_JAX_CACHE_HIT = "/jax/compilation_cache/cache_hits"

Signature = tuple[tuple[tuple[int, ...], DType] | None, ...]


def on_xla(function: Callable[..., Any], static: Hashable, *arrays: Any) -> tuple[Array, ...]:
    """Run `function(static, *arrays)`, which gives a tuple. `repr(static)` must say all that the code depends on."""
    return tuple(map(to_numpy, executable(function, static, signature_of(arrays))(*arrays)))


def to_numpy(tensor: Any) -> Array:
    """Waiting first raises where XLA ran out of memory. `np.asarray` alone would abort the process."""
    return np.asarray(tensor if isinstance(tensor, np.ndarray | np.generic) else tensor.block_until_ready())


@cache
def _device() -> Any:
    """JAX's own CPU client hands each call to another thread, which takes five times as long as a small program runs.

    The switch for that is global, so we have a client of our own.
    """
    default = jax.devices()[0]
    client: Any = default.platform == "cpu" and xla_client.make_cpu_client(asynchronous=False)
    return client.devices()[0] if client else default


def signature_of(arrays: Sequence[Any]) -> Signature:
    return tuple(None if array is None else (array.shape, array.dtype) for array in arrays)


@contextmanager
def tracing() -> Iterator[None]:
    """The settings that ops are written for, whatever the user's are."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@lru_cache(maxsize=4096)
def executable(function: Callable[..., Any], static: Hashable, signature: Signature) -> Any:
    """The compiled function. Call it, and this, inside `jax.enable_x64(True)`."""
    by_name = key_by_name(function, static, signature)
    if by_name and (compiled := _loaded(disk_cache.read(by_name))):
        return compiled
    abstract = [each and jax.ShapeDtypeStruct(*each) for each in signature]
    with tracing(), jax.default_device(_device()):
        # Without a name, an op and a primitive that are the same program share it.
        traced = jax.jit(lambda *arrays: function(static, *arrays), keep_unused=True).trace(*abstract)
        lowered = traced.lower()
    options = _as_written(traced.jaxpr)
    # This key also outlives changes to our source that leave the op alone.
    by_program = key_by_program(lowered, options)
    if not (compiled := _loaded(content := disk_cache.read(by_program) if by_program else None)):
        with _jax_events() as events:
            compiled = lowered.compile(options)
        # An executable that was loaded, as from JAX's own cache, loses its code when it is serialized again.
        content = None if _JAX_CACHE_HIT in events else _serialized(compiled)
        if by_program and content:
            disk_cache.write(by_program, content)
    if by_name and content:
        disk_cache.write(by_name, content)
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


def _serialized(compiled: Any) -> bytes | None:
    # Some programs cannot be kept, such as one that calls back into Python.
    with suppress(Exception):
        return pickle.dumps(serialize_executable.serialize(compiled))
    return None


def _loaded(content: bytes | None) -> Any:
    # Whatever is wrong with an entry, compiling again mends it.
    with suppress(Exception):
        if content:
            code, takes, gives = pickle.loads(content)
            return serialize_executable.deserialize_and_load(code, takes, gives, _device().client, [_device()])
    return None
