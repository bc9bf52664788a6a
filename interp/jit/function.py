"""Turns a graph into a plain JAX function."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.guards import raise_fault
from npulab.interp.backend.implementation import Tensor
from npulab.interp.backend.xla import to_numpy
from npulab.interp.jit.scoped import Scoped
from npulab.interp.jit.staging import Compiled, compiled_for, shaping_names
from npulab.interp.step.nodes import require_runnable, running
from npulab.ir import Array, Graph, Value, bind_symbols, dims, verify
from npulab.ir.analysis.binding import require_known_inputs
from npulab.ir.core import dtypes
from npulab.support.errors import InputError


class _Caller:
    """Calls one program under whatever transformations are at work, and lets no fault pass."""

    def __init__(self, compiled: Compiled, inputs: Mapping[str, Tensor]) -> None:
        function, layout = compiled.function, jax.tree.structure((compiled.weights, inputs))
        self.weights, self.causes = compiled.weights, compiled.causes
        self.run = Scoped(lambda *arrays: function(*jax.tree.unflatten(layout, arrays)))
        self.spoil = Scoped(partial(_spoiled, compiled.causes))

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        *results, fault = self.run(*jax.tree.leaves((self.weights, inputs)))
        if not self.causes:
            return results
        if isinstance(fault, jax.core.Tracer):
            return [self.spoil(result, fault)[0] for result in results]
        raise_fault(self.causes, to_numpy(fault))
        return results


_CALLERS: WeakKeyDictionary[Compiled, _Caller] = WeakKeyDictionary()


def _spoiled(causes: dict[tuple[str, str], int], result: Tensor, fault: Tensor) -> list[Tensor]:
    """After a fault a float is NaN. Any other result has no such value, so the host is called to raise the error."""
    failed = fault[0] != 0
    if result.dtype in dtypes.REALS:
        # As a factor it reaches the gradients too.
        return [result * jnp.where(failed, np.nan, 1).astype(result.dtype)]

    def report(halves: Tensor) -> Array:
        raise_fault(causes, np.ascontiguousarray(halves).view(np.int64))
        return np.zeros(halves.shape[:-2], bool)

    def call_host() -> Tensor:
        # A callback runs outside our scope, where JAX would narrow 64 bits.
        halves = lax.bitcast_convert_type(fault, np.int32)
        return jax.pure_callback(report, jax.ShapeDtypeStruct((), bool), halves, vmap_method="expand_dims")

    # The result waits for the answer, so that XLA keeps the call.
    return [jnp.where(lax.cond(failed, call_host, lambda: np.False_), jnp.zeros_like(result), result)]


class JaxFunction:
    """A graph as a function that `jax.jit`, `jax.vmap` and `jax.grad` accept.

    Call it with one array for each input, or with one mapping from names to arrays. It gives a dict of the outputs.
    `weights=` replaces any of the arrays in `self.weights`, so that gradients can reach them.
    """

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        require_runnable(graph)
        self._graph = graph
        self.__name__ = graph.name
        # A scalar is a setting, such as an epsilon or an exponent, rather than something to train.
        self.weights: dict[str, Array] = {
            name: value.data
            for name, value in graph.constants.items()
            if value.data is not None
            and value.dtype in dtypes.REALS
            and value.rank
            and name not in shaping_names(graph)
        }

    def __call__(self, *inputs: Any, weights: Mapping[str, Any] | None = None) -> dict[str, jax.Array]:
        graph, named = self._graph, self._by_name(inputs)
        if unknown := [name for name in weights or {} if name not in self.weights]:
            raise InputError(f"the graph has no weight named {unknown[0]!r}")
        with running():
            given = {value.name: self._read(value, named[value.name]) for value in graph.inputs}
            bind_symbols(graph, {name: array.shape for name, array in given.items()})
            for name, weight in (weights or {}).items():
                given[name] = self._read(graph.constants[name], weight)
                if (shape := given[name].shape) != (wanted := self.weights[name].shape):
                    raise InputError(f"the weight {name!r} has shape {dims.spell(wanted)}, not {dims.spell(shape)}")
            compiled, traced = compiled_for(graph, given, wide=False)
        if compiled not in _CALLERS:
            _CALLERS[compiled] = _Caller(compiled, traced)
        return {value.name: result for value, result in zip(graph.outputs, _CALLERS[compiled](traced))}

    def _by_name(self, inputs: tuple[Any, ...]) -> Mapping[str, Any]:
        names, defaults = [value.name for value in self._graph.inputs], self._graph.defaults
        needed = [name for name in names if name not in defaults]
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            require_known_inputs(self._graph, inputs[0])
            if missing := [name for name in needed if name not in inputs[0]]:
                raise InputError(f"no array was given for the input {', '.join(map(repr, missing))}")
            return {**defaults, **inputs[0]}
        if len(inputs) not in (len(names), len(needed)):
            raise InputError(f"the graph takes {len(needed)} inputs ({', '.join(needed)}), not {len(inputs)}")
        return {**defaults, **dict(zip(needed if len(inputs) == len(needed) else names, inputs))}

    def _read(self, value: Value, given: Any) -> Tensor:
        array = given if isinstance(given, jax.Array) else np.asarray(given)
        # Unless the user has turned on 64 bits, JAX has narrowed the argument before it gets here.
        if not any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(value.dtype, k) for k in _KINDS) and (
            hasattr(given, "dtype") or not np.array_equal(array.astype(value.dtype), array)
        ):
            raise InputError(f"{value.name!r} must be {value.dtype.name}, not {array.dtype}")
        if value.name not in shaping_names(self._graph):
            return jnp.asarray(array, value.dtype)
        if isinstance(array, jax.core.Tracer):
            raise InputError(f"input {value.name!r} decides a shape, so it cannot be traced; close over a NumPy array")
        return np.asarray(array, value.dtype)

    def __repr__(self) -> str:
        takes, gives = (", ".join(value.name for value in side) for side in (self._graph.inputs, self._graph.outputs))
        return f"<JAX function {self.__name__}({takes}) -> {gives}, with {len(self.weights)} weights>"


_KINDS = jnp.floating, jnp.integer, jnp.bool_


def to_jax(graph: Graph) -> JaxFunction:
    """The graph as a plain JAX function, on whichever device JAX has. 64-bit types stay 64 bits inside."""
    return JaxFunction(graph)
