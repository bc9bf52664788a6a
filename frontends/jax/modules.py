"""Flax modules, NNX and Linen: their variables become named weights, and their layers' paths name the nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import jax

from npulab.frontends.jax.trace import is_array, path_name, trace
from npulab.frontends.jax.translate import LAYER
from npulab.ir import Graph
from npulab.support.errors import InputError

# The path of each layer of the NNX module that is being traced, by the layer's id.
_PATHS: ContextVar[Mapping[int, str]] = ContextVar("paths")


def from_flax(module: Any, /, *args: Any, variables: Any = None, method: str = "__call__", **kwargs: Any) -> Graph:
    """The graph of a Flax module, at the shapes of the example arguments, which are read as in `from_jax`.

    A Linen module needs its `variables`, as `init` gave them. The module itself is never changed. Variables
    from `nnx.eval_shape` or `jax.eval_shape` give weights without data.
    """
    from flax import linen, nnx

    if isinstance(module, type):
        raise InputError(f"from_flax takes a module, not its class; pass {module.__name__}(...)")
    if not isinstance(module, nnx.Module | linen.Module):
        raise InputError(f"from_flax takes an NNX or Linen module, not a {type(module).__name__}; try from_jax")
    if not isinstance(method, str) or not callable(signed := getattr(module, method, None)):
        raise InputError(f"{type(module).__name__} has no method {method!r}")
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise InputError("an NNX module holds its own variables; leave out variables=")
        call, weights = _nnx(module, method)
    elif not isinstance(variables, Mapping):
        raise InputError("a Linen module needs variables=..., as module.init(key, x) gives them")
    else:
        call, weights = _linen(module, variables, method)
    return trace(type(module).__name__, call, signed, weights, args, kwargs)


Traceable = tuple[Callable[..., Any], list[tuple[str, Any]]]


def _weights(tree: Any, name: Callable[[Sequence[Any]], str]) -> tuple[Callable[..., Any], list[tuple[str, Any]]]:
    """A function that puts other arrays into the tree, and those that it has, with their names."""
    found, structure = jax.tree.flatten_with_path(tree)

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(structure, [next(remaining) if is_array(leaf) else leaf for _, leaf in found])

    weights = [(name(path), leaf) for path, leaf in found if is_array(leaf)]
    if traced := [name for name, leaf in weights if isinstance(leaf, jax.core.Tracer)]:
        raise InputError(f"the variable {traced[0]!r} is being traced; convert the module outside jit and grad")
    return rebuild, weights


def _variable_name(path: Sequence[Any]) -> str:
    # An attribute at the end leads into the box round the array, as with nnx.Param or linen.Partitioned.
    return path_name(path[:-1] if path and isinstance(path[-1], jax.tree_util.GetAttrKey) else path)


def _linen(module: Any, variables: Mapping[str, Any], method: str) -> Traceable:
    from flax import errors, linen

    rebuild, weights = _weights(variables, lambda path: _variable_name(path[1:]))

    def scoped(run: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        with jax.named_scope(LAYER + ".".join(layer.path)) if layer.scope else nullcontext():
            return run(*args, **kwargs)

    def call(arrays: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with linen.intercept_methods(scoped):
                return module.apply(rebuild(arrays), *args, method=method, **kwargs)
        except errors.FlaxError as error:
            raise InputError(f"Flax cannot apply {type(module).__name__}: {str(error).splitlines()[0]}") from error

    return call, weights


def _nnx(module: Any, method: str) -> Traceable:
    from flax import nnx

    definition, state = nnx.split(module)
    rebuild, weights = _weights(state, _variable_name)

    def call(arrays: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        copy = nnx.merge(definition, rebuild(arrays))
        layers = [
            (path, each) for path, each in nnx.iter_graph(copy) if isinstance(each, nnx.Module) and callable(each)
        ]
        # NNX has no hook round a layer's call, so the layers of this copy get a class that opens a scope.
        for _, layer in layers:
            object.__setattr__(layer, "__class__", _scoped(type(layer)))
        token = _PATHS.set({id(layer): ".".join(map(str, path)) for path, layer in layers})
        try:
            return getattr(copy, method)(*args, **kwargs)
        finally:
            _PATHS.reset(token)

    return call, weights


@cache
def _scoped(base: Any) -> Any:
    @wraps(base.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        path = _PATHS.get({}).get(id(self))
        with nullcontext() if path is None else jax.named_scope(LAYER + path):
            return base.__call__(self, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call, "__slots__": ()}, pytree=base._pytree__is_pytree)
