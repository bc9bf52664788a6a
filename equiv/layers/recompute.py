"""Computes a graph's values from the nearest ones that are given, and keeps only what is still to be read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from npulab.interp import run_node, running
from npulab.interp.backend.feeds import read_feeds
from npulab.interp.step.nodes import require_runnable, widen
from npulab.ir import Array, Graph, Node, Trait, Value, has_trait, verify
from npulab.ir.analysis.labels import untied

Operands: TypeAlias = Sequence[Array | None]
Step: TypeAlias = Callable[[Node, Operands], Sequence[Array]]


def wide_step(node: Node, operands: Operands) -> Sequence[Array]:
    """Every float is float64."""
    if node.op == "Gather":
        return [widen(array) for array in run_node(node, operands)]  # spares widening a whole embedding table
    if not has_trait(node, Trait.SHAPE_ONLY):
        operands = [None if array is None else widen(array) for array in operands]
    return run_node(node, operands, True)


class LazyArrays(Mapping[str, Array]):
    """Arrays that are read when asked for. `shapes` says which there are, so that asking that reads none."""

    shapes: Mapping[str, tuple[int, ...]]

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class Plan:
    """The values that will be asked for, in running order, and for how long each other value is worth keeping."""

    def __init__(self, graph: Graph, wanted: Container[str], given: Container[str] = ()) -> None:
        self.graph = graph
        self.turns = {name: turn for turn, name in enumerate(name for name in graph.values if name in wanted)}
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.last_turns: dict[str, float] = dict(self.turns)
        first_turns: dict[str, float] = dict(self.turns)
        for node in reversed(graph.nodes):
            turn = min((first_turns.get(value.name, math.inf) for value in node.outputs), default=math.inf)
            for value in node.operands if turn < math.inf else ():
                if value.name not in given:
                    first_turns[value.name] = min(turn, first_turns.get(value.name, turn))
                    self.last_turns[value.name] = max(turn, self.last_turns.get(value.name, turn))

    def layer(self, name: str, is_known: Callable[[str, Node], bool]) -> list[Node]:
        """The nodes, in running order, that lead to a value from those that are known to the node that reads them."""
        found: set[Node] = set()
        pending = [name]
        while pending:
            node = self.graph.producers.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending += [value.name for value in node.operands if not is_known(value.name, node)]
        return sorted(found, key=self.places.__getitem__)


class Recomputation:
    """One run of a graph, made only as far as it is asked for. It may skip turns, and `given` may change meanwhile."""

    def __init__(
        self,
        plan: Plan,
        given: Mapping[str, Array],
        step: Step = run_node,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`shapes` spares computing a value of which a node reads the shape alone."""
        self.plan, self.given, self.step = plan, given, step
        self.shapes = {} if shapes is None else shapes
        self._kept: dict[str, Array] = {}

    def compute(self, name: str) -> Array:
        """The value as its own layer gives it, whether or not it is given too. Call it inside `running()`."""
        if name not in self.plan.graph.producers:
            value = self.plan.graph.values[name]
            return self.given[name] if value.data is None else value.data
        self.pass_to(name)
        kept, turn, last_turns = self._kept, self.plan.turns[name], self.plan.last_turns
        nodes = [] if name in kept else self.plan.layer(name, self._is_known)
        uses = Counter(value.name for node in nodes for value in node.operands)
        for node in nodes:
            results = self.step(node, [value and self._read(value, node) for value in node.inputs])
            kept.update((value.name, result) for value, result in zip(node.outputs, results))
            uses.subtract(value.name for value in node.operands)
            for value in (*node.operands, *node.outputs):
                if not uses[value.name] and value.name != name and last_turns.get(value.name, -1) <= turn:
                    kept.pop(value.name, None)
        return kept[name] if last_turns[name] > turn else kept.pop(name)

    def pass_to(self, name: str) -> None:
        """Free what only earlier turns needed."""
        turn, last_turns = self.plan.turns[name], self.plan.last_turns
        self._kept = {each: array for each, array in self._kept.items() if last_turns.get(each, -1) >= turn}

    def forget(self) -> None:
        """What was computed no longer follows from what is given."""
        self._kept = {}

    def _is_known(self, name: str, reader: Node) -> bool:
        return name in self.given or name in self._kept or self._needs_only_shape(name, reader)

    def _needs_only_shape(self, name: str, reader: Node) -> bool:
        return name in self.shapes and has_trait(reader, Trait.SHAPE_ONLY)

    def _read(self, value: Value, reader: Node) -> Array:
        if value.name not in self.given and value.data is not None:
            return value.data
        if self._needs_only_shape(value.name, reader):
            return np.broadcast_to(np.zeros((), value.dtype), self.shapes[value.name])
        return self.given[value.name] if value.name in self.given else self._kept[value.name]


def stream(
    graph: Graph, feeds: Mapping[str, Array], names: Container[str], step: Step = run_node
) -> Iterator[tuple[str, Array]]:
    """The named values of one run, in running order, each as soon as it is known."""
    run = Recomputation(Plan(graph, names), feeds, step)
    for name in run.plan.turns:
        with running():
            array = run.compute(name)
        yield name, array


def dump_of(
    graph: Graph, inputs: Mapping[str, Any], inner: Collection[str], wide: bool = False
) -> Iterator[tuple[str, Array]]:
    """The inputs, the `inner` values and the outputs of a run in step mode."""
    verify(graph)
    require_runnable(graph)
    names = {*inner, *(value.name for value in (*graph.inputs, *graph.outputs))}
    return stream(graph, read_feeds(untied(graph), inputs), names, wide_step if wide else run_node)
