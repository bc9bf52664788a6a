"""Keeps a function in 64-bit mode under JAX's transformations.

`jax.enable_x64` covers only the first trace. JAX differentiates, transposes, maps and lowers that trace later, under
the user's setting, and its rules then mix 32 and 64 bits. To JAX a `Scoped` function is one primitive, each of whose
rules enters the scope again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from npulab.interp.backend.implementation import Function, Tensor
from npulab.interp.step.nodes import running

Flags = tuple[bool, ...]


class Scoped:
    """A compiled function from arrays to a list of arrays."""

    def __init__(self, function: Function) -> None:
        self.function = jax.jit(function)
        self._derived: dict[Hashable, Scoped] = {}

    def __call__(self, *arrays: Tensor) -> list[Tensor]:
        with running():
            return list(_CALL.bind(*arrays, scoped=self))

    def derived(self, transform: Callable[..., Any], setting: Hashable) -> Scoped:
        """`transform(function, setting, *arrays)`, remembered so that it compiles once."""
        if (transform, setting) not in self._derived:
            self._derived[transform, setting] = Scoped(partial(transform, self.function, setting))
        return self._derived[transform, setting]


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags) if flag]


def _merged(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `chosen` in the flagged places."""
    supply = iter(chosen)
    return [next(supply) if flag else other for flag, other in zip(flags, others)]


def _is_real(array: Tensor) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _pushed(function: Function, varied: Flags, *arrays: Tensor) -> list[Tensor]:
    """The tangents of the float results, from all operands and then the tangents of those that vary."""
    primals, tangents = arrays[: len(varied)], arrays[len(varied) :]
    moving = _chosen(primals, varied)

    def floats(*moving: Tensor) -> list[Tensor]:
        return list(filter(_is_real, function(*_merged(varied, moving, primals))))

    return list(jax.jvp(floats, moving, [each.astype(primal.dtype) for each, primal in zip(tangents, moving)])[1])


def _pulled(function: Function, setting: tuple[Flags, Flags], *arrays: Tensor) -> list[Tensor]:
    """The transpose in the linear operands, from all operands and then the cotangents of the results that are used."""
    linear, used = setting
    primals, cotangents = arrays[: len(linear)], arrays[len(linear) :]
    results, pull = jax.vjp(
        lambda *xs: _chosen(function(*_merged(linear, xs, primals)), used), *_chosen(primals, linear)
    )
    return list(pull([each.astype(result.dtype) for each, result in zip(cotangents, results)]))


def _mapped(function: Function, axes: tuple[int | None, ...], *arrays: Tensor) -> Any:
    return jax.vmap(function, axes)(*arrays)


def _run(*arrays: Tensor, scoped: Scoped) -> Any:
    with running():
        return scoped.function(*arrays)


def _result_types(*types: Any, scoped: Scoped) -> Any:
    with running():
        return jax.make_jaxpr(scoped.function)(*types).out_avals


def _lower(context: Any, *operands: Any, scoped: Scoped) -> Any:
    with running():
        return mlir.lower_fun(scoped.function, multiple_results=True)(context, *operands)


def _differentiate(primals: Sequence[Tensor], tangents: Sequence[Tensor], scoped: Scoped) -> Any:
    varied = tuple(type(tangent) is not ad.Zero and _is_real(tangent) for tangent in tangents)
    results = scoped(*primals)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not any(varied):
        return results, zeros
    pushed = scoped.derived(_pushed, varied)(*primals, *_chosen(tangents, varied))
    return results, _merged(list(map(_is_real, results)), pushed, zeros)


def _transpose(cotangents: Sequence[Tensor], *operands: Tensor, scoped: Scoped) -> list[Tensor]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    used = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    with running():
        zeros = [jnp.zeros(each.aval.shape, each.aval.dtype) for each in _chosen(operands, linear)]
    pulled = scoped.derived(_pulled, (linear, used))(*_merged(linear, zeros, operands), *_chosen(cotangents, used))
    return _merged(linear, pulled, [None] * len(operands))


def _map(arrays: Sequence[Tensor], axes: Sequence[int | None], scoped: Scoped) -> Any:
    results = scoped.derived(_mapped, tuple(axes))(*arrays)
    return results, [0] * len(results)


_CALL = Primitive("npulab_graph")
_CALL.multiple_results = True
_CALL.def_impl(_run)
_CALL.def_abstract_eval(_result_types)
mlir.register_lowering(_CALL, _lower)
ad.primitive_jvps[_CALL] = _differentiate
ad.primitive_transposes[_CALL] = _transpose
batching.primitive_batchers[_CALL] = _map
