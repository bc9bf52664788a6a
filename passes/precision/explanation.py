"""Puts the outcome of a search into words: why each node was kept, or why no candidate will do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from npulab.hw_model import estimate
from npulab.ir import Graph, Node
from npulab.ir.analysis.products import is_product
from npulab.ir.core.marks import ONNX
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import with_bodies
from npulab.passes.precision.hazards.required import Reason, opset_advice
from npulab.passes.precision.origins import Origins
from npulab.passes.precision.report import Conversion, Kept
from npulab.passes.precision.search import Candidate, Search
from npulab.support.errors import NpulabError

_UNNAMED = "a node without a name is listed by its result; a model saved by npulab has those names, and so suits ATC"
_WEAK_EVIDENCE = (
    "random inputs are weak evidence: real ones may be larger, overflow, or lose more; give your own with --inputs"
)


def report_on(search: Search, chosen: Candidate) -> Conversion:
    flow, target, origins = search.flow, search.target, Origins(search.target.original, search.flow)
    kept = tuple(
        Kept(node.name, node.op, *_reason(search, chosen, node), origins.of(node))
        for node in flow.reads
        if node not in chosen.narrow
    )
    products = list(filter(is_product, flow.reads))
    casts = _count_casts(chosen.graph) - _count_casts(flow.graph)
    before, after = _latency(search, flow.graph), _latency(search, chosen.graph)
    is_slower = casts > 0 and before is not None and after is not None and after > before
    slower = [f"at this size the Casts take longer than {flow.dtype.name} saves"] * is_slower
    return Conversion(
        dtype=flow.dtype.name,
        error=chosen.error,
        max_error=float(target.max_error),
        samples=len(target.samples),
        random_inputs=target.is_random,
        kept=kept,
        products=len(products),
        narrow_products=len(chosen.narrow.intersection(products)),
        casts=casts,
        shapes=dict(search.shapes),
        latency_before_us=before,
        latency_us=after,
        notes=(*slower, *_notes(search, chosen, kept)),
    )


def shortfall(search: Search, best: Candidate) -> str:
    """Why the best candidate will not do, and what can be had."""
    name, wanted, fastest = search.flow.dtype.name, search.target.max_error, search.fastest
    if not search.converts(best.narrow):
        text = f"finds no node that gains from {name}"
        for why, count in Counter(reason.text for reason in search.required.values()).most_common(1):
            text += f". The commonest reason, for {count:,} of {len(search.flow.reads):,} nodes: {why}"
        return text
    if math.isinf(best.error):
        return f"cannot meet an error of {wanted:g}: even with the fewest nodes in {name}, the error is infinite"
    count = sum(node in best.narrow for node in search.essential)
    kind = "matmuls and convolutions" if is_product(search.essential[0]) else "nodes"
    text = (
        f"cannot meet an error of {wanted:g}: it reaches {_rounded_up(best.error)} with {count} of the {kind} in {name}"
    )
    if best is not fastest and math.isfinite(fastest.error):
        text += f", and {_rounded_up(fastest.error)} with all {len(search.essential)} that can be"
    return text


def _reason(search: Search, chosen: Candidate, node: Node) -> Reason:
    if node in search.required:
        return search.required[node]
    square = sum(square for sites, square in search.rounding_errors.items() if node in sites) if chosen.price else 0
    if square * chosen.price > tuning.KEEPING_SHARE * search.choice.keeping[node]:
        return Reason("accuracy", f"rounding there would put the outputs about {math.sqrt(square):.1e} off")
    return Reason("casts", "beside other kept nodes, it would need Casts that cost more than it saves")


def _notes(search: Search, chosen: Candidate, kept: tuple[Kept, ...]) -> Iterator[str]:
    flow, original = search.flow, search.target.original
    if not flow.reads:
        yield "the graph computes nothing in float32, so there was nothing to convert"
    for mask in search.converter.shrunk_masks(chosen.narrow):
        if mask.largest > (stand_in := mask.stand_in(flow.dtype)):
            room = f", so that a sum of {mask.count} fits" if mask.count > 1 else ""
            yield f"a mask of {mask.largest:.3g} is now {stand_in:.5g}{room}"
    yield from opset_advice(flow, search.target.opsets)
    if ONNX in original.marks and any(name in original.values for each in kept for name in each.original_names):
        yield _UNNAMED
    if search.target.is_random:
        yield _WEAK_EVIDENCE


def _count_casts(graph: Graph) -> int:
    return sum(node.op == "Cast" for each in with_bodies(graph) for node in each.nodes)


def _latency(search: Search, graph: Graph) -> float | None:
    try:
        return estimate(graph, search.chip, search.shapes).latency_us
    except NpulabError:
        return None


def _rounded_up(error: float) -> str:
    """In two digits, and such that asking for it succeeds."""
    unit = 10.0 ** (math.floor(math.log10(error)) - 1) if error else 1
    return f"{math.ceil(error / unit) * unit:.1e}"
