"""Finds the fastest conversion that meets the error. Derivatives put the candidates in order, and whole runs judge."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from npulab.hw_model import Chip
from npulab.interp import running
from npulab.ir import Graph, Node, input_shapes
from npulab.ir.analysis.products import is_product
from npulab.passes.precision.conversion import Converter
from npulab.passes.precision.dataflow import Dataflow, Site
from npulab.passes.precision.hazards.masks import Masks
from npulab.passes.precision.hazards.required import required
from npulab.passes.precision.hazards.survey import Survey
from npulab.passes.precision.hazards.tokens import with_other_tokens
from npulab.passes.precision.ranking.choice import Choice
from npulab.passes.precision.ranking.prices import Prices
from npulab.passes.precision.ranking.sensitivity import Errors, rounding_errors
from npulab.passes.precision.target import Target
from npulab.support.errors import InputError


@dataclass(frozen=True)
class Candidate:
    narrow: frozenset[Site]
    graph: Graph
    errors: list[float]
    # What a unit of squared error was taken to be worth, in microseconds.
    price: float

    @property
    def error(self) -> float:
        return max(self.errors)


class Search:
    def __init__(self, graph: Graph, target: Target, chip: Chip) -> None:
        self.target, self.chip = target, chip
        self.flow = flow = Dataflow(graph, target.dtype)
        with running():
            survey = Survey(flow, target.samples, {})
            masks = Masks(flow, survey.holds_flags)
            survey = Survey(flow, target.samples, masks.masked_from) if masks.all else survey
            others = with_other_tokens(graph, target.samples, target.settings.domains(target.original))
            beyond = Survey(flow, others, masks.masked_from)
        self.converter, self.required = Converter(flow, masks), required(flow, survey, beyond, masks, target.opsets)
        nodes = [node for node in flow.reads if node not in self.required]
        weights = [
            weight
            for weight in flow.weights
            if all(self.required[node].cause == "overflow" for node in flow.readers[weight] if node in self.required)
            if weight not in masks.of or self.required.keys().isdisjoint(masks.of[weight].nodes)
        ]
        self.shapes = _shapes_to_price(graph, target)
        self.choice = Choice(flow, [*nodes, *weights], Prices(flow, chip, self.shapes))
        # With none of these narrow, the model would be converted in name only.
        self.essential: list[Node] = list(filter(is_product, nodes)) or nodes
        self.fastest = self._tried(0, self.choice.fastest())

    def best(self) -> Candidate:
        """The first candidate that meets the error, or else the most accurate one that was tried."""
        if self.meets(self.fastest) or not self.converts(self.fastest.narrow):
            return self.fastest
        chain = list(takewhile(lambda each: self.converts(each[1]), self.choice.ever_wider(self.rounding_errors)))
        low, high, tried = 0, len(chain), [self.fastest]
        while low < high:
            tried.append(self._tried(*chain[middle := (low + high) // 2]))
            low, high = (low, middle) if self.meets(tried[-1]) else (middle + 1, high)
        return min(filter(self.meets, tried), key=lambda each: each.price, default=None) or tried[-1]

    def meets(self, candidate: Candidate) -> bool:
        is_converted = self.converts(candidate.narrow) or not self.flow.reads
        return is_converted and candidate.error <= self.target.max_error

    @cached_property
    def rounding_errors(self) -> Errors:
        worst = self.target.samples[int(np.argmax(self.fastest.errors))]
        with running():
            return rounding_errors(self.converter, worst, self.target.settings.seed)

    def _tried(self, price: float, narrow: frozenset[Site]) -> Candidate:
        graph = self.converter.convert(narrow)
        return Candidate(narrow, graph, self.target.errors(graph), price)

    def converts(self, narrow: frozenset[Site]) -> bool:
        return not narrow.isdisjoint(self.essential)


def _shapes_to_price(graph: Graph, target: Target) -> dict[str, tuple[int, ...]]:
    try:
        return input_shapes(graph, target.settings.shapes)
    except InputError:
        largest = max(target.samples, key=lambda sample: sum(array.size for array in sample.values()))
        return {name: array.shape for name, array in largest.items()}
