"""One device's share of a model, and what one forward pass of it costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from npulab.deploy.estimator import estimate
from npulab.deploy.llm.layers import repeats, require_layers_apart, shortened
from npulab.frontends.config.architecture import Architecture
from npulab.frontends.config.decoder import BATCH, LENGTH, PAST_LENGTH, ROUTER, cache_inputs, decoder
from npulab.frontends.config.quantizing import Precision
from npulab.hw_model import Chip, Estimate, Kernel
from npulab.hw_model.allocation.packing import lower_bound
from npulab.ir import Graph, input_shapes
from npulab.ir.analysis.weights import is_weight
from npulab.passes.base import Context
from npulab.support.errors import InputError


@dataclass(frozen=True)
class Forward:
    """One pass of the short model, counted as the whole one. Its memory is planned only when asked for."""

    cost: Estimate
    counts: Mapping[str, int]  # how many nodes each stands for

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(replace(each, runs=each.runs * self.counts[each.node]) for each in self.cost.kernels)

    @property
    def weight_bytes(self) -> int:
        """Of the weights as the compiler leaves them, which may be narrower than the graph's."""
        graph, total = self.cost.graph, 0
        for block in (block for block in self.cost.memory.blocks if block.is_weight):
            largest = max((graph.values[name] for name in block.values), key=lambda value: value.type.nbytes)
            readers = [self.counts[node.name] for name in block.values for node in graph.consumers[name]]
            if largest.identity or is_weight(largest.type):
                total += largest.type.nbytes * min(readers, default=1)
        return total

    @property
    def activation_bytes(self) -> int:
        """The most that is live at one time, apart from the cache."""
        graph, plan = self.cost.graph, self.cost.memory
        cached = {value.name for value in (*graph.inputs[1:], *graph.outputs[1:])}
        blocks = [block for block in plan.blocks if not block.is_weight and cached.isdisjoint(block.values)]
        return lower_bound([b.first for b in blocks], [b.last + 1 for b in blocks], [b.nbytes for b in blocks])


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
            require_layers_apart(graph, len(counts))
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
    def cache_bytes_a_token(self) -> int:
        shapes = input_shapes(self.graph, {BATCH: 1, LENGTH: 1, PAST_LENGTH: 1})
        return sum(
            count * replace(self.graph.values[name].type, shape=shapes[name]).nbytes
            for layer, count in enumerate(self.counts)
            for name in cache_inputs(layer)
        )

    def forward(self, chip: Chip, batch: int, length: int, past: int) -> Forward:
        cost = estimate(self.graph, chip, {BATCH: batch, LENGTH: length, PAST_LENGTH: past}, compiled=True)
        return Forward(cost, repeats(cost.graph, self.counts))


def _ends(graph: Graph) -> list[str]:
    return [value.name for value in (*graph.inputs, *graph.outputs)]
