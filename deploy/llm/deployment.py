"""One device's share of a model, and what one forward pass of it costs."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from npulab.deploy.estimator import estimate
from npulab.deploy.llm.layers import repeats, shortened
from npulab.frontends.config.architecture import Architecture
from npulab.frontends.config.decoder import BATCH, LENGTH, PAST_LENGTH, ROUTER, cache_inputs, decoder
from npulab.frontends.config.quantizing import Precision
from npulab.hw_model import Chip, Estimate, Kernel
from npulab.hw_model.allocation.packing import lower_bound
from npulab.hw_model.allocation.plan import Block
from npulab.ir import Graph, Trait, has_trait, input_shapes
from npulab.ir.analysis.weights import is_weight
from npulab.passes.base import Context
from npulab.support.errors import InputError


class Forward(NamedTuple):
    kernels: tuple[Kernel, ...]  # each with the runs of all the layers that it stands for
    activation_bytes: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Deployment:
    model: Architecture
    precision: Precision
    devices: int
    graph: Graph  # of the short model, on one device
    counts: Sequence[int]  # how many layers each of its layers stands for
    notes: tuple[str, ...]

    @staticmethod
    def of(model: Architecture, precision: Precision, devices: int, chip: Chip, passes: Any) -> Deployment:
        short, counts = shortened(model)
        graph, context = decoder(short, precision, None, cache=True, last_token=True), Context(chip)
        if passes:
            from npulab.passes.manager import optimize  # late, since it starts JAX

            result = optimize(graph, passes, check=False, chip=chip)
            if _ends(result.graph) != _ends(graph):
                raise InputError("the passes must keep the model's inputs and outputs, by which its layers are counted")
            graph = result.graph
            if idle := [step.name for step in result.steps if not step.changed]:
                context.note(f"these passes changed nothing: {', '.join(idle)}")
        if devices > 1:
            from npulab.passes.parallel import shard

            graph = shard(graph, devices, context=context).device()
        # That every device has the whole router is no news.
        routers = tuple(repr(node) for node in graph.nodes if node.name.endswith(f".mlp.{ROUTER}"))
        notes = tuple(note for note in context.notes if not note.startswith(routers))
        return Deployment(model, precision, devices, graph, counts, notes)

    @cached_property
    def weight_bytes(self) -> int:
        counts, graph = repeats(self.graph, self.counts), self.graph
        weights = [value for value in graph.constants.values() if value.identity or is_weight(value.type)]
        return sum(v.type.nbytes * min(counts[node.name] for node in graph.consumers[v.name]) for v in weights)

    @cached_property
    def cache_bytes_a_token(self) -> int:
        shapes = input_shapes(self.graph, {BATCH: 1, LENGTH: 1, PAST_LENGTH: 1})
        return sum(
            count * replace(self.graph.values[name].type, shape=shapes[name]).nbytes
            for layer, count in enumerate(self.counts)
            for name in cache_inputs(layer)
        )

    def forward(self, chip: Chip, batch: int, length: int, past: int) -> Forward:
        cost = estimate(self.graph, chip, {BATCH: batch, LENGTH: length, PAST_LENGTH: past}, compiled=True)
        counts = repeats(cost.graph, self.counts)
        kernels = (replace(each, runs=each.runs * counts[_node_of(each, counts)]) for each in cost.kernels)
        return Forward(tuple(kernels), _activation_bytes(cost), cost.notes)


def _ends(graph: Graph) -> list[str]:
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def _node_of(kernel: Kernel, nodes: Container[str]) -> str:
    """A node that launches several kernels gives each a path under its own name."""
    name = kernel.name
    while name and name not in nodes:
        name = name.rpartition("/")[0]
    return name


def _activation_bytes(cost: Estimate) -> int:
    """The most that is live at one time, apart from the cache."""
    cached = {value.name for value in (*cost.graph.inputs[1:], *cost.graph.outputs[1:])}
    blocks = [block for block in cost.memory.blocks if not block.is_weight and cached.isdisjoint(block.values)]
    blocks += _workspaces(cost)
    return lower_bound([b.first for b in blocks], [b.last + 1 for b in blocks], [b.nbytes for b in blocks])


def _workspaces(cost: Estimate) -> Iterator[Block]:
    """What the kernels of one node hand on to each other, as those of the experts do with a row for each choice."""
    steps = {node.name: step for step, node in enumerate(cost.graph.nodes)}
    for name, kernels in groupby(cost.kernels, lambda kernel: _node_of(kernel, steps)):
        handed = [round(kernel.cost.work.written_bytes) for kernel in kernels][:-1]
        if handed and not has_trait(cost.graph.node(name), Trait.ATTENTION):  # which writes to the cache first
            yield Block((), max(map(sum, pairwise([0, *handed]))), steps[name], steps[name])
