"""Jit mode: the whole graph as one XLA program."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.guards import Watch, raise_fault
from npulab.interp.backend.implementation import Tensor, static_positions, unguarded
from npulab.interp.backend.program import Program, StagedCall
from npulab.interp.backend.xla import to_numpy
from npulab.interp.jit.channels_last import with_channels_last
from npulab.interp.jit.decomposed import OWN_KERNELS, with_traceable_ops
from npulab.interp.step.layout import without_layouts
from npulab.interp.step.nodes import call_for, read_constant, run_node, running, widen
from npulab.ir import Array, Graph, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.ops.control import shaping_values
from npulab.support.errors import UnsupportedError

_PROGRAMS_A_GRAPH = 32


def stage(graph: Graph, inputs: Mapping[str, Any], wide: bool) -> Program:
    """Evaluate what depends only on constants, on shapes, and on the inputs that are NumPy arrays."""
    graph = without_layouts(with_traceable_ops(graph, wide))
    env = {name: read_constant(value, wide) for name, value in graph.constants.items()} | dict(inputs)
    steps = []
    for node in graph.nodes:
        operands = [None if value is None else env[value.name] for value in node.inputs]
        results: Sequence[Any]
        if has_trait(node, Trait.SHAPE_ONLY) or all(each is None or isinstance(each, np.ndarray) for each in operands):
            results = run_node(node, operands, wide)
        else:
            settled = all(isinstance(operands[index], np.ndarray) for index in static_positions(node))
            call = call_for(node, operands, wide) if settled else None
            if call is None or not (has_trait(node, Trait.MOVEMENT) or all(each.is_static for each in call.results)):
                raise UnsupportedError(f"{node!r} in jit mode, since its result's shape depends on the data")
            if any(dtypes.BITS[value.dtype] == 6 for value in (*node.operands, *node.outputs)):
                raise UnsupportedError("float6 in jit mode, since XLA has no such type")
            reads = [None if index in call.statics else value and value.name for index, value in enumerate(node.inputs)]
            steps.append(StagedCall(call, tuple(reads), tuple(value.name for value in node.outputs), label=repr(node)))
            if all(each.is_static for each in call.results):
                results = [jax.ShapeDtypeStruct(each.static_shape, each.dtype) for each in call.results]
            else:
                results = jax.eval_shape(partial(unguarded, call), *operands)
        env.update((value.name, result) for value, result in zip(node.outputs, results))
    known = {name: array for name, array in env.items() if isinstance(array, np.ndarray)}
    return with_channels_last(Program.of(steps, known, [value.name for value in graph.outputs]))


class Compiled:
    """A program for one set of input shapes. Call its function inside `running()`, on arrays or tracers."""

    def __init__(self, program: Program, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights
        # What the guards can report. It is empty for a program that rejects nothing, and until the first trace.
        self.causes = causes = Watch().causes
        # Weights are arguments, so that XLA neither copies them into the program nor tries to fold them. Scalars go
        # in, since an exponent of 2 or a factor of 1 makes for simpler code, and a known index needs no guard.
        scalars = {name: array for name, array in program.known.items() if name not in weights}
        program = replace(program, known={})

        def watched(known: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> list[Tensor]:
            watch = Watch(causes)
            fixed = {name: x if x.dtype in dtypes.INTEGERS else jnp.asarray(x) for name, x in scalars.items()}
            return [*program(fixed | dict(known), inputs, watch), watch.fault]

        # It takes the weights and the inputs, and gives the outputs and then the first fault.
        self.function = jax.jit(watched)


class _Programs:
    """All that was compiled for one graph. It holds no reference to the graph, which may then be freed."""

    def __init__(self, graph: Graph) -> None:
        self.shaping = shaping_values(graph)
        self.compiled: dict[object, Compiled] = {}
        self.varying = {value.name for value in graph.inputs}
        for node in graph.nodes:
            if any(value.name in self.varying for value in node.operands):
                self.varying.update(value.name for value in node.outputs)
        self.fixed = graph.values.keys() - self.varying
        # Programs for different shapes share their weights on the device.
        self.placed: dict[tuple[str, bool], Tensor] = {}

    def place(self, name: str, array: Array, wide: bool) -> Tensor:
        if (name, wide) in self.placed:
            return self.placed[name, wide]
        if not array.flags.c_contiguous or array.ctypes.data % 64:
            array = dtypes.frozen_copy(array)
        with jax.core.eval_context():
            placed = jax.device_put(array)
        if name.partition("\0")[0] in self.fixed:
            self.placed[name, wide] = placed
        return placed


_PROGRAMS: WeakKeyDictionary[Graph, _Programs] = WeakKeyDictionary()


def _programs(graph: Graph) -> _Programs:
    if graph not in _PROGRAMS:
        _PROGRAMS[graph] = _Programs(graph)
    return _PROGRAMS[graph]


def shaping_names(graph: Graph) -> Collection[str]:
    """`shaping_values`, remembered. A program is compiled for each content of such an input."""
    return _programs(graph).shaping


def compiled_for(graph: Graph, inputs: Mapping[str, Tensor], wide: bool) -> tuple[Compiled, dict[str, Tensor]]:
    """The program for these inputs, and those of them that it takes. An input may stand in for a constant."""
    programs = _programs(graph)
    shaping, compiled = programs.shaping, programs.compiled
    traced = {name: array for name, array in inputs.items() if name not in shaping}
    # A kernel that has been defined again since must not find its old program.
    key = (
        wide,
        tuple(OWN_KERNELS.values()),
        tuple((name, array.shape, name in shaping and array.tobytes()) for name, array in inputs.items()),
    )
    if key not in compiled:
        if len(compiled) >= _PROGRAMS_A_GRAPH:
            del compiled[next(iter(compiled))]
        given = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype) if name in traced else array.copy()
            for name, array in inputs.items()
        }
        with jax.core.eval_context():
            program = stage(graph, given, wide)
        weights = {name: programs.place(name, array, wide) for name, array in program.known.items() if array.size > 1}
        compiled[key] = Compiled(program, weights)
    return compiled[key], traced


def run_jit(graph: Graph, inputs: Mapping[str, Array], *, wide: bool = False) -> dict[str, Array]:
    with running():
        compiled, traced = compiled_for(graph, {name: widen(x) if wide else x for name, x in inputs.items()}, wide)
        *results, fault = compiled.function(compiled.weights, traced)
    raise_fault(compiled.causes, to_numpy(fault))
    return {value.name: to_numpy(result) for value, result in zip(graph.outputs, results)}
