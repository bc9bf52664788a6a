"""The nodes that stay float32 whatever error is allowed, each with its reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import FLOAT32, INDICES, INTEGERS
from npulab.ir.formats.opset import Opsets
from npulab.ir.ops.quantize import QUANTIZED
from npulab.passes.graph.matching import is_dequantizer, is_quantizer
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import Dataflow
from npulab.passes.precision.masks import Masks
from npulab.passes.precision.survey import Survey

_LOCAL = Trait.ELEMENTWISE | Trait.MOVEMENT | Trait.VIEW


class Reason(NamedTuple):
    cause: str
    text: str


def required(flow: Dataflow, survey: Survey, beyond: Survey, masks: Masks, opsets: Opsets) -> dict[Node, Reason]:
    """`survey` is of the samples, and `beyond` of the same with other tokens."""
    on_other_tokens = chain(_huge_constants(flow, beyond, masks), _overflowing(flow, beyond))
    reasons: dict[Node, Reason] = {}
    for rule in (
        _quantized(flow),
        _counting(flow, survey),
        _indexing(flow),
        _unsupported(flow, opsets),
        _huge_constants(flow, survey, masks),
        _overflowing(flow, survey),
        ((node, Reason(cause, f"on other tokens {text}")) for node, (cause, text) in on_other_tokens),
        ((node, Reason("untested", "no sample ran it")) for node in flow.reads if node not in survey.ran),
    ):
        for node, reason in rule:
            if node in flow.reads:
                reasons.setdefault(node, reason)
    return reasons


def opset_advice(flow: Dataflow, opsets: Opsets) -> list[str]:
    later = Counter((needed, node.op) for node in flow.twins if (needed := _opset_lacking(node, flow, opsets)))
    gains = [f"{count} {op} (--opset {opset})" for (opset, op), count in sorted(later.items())]
    return [f"a later opset has {flow.dtype.name} for {', '.join(gains)}"] if gains else []


def _opset_lacking(node: Node, flow: Dataflow, opsets: Opsets) -> int | None:
    """None where the model's opsets can spell the narrowed node. Else the first that can, or 0."""
    if not opsets.first or node.decomposition or Node.onnx_spelling(node, opsets.first) is None:
        return None
    if has_trait(node, Trait.CONTROL):
        needed = 16 if flow.dtype == dtypes.BFLOAT16 else opsets.first
    else:
        needed, _ = Node.onnx_spelling(flow.twins[node], opsets.first) or (0, 0)
    return None if 0 < needed <= (opsets.last or needed) else needed


def _unsupported(flow: Dataflow, opsets: Opsets) -> Iterator[tuple[Node, Reason]]:
    for node in flow.reads:
        if node.op == "BitCast" or node not in flow.twins:
            yield node, Reason("unsupported", f"the op has no {flow.dtype.name} form for these operands")
        elif (needed := _opset_lacking(node, flow, opsets)) is not None:
            since = f" before opset {needed}" if needed else ""
            yield node, Reason("unsupported", f"ONNX has no {flow.dtype.name} {node.op}{since}")


def _quantized(flow: Dataflow) -> Iterator[tuple[Node, Reason]]:
    """A compiler makes one integer kernel of an op between quantizers, and a Cast there would stop it."""
    for node in flow.reads:
        is_packed = any(
            value.dtype in QUANTIZED and value.dtype.itemsize == 1 for value in (*node.operands, *node.outputs)
        )
        if is_dequantizer(node) or (is_packed and not has_trait(node, _LOCAL)):
            yield node, Reason("quantizer", "a quantized op keeps its float32 scales")
        if is_dequantizer(node):
            yield from (
                (reader, Reason("quantizer", "it reads a quantizer")) for reader in flow.readers.get(node.output, ())
            )
        if is_quantizer(node) and (maker := flow.makers.get(flow.source(node.operands[0]))):
            yield maker, Reason("quantizer", "it feeds a quantizer")


def _counting(flow: Dataflow, survey: Survey) -> Iterator[tuple[Node, Reason]]:
    """Positions and sizes grow with the input's shape, and float16 counts only to 2,048."""
    counts: set[Value] = set()
    sizes = _made_of_sizes(flow)
    for node in flow.reads:
        read = [value for value in flow.floats_read(node) if not value.is_constant]
        if node.op == "Cast" and node.operands[0].dtype in INDICES:
            counts_too = flow.source(node.operands[0]) in sizes or not survey.is_indicator(node.output)
        elif node.op == "Range" or (node.op == "CumSum" and all(map(survey.is_indicator, read))):
            counts_too = True
        elif node.op == "MatMul" and (node.operands[0].shape or (0,))[-1] == 1:  # positions times frequencies
            counts_too = not counts.isdisjoint(read)
        else:
            counts_too = bool(read) and counts.issuperset(read) and (has_trait(node, _LOCAL) or node.op == "Einsum")
        if counts_too:
            counts.update(() if node.op in ("Sin", "Cos") else node.outputs)
            yield node, Reason("index", "it computes on positions or sizes, which grow with the input")


def _made_of_sizes(flow: Dataflow) -> set[Value]:
    sizes: set[Value] = set()
    for node in flow.nodes:
        read = [value for value in map(flow.source, node.operands) if not value.is_constant]
        if node.op == "Range" or has_trait(node, Trait.SHAPE_ONLY) or (read and sizes.issuperset(read)):
            sizes.update(node.outputs)
    return sizes


def _indexing(flow: Dataflow) -> Iterator[tuple[Node, Reason]]:
    """The elementwise arithmetic that ends in a shape or in a cast to integers."""
    exact = {value for value in flow.needed_wide if value.dtype == FLOAT32}
    for node in reversed(flow.nodes):
        truncates = node.op == "Cast" and node.output.dtype in INTEGERS
        if truncates or (has_trait(node, _LOCAL) and not exact.isdisjoint(node.outputs)):
            exact.update(flow.floats_read(node))
            yield node, Reason("index", "it computes an index or a shape")


def _huge_constants(flow: Dataflow, survey: Survey, masks: Masks) -> Iterator[tuple[Node, Reason]]:
    largest = float(dtypes.info(flow.dtype).max)
    for mask in masks.all:
        room = min(mask.stand_in(flow.dtype), (1 - tuning.MASKS_SHARE) * largest)
        scores = max(survey.peaks[value] for value in mask.values)
        if mask.must_stay:
            text = f"it works with the constant {mask.largest:.3g}, which leaves no headroom in {flow.dtype.name}"
        elif scores * tuning.HEADROOM > room:
            text = f"its mask of {mask.largest:.3g} must hide scores that reach {scores:.3g}"
        else:
            continue
        yield from ((node, Reason("overflow", text)) for node in mask.nodes)


def _overflowing(flow: Dataflow, survey: Survey) -> Iterator[tuple[Node, Reason]]:
    largest = float(dtypes.info(flow.dtype).max)
    for node in flow.reads:
        peaks = {
            "its result": max((survey.peaks[value] for value in flow.gives[node]), default=0),
            "its operand": max((survey.peaks[value] for value in flow.reads[node]), default=0),
            "a value inside it": survey.inner_peaks[node],
        }
        for what, peak in peaks.items():
            if peak * tuning.HEADROOM > largest:
                how = "past" if peak > largest else f"within {tuning.HEADROOM} times of"
                yield node, Reason("overflow", f"{what} reaches {peak:.3g}, {how} the limit of {largest:.5g}")
