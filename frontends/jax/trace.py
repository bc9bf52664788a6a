"""Traces a function on example arguments, and names the graph's inputs, weights and outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from npulab.frontends.jax.translate import Translator, type_of
from npulab.frontends.jax.views import View
from npulab.ir import Graph, TensorType, Value, verify
from npulab.ir.analysis.inference import map_values
from npulab.ir.build.builder import Names
from npulab.support.errors import InputError, NpulabError, UnsupportedError


def from_jax(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of a JAX function, at the shapes of the example arguments.

    Arrays and `jax.ShapeDtypeStruct`s, at any depth of a pytree, become inputs, and so do numbers that are passed by
    position. Other arguments are fixed as they are, and the arrays that the function closes over become constants.
    """
    if not callable(function):
        raise InputError(f"from_jax takes a function, not a {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return trace(name, lambda _, *given, **named: function(*given, **named), function, [], args, kwargs)


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def trace(
    name: str,
    call: Callable[..., Any],
    signed: Callable[..., Any],
    weights: Sequence[tuple[str, Any]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Graph:
    """The graph of `call(weights, *args, **kwargs)`. The parameters of `signed` name the inputs."""
    found, tree = jax.tree.flatten_with_path((tuple(args), dict(kwargs)))
    leaves, parameters = [leaf for _, leaf in found], _parameter_names(signed, len(args))
    inputs = {
        at: path_name([parameters[path[1].idx], *path[2:]] if path[0].idx == 0 else path[1:])
        for at, (path, leaf) in enumerate(found)
        if is_array(leaf) or (path[0].idx == 0 and type(leaf) in (int, float))
    }

    def flat(held: list[Any], arrays: list[Any]) -> Any:
        given = dict(zip(inputs, arrays))
        positional, named = jax.tree.unflatten(tree, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
        return call(held, *positional, **named)

    try:
        closed, results = jax.make_jaxpr(flat, return_shape=True)(
            [w for _, w in weights], [leaves[at] for at in inputs]
        )
    except NpulabError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        # This is how JAX says that an example does not fit. The cause keeps the traceback into the user's code.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"JAX cannot trace {name}: {cause}") from error
    if not closed.out_avals:
        raise InputError(f"{name} gives no array")
    t, avals = Translator(), closed.in_avals
    arguments = [_input(t, wish, leaves[at], aval) for (at, wish), aval in zip(inputs.items(), avals[len(weights) :])]
    outputs = [t.emitter.value_names.fresh(_output_name(path)) for path, _ in jax.tree.leaves_with_path(results)]
    held = [t.held(array, aval, wish) for (wish, array), aval in zip(weights, avals)]
    values = t.whole(t.run(closed, [*held, *arguments]))
    if t.missing:
        raise UnsupportedError(t.missing)
    graph = _with_weights_named(t.graph(name, values, outputs), t.weights, t.emitter.value_names)
    verify(graph)
    return graph


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ["x"] * count
    return [*(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)), *["x"] * count]


def _input(t: Translator, name: str, example: Any, aval: Any) -> View | None:
    if not all(isinstance(size, int) for size in aval.shape):
        raise UnsupportedError(f"the symbolic shape of {name!r}; trace with fixed sizes")
    if not type_of(aval):
        t.missing.add(f"element type {aval.dtype}")
        return None
    # The input keeps the example's dtype, so that the example can be fed. JAX may have narrowed it to 32 bits.
    return View.of(t.cast(t.input(name, TensorType(getattr(example, "dtype", aval.dtype), aval.shape)), aval.dtype))


def _output_name(path: Sequence[Any]) -> str:
    is_named = bool(path) and not isinstance(path[0], jax.tree_util.SequenceKey)
    return path_name(path if is_named else ["output", *path])


def _with_weights_named(graph: Graph, wishes: Mapping[str, str], names: Names) -> Graph:
    """Only now is it known which of a weight's rearranged forms are read."""

    def named(value: Value) -> Value:
        return replace(value, name=names.fresh(wishes[value.name])) if value.name in wishes else value

    graph = map_values(graph, named)
    nodes = [
        replace(node, attrs={**node.attrs, **{key: _with_weights_named(body, wishes, names) for key, body in bodies}})
        if (bodies := node.subgraphs.items())
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))
