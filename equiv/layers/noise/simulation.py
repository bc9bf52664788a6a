"""What a right device would have given, from the operands that it did give: once exactly, and with its noise."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.masks import mask_carriers
from npulab.equiv.layers.noise.band import Rounding
from npulab.equiv.layers.noise.narrowing import Narrowing
from npulab.equiv.layers.noise.observed import AsOperands, Observed, Shape, shape_of, symbol_sizes
from npulab.equiv.layers.noise.precision import coarsest, is_plain, node_precisions, rounding_nothing, steering_shapes
from npulab.equiv.layers.noise.steps import NoisyStep
from npulab.equiv.layers.recompute import Operands, Plan, Recomputation, Step, wide_step
from npulab.interp.backend.implementation import IMPLEMENTATIONS
from npulab.interp.step.nodes import widen
from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.analysis.discontinuity import can_flip
from npulab.ir.analysis.effects import is_repeatable
from npulab.ir.analysis.unspecified import why_unspecified
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError


@dataclass(frozen=True)
class Overflow:
    node: Node
    size: float
    dtype: DType


@dataclass(frozen=True)
class Recomputed:
    """One value, and what was seen on the way to it."""

    exact: Array
    # The nodes that lead to it from the operands, and those of them whose results no device rounds.
    nodes: Sequence[Node]
    exact_nodes: frozenset[Node]
    rounding: Rounding
    # The results, other than masks, that their dtypes cannot hold.
    overflows: Sequence[Overflow]
    # Why ONNX does not say what one of the nodes gives, if so.
    unspecified: str | None
    # The value from runs with noise, each made when it is asked for.
    noisy: Callable[[], Iterator[Array]]

    def noisy_alike(self) -> Iterator[Array]:
        return (array for array in self.noisy() if array.shape == self.exact.shape)

    def has_noisy_shape(self, shape: Shape) -> bool:
        """A flip before NonZero changes how many elements come out."""
        is_computed = not all(value.type.is_static for node in self.nodes for value in node.outputs)
        return is_computed and any(array.shape != shape for array in self.noisy())


class Simulation:
    """Goes through the observed values once, in the order of `names`, and keeps only what a later one needs."""

    def __init__(self, graph: Graph, observed: Observed, narrowed: Mapping[Node, Narrowing]) -> None:
        """`graph` is spelled out."""
        self.graph, self.observed, self._narrowed = graph, observed, narrowed
        wanted = set(observed.results)
        whole = Plan(graph, wanted)
        self.names = list(whole.turns)
        self._precisions = node_precisions(graph, observed.dtypes)
        kinds = {*self._precisions.values(), *observed.dtypes.values()} & dtypes.REALS
        self._narrowest = min(kinds, key=lambda dtype: float(dtypes.info(dtype).max), default=dtypes.FLOAT64)
        self._masks = mask_carriers(graph, observed.inputs, self._narrowest)
        self._unreachable = _unreachable(graph, observed.inputs)
        self._from_inputs = Recomputation(whole, observed.inputs, wide_step)

        self._exactly = _ExactStep(graph, self._precisions)
        still = rounding_nothing(graph, self._precisions)
        noisy = NoisyStep(0, self._precisions.__getitem__, narrowed, self._exactly.exact, still)
        self._usable, self._verified = dict(observed.shapes), dict(observed.shapes)
        sizes = symbol_sizes(graph, observed.shapes)
        inferred = {name: shape_of(graph.values[name], sizes) for name in self._unreachable}
        unseen = {name: shape for name, shape in inferred.items() if shape is not None}
        shapes = ChainMap(self._usable, self._exactly.shapes, unseen)
        nearest, verified = (AsOperands(graph, observed, each) for each in (self._usable, self._verified))
        self._from_nearest = _Runs(Plan(graph, wanted, nearest), nearest, shapes, self._exactly, noisy)
        self._from_verified = _Runs(whole, verified, shapes, self._exactly, noisy)

    def obstacle(self, name: str) -> str | None:
        """Why the value cannot be recomputed, if so."""
        for node in self._from_nearest.nodes(name):
            if not _can_run(node):
                return f"{node!r} cannot run"
            for value in node.operands:
                if value in self.graph.inputs and not self._from_nearest.has(value.name, node):
                    return f"the input {value.name!r} is not in the dump"
        return None

    def recompute(self, name: str) -> Recomputed:
        """From the nearest observed operands."""
        self._from_verified.pass_to(name)
        return self._recomputed(name, self._from_nearest)

    def recompute_from_verified(self, name: str) -> Recomputed | None:
        """From further back, if one of the nearest operands could not be verified."""
        is_further = self._from_verified.nodes(name) != self._from_nearest.nodes(name)
        return self._recomputed(name, self._from_verified) if is_further else None

    def from_inputs(self, name: str) -> Array | None:
        """The value in a run that takes nothing from the device but the inputs."""
        if name not in self._unreachable:
            try:
                return self._from_inputs.compute(name)
            except (ExecutionError, LimitError):
                self._unreachable = set(self.graph.values)
        return None

    def use(self, name: str, shape: Shape, is_verified: bool) -> None:
        """Later values take this one as their operand, in this shape."""
        self._usable[name] = self._verified[name] = shape
        if not is_verified:
            del self._verified[name]

    def ignore(self, name: str) -> None:
        del self._usable[name], self._verified[name]

    def _recomputed(self, name: str, runs: _Runs) -> Recomputed:
        nodes, exact, seen = runs.nodes(name), runs.exactly(name), self._exactly
        last = (self._precisions[node] for node in nodes[-1:])
        dtype = coarsest([self.observed.dtypes[name], self.graph.values[name].dtype, *last])
        narrowed = (self._narrowed[node].precision for node in nodes if node in self._narrowed)
        masked_in = self._narrowest if name in self._masks else None
        overflows = (seen.overflows[node] for node in nodes if node in seen.overflows)
        return Recomputed(
            exact,
            nodes,
            frozenset(node for node in nodes if all(value.name in seen.exact for value in node.outputs)),
            Rounding(dtype, coarsest([dtype, *narrowed]), masked_in, any(map(can_flip, nodes))),
            [each for each in overflows if each.node.output.name not in self._masks],
            next(filter(None, map(seen.unspecified.get, nodes)), None),
            partial(runs.with_noise, name),
        )


class _Runs:
    """An exact run and noisy ones, all from the same operands."""

    def __init__(
        self, plan: Plan, operands: AsOperands, shapes: Mapping[str, Shape], exactly: Step, noisy: NoisyStep
    ) -> None:
        self._plan, self._operands, self._shapes, self._noisy = plan, operands, shapes, noisy
        self._exact_run = Recomputation(plan, operands, exactly, shapes)
        self._noisy_runs: list[Recomputation] = []

    def has(self, name: str, reader: Node) -> bool:
        return name in self._operands or (has_trait(reader, Trait.SHAPE_ONLY) and name in self._shapes)

    def nodes(self, name: str) -> list[Node]:
        return self._plan.layer(name, self.has)

    def pass_to(self, name: str) -> None:
        for run in (self._exact_run, *self._noisy_runs):
            run.pass_to(name)

    def exactly(self, name: str) -> Array:
        self.pass_to(name)
        return widen(self._exact_run.compute(name))

    def with_noise(self, name: str) -> Iterator[Array]:
        for number in range(tuning.MOST_RUNS):
            if number == len(self._noisy_runs):
                operands, step = replace(self._operands, finite=bool(number % 2)), replace(self._noisy, number=number)
                self._noisy_runs.append(Recomputation(self._plan, operands, step, self._shapes))
            with suppress(ExecutionError, LimitError):  # a flip can push an index out of range
                yield self._noisy_runs[number].compute(name)


class _ExactStep:
    """Runs nodes in float64, and notes what it sees of them."""

    def __init__(self, graph: Graph, precisions: Mapping[Node, DType]) -> None:
        self._graph, self._precisions = graph, precisions
        # The values that no device rounds.
        self.exact = steering_shapes(graph)
        self.shapes: dict[str, Shape] = {}
        self.overflows: dict[Node, Overflow] = {}
        self.unspecified: dict[Node, str | None] = {}

    def __call__(self, node: Node, operands: Operands) -> Sequence[Array]:
        results, dtype = wide_step(node, operands), self._precisions[node]
        self.unspecified[node] = why_unspecified(node, operands)
        is_exact = True
        for value, array in zip(node.inputs, operands):
            if value and array is not None and value.dtype in dtypes.REALS and not has_trait(node, Trait.SHAPE_ONLY):
                if value.name not in self._graph.producers and is_plain(array, dtype):
                    self.exact.add(value.name)
                is_exact &= value.name in self.exact
        for value, array in zip(node.outputs, results):
            self.shapes[value.name] = array.shape
            if is_exact and is_plain(array, dtype):
                self.exact.add(value.name)
            if array.dtype in dtypes.REALS:
                size = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
                if size > float(dtypes.info(dtype).max):
                    self.overflows[node] = Overflow(node, size, dtype)
        return results


def _can_run(node: Node) -> bool:
    inner = (each for body in node.subgraphs.values() for each in body.walk())
    return is_repeatable(node) and all(IMPLEMENTATIONS.get(each) for each in (node, *inner))


def _unreachable(graph: Graph, inputs: Mapping[str, Array]) -> set[str]:
    """The values that the inputs do not lead to."""
    lacking = {value.name for value in graph.inputs if value.name not in inputs}
    for node in graph.nodes:
        if not _can_run(node) or any(value.name in lacking for value in node.operands):
            lacking.update(value.name for value in node.outputs)
    return lacking
