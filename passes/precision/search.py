"""Finds the fastest conversion that meets the error. Derivatives put the candidates in order, and whole runs judge."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from npulab.hw_model import Chip, estimate
from npulab.interp import running
from npulab.ir import Graph, Node, input_shapes
from npulab.ir.analysis.products import is_product
from npulab.ir.core.dtypes import BFLOAT16
from npulab.ir.core.marks import ONNX
from npulab.ir.formats.opset import Opsets
from npulab.passes.precision import tuning
from npulab.passes.precision.choice import Choice
from npulab.passes.precision.conversion import Converter
from npulab.passes.precision.dataflow import Dataflow, Site, with_bodies
from npulab.passes.precision.masks import Masks
from npulab.passes.precision.origins import Origins
from npulab.passes.precision.prices import Prices
from npulab.passes.precision.report import Conversion, Kept
from npulab.passes.precision.required import Reason, opset_advice, required
from npulab.passes.precision.sensitivity import Errors, rounding_errors
from npulab.passes.precision.survey import Survey
from npulab.passes.precision.target import Target
from npulab.passes.precision.tokens import with_other_tokens
from npulab.support.errors import InputError, NpulabError

# Cast takes bfloat16 from this opset on.
_BFLOAT16_OPSET = 13
_UNNAMED = "a node without a name is listed by its result; a model saved by npulab has those names, and so suits ATC"
_WEAK_EVIDENCE = (
    "random inputs are weak evidence: real ones may be larger, overflow, or lose more; give your own with --inputs"
)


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
    def __init__(self, graph: Graph, target: Target, chip: Chip, opsets: Opsets) -> None:
        self.target, self.chip, self.opsets = target, chip, opsets
        self.flow = flow = Dataflow(graph, target.dtype)
        with running():
            survey = Survey(flow, target.samples, {})
            masks = Masks(flow, survey.is_indicator)
            survey = Survey(flow, target.samples, masks.masked_from) if masks.all else survey
            others = with_other_tokens(graph, target.samples, target.settings.domains(target.original))
            beyond = Survey(flow, others, masks.masked_from)
        self.converter, self.required = Converter(flow, masks), required(flow, survey, beyond, masks, opsets)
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
        if self.meets(self.fastest) or not self._converts(self.fastest.narrow):
            return self.fastest
        chain = list(takewhile(lambda each: self._converts(each[1]), self.choice.ever_wider(self._errors)))
        low, high, tried = 0, len(chain), [self.fastest]
        while low < high:
            tried.append(self._tried(*chain[middle := (low + high) // 2]))
            low, high = (low, middle) if self.meets(tried[-1]) else (middle + 1, high)
        return min(filter(self.meets, tried), key=lambda each: each.price, default=None) or tried[-1]

    def meets(self, candidate: Candidate) -> bool:
        is_converted = self._converts(candidate.narrow) or not self.flow.reads
        return is_converted and candidate.error <= self.target.max_error

    def shortfall(self, best: Candidate) -> str:
        """Why the best candidate will not do, and what can be had."""
        name, wanted = self.flow.dtype.name, self.target.max_error
        if not self._converts(best.narrow):
            causes = Counter(reason.text for reason in self.required.values()).most_common(1)
            return f"finds no node that gains from {name}" + "".join(f"; of {count}, {text}" for text, count in causes)
        if math.isinf(best.error):
            return f"cannot meet an error of {wanted:g}: even the fewest nodes in {name} ruin the result"
        count = sum(node in best.narrow for node in self.essential)
        kind = "matmuls and convolutions" if is_product(self.essential[0]) else "nodes"
        text = f"cannot meet an error of {wanted:g}: it reaches {_rounded_up(best.error)}"
        text += f" with {count} of the {kind} in {name}"
        if best is not self.fastest and math.isfinite(self.fastest.error):
            text += f", and {_rounded_up(self.fastest.error)} with all {len(self.essential)} that can be"
        return text

    def report(self, chosen: Candidate) -> Conversion:
        flow, target, origins = self.flow, self.target, Origins(self.target.original, self.flow)
        kept = (node for node in flow.reads if node not in chosen.narrow)
        rows = tuple(Kept(node.name, node.op, *self._reason(node, chosen), origins.of(node)) for node in kept)
        products = list(filter(is_product, flow.reads))
        casts = [
            sum(node.op == "Cast" for each in with_bodies(graph) for node in each.nodes)
            for graph in (flow.graph, chosen.graph)
        ]
        return Conversion(
            dtype=flow.dtype.name,
            error=chosen.error,
            max_error=float(target.max_error),
            samples=len(target.samples),
            random_inputs=target.is_random,
            kept=rows,
            products=len(products),
            narrow_products=len(chosen.narrow.intersection(products)),
            casts=casts[1] - casts[0],
            shapes=dict(self.shapes),
            latency_before_us=self._latency(flow.graph),
            latency_us=self._latency(chosen.graph),
            notes=tuple(self._notes(chosen, rows)),
        )

    @cached_property
    def _errors(self) -> Errors:
        worst = self.target.samples[int(np.argmax(self.fastest.errors))]
        with running():
            return rounding_errors(self.converter, worst, self.target.settings.seed)

    def _tried(self, price: float, narrow: frozenset[Site]) -> Candidate:
        graph = self.converter.convert(narrow)
        return Candidate(narrow, graph, self.target.errors(graph), price)

    def _converts(self, narrow: frozenset[Site]) -> bool:
        return not narrow.isdisjoint(self.essential)

    def _reason(self, node: Node, chosen: Candidate) -> Reason:
        if node in self.required:
            return self.required[node]
        square = sum(square for sites, square in self._errors.items() if node in sites) if chosen.price else 0
        if square * chosen.price > tuning.KEEPING_SHARE * self.choice.keeping[node]:
            return Reason("accuracy", f"rounding there would put the outputs about {math.sqrt(square):.1e} off")
        return Reason("casts", "beside other kept nodes, it would need Casts that cost more than it saves")

    def _latency(self, graph: Graph) -> float | None:
        try:
            return estimate(graph, self.chip, self.shapes).latency_us
        except NpulabError:
            return None

    def _notes(self, chosen: Candidate, kept: tuple[Kept, ...]) -> Iterator[str]:
        if not self.flow.reads:
            yield "the graph computes nothing in float32, so there was nothing to convert"
        for mask in self.converter.shrunk_masks(chosen.narrow):
            if mask.largest > (stand_in := mask.stand_in(self.flow.dtype)):
                room = f", so that a sum of {mask.count} fits" if mask.count > 1 else ""
                yield f"a mask of {mask.largest:.3g} is now {stand_in:.5g}{room}"
        yield from opset_advice(self.flow, self.opsets)
        original = self.target.original
        if ONNX in original.marks and any(name in original.values for each in kept for name in each.original_names):
            yield _UNNAMED
        if self.target.is_random:
            yield _WEAK_EVIDENCE


def require_opset(target: Target, opsets: Opsets) -> None:
    if target.dtype == BFLOAT16 and (opsets.last or _BFLOAT16_OPSET) < _BFLOAT16_OPSET:
        raise InputError(f"ONNX has no bfloat16 in opset {opsets.last}; allow a later one, as with --opset 22")


def _shapes_to_price(graph: Graph, target: Target) -> dict[str, tuple[int, ...]]:
    try:
        return input_shapes(graph, target.settings.shapes)
    except InputError:
        largest = max(target.samples, key=lambda sample: sum(array.size for array in sample.values()))
        return {name: array.shape for name, array in largest.items()}


def _rounded_up(error: float) -> str:
    """In two digits, and such that asking for it succeeds."""
    unit = 10.0 ** (math.floor(math.log10(error)) - 1) if error else 1
    return f"{math.ceil(error / unit) * unit:.1e}"
