"""Jit mode: the whole graph as one XLA program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from npulab.interp.kernel import Call, Tensor, apply, static_positions
from npulab.interp.layout import without_layouts
from npulab.interp.step import call_for, read_constant, run_node, running, widen
from npulab.ir import Array, Graph, Trait, UnsupportedError, has_trait

_PROGRAMS_A_GRAPH = 32


@dataclass(frozen=True)
class Program:
    """What is left of a graph once all that is known before it runs has been evaluated."""

    steps: tuple[tuple[Call, tuple[str | None, ...], tuple[str, ...]], ...]
    known: Mapping[str, Array]
    outputs: tuple[str, ...]

    def __call__(self, known: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> list[Tensor]:
        env = {**known, **inputs}
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            for call, reads, writes in self.steps:
                env.update(zip(writes, apply(call, *(None if name is None else env[name] for name in reads))))
        return [env[name] for name in self.outputs]


def shaping_inputs(graph: Graph) -> list[str]:
    """The inputs whose values decide a shape somewhere. A program is compiled for each such value."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        if not has_trait(node, Trait.SHAPE_ONLY) and any(value.name in needed for value in node.outputs):
            needed.update(value.name for value in node.operands)
        needed.update(value.name for index in static_positions(node) if (value := node.inputs[index]))
    return [value.name for value in graph.inputs if value.name in needed]


def stage(graph: Graph, inputs: Mapping[str, Any], wide: bool) -> Program:
    """Evaluate what depends only on constants, on shapes, and on the inputs that are NumPy arrays."""
    graph = without_layouts(graph)
    env = {name: read_constant(value, wide) for name, value in graph.constants.items()} | dict(inputs)
    steps = []
    for node in graph.nodes:
        operands = [None if value is None else env[value.name] for value in node.inputs]
        results: Sequence[Any]
        if has_trait(node, Trait.SHAPE_ONLY) or all(each is None or isinstance(each, np.ndarray) for each in operands):
            results = run_node(node, operands, wide)
        else:
            call = call_for(node, operands, wide)
            if not all(result.is_static for result in call.results):
                raise UnsupportedError(f"{node!r} in jit mode, since its result's shape depends on the data")
            reads = [None if index in call.statics else value and value.name for index, value in enumerate(node.inputs)]
            steps.append((call, tuple(reads), tuple(value.name for value in node.outputs)))
            results = [jax.ShapeDtypeStruct(result.static_shape, result.dtype) for result in call.results]
        env.update((value.name, result) for value, result in zip(node.outputs, results))
    outputs = tuple(value.name for value in graph.outputs)
    read = [*(name for _, reads, _ in steps for name in reads if name is not None), *outputs]
    return Program(tuple(steps), {name: env[name] for name in read if isinstance(env[name], np.ndarray)}, outputs)


_COMPILED: WeakKeyDictionary[Graph, tuple[list[str], dict[object, Callable[..., list[Tensor]]]]] = WeakKeyDictionary()


def run_jit(graph: Graph, inputs: Mapping[str, Array], *, wide: bool = False) -> dict[str, Array]:
    if graph not in _COMPILED:
        _COMPILED[graph] = shaping_inputs(graph), {}
    shaping, programs = _COMPILED[graph]
    inputs = {name: widen(array) if wide else array for name, array in inputs.items()}
    traced = {name: array for name, array in inputs.items() if name not in shaping}
    key = wide, tuple((array.shape, name in shaping and array.tobytes()) for name, array in inputs.items())
    with running():
        if key not in programs:
            if len(programs) >= _PROGRAMS_A_GRAPH:
                del programs[next(iter(programs))]
            abstract = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in traced.items()}
            program = stage(graph, {name: inputs[name].copy() for name in shaping} | abstract, wide)
            # Weights are arguments, so that XLA neither copies them into the program nor tries to fold them.
            programs[key] = partial(jax.jit(program.__call__), jax.tree.map(jnp.asarray, dict(program.known)))
        results = programs[key](traced)
    return {value.name: np.asarray(result) for value, result in zip(graph.outputs, results)}
