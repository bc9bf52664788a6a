"""The nodes that stay float32 whatever error is allowed, each with its reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from npulab.ir import Node, Trait, has_trait
from npulab.ir.analysis.discontinuity import is_discontinuous
from npulab.ir.core import dtypes
from npulab.ir.formats.opset import Opsets
from npulab.ir.ops.quantize import QUANTIZED
from npulab.passes.graph.matching import is_dequantizer, is_quantizer
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import LOCAL, Dataflow
from npulab.passes.precision.hazards.guards import guarded_nodes
from npulab.passes.precision.hazards.masks import Masks
from npulab.passes.precision.hazards.positions import Counting, index_nodes
from npulab.passes.precision.hazards.sentinels import sentinel_nodes
from npulab.passes.precision.hazards.survey import Survey


class Reason(NamedTuple):
    cause: str
    text: str


def required(flow: Dataflow, survey: Survey, beyond: Survey, masks: Masks, opsets: Opsets) -> dict[Node, Reason]:
    """`survey` is of the samples, and `beyond` of the same with other tokens."""
    on_other_tokens = chain(_huge_constants(flow, beyond, masks), _overflowing(flow, beyond))
    reasons: dict[Node, Reason] = {}
    for rule in (
        _quantized(flow),
        _whole_numbers(flow, masks),
        _unsupported(flow, opsets),
        _huge_constants(flow, survey, masks),
        _overflowing(flow, survey),
        ((node, Reason(cause, f"on other tokens {text}")) for node, (cause, text) in on_other_tokens),
        _unseen_numbers(flow, masks),
        ((node, Reason("untested", "no sample ran it")) for node in flow.reads if node not in survey.ran),
    ):
        for node, reason in rule:
            if node in flow.reads:
                reasons.setdefault(node, reason)
    return reasons


def opset_advice(flow: Dataflow, opsets: Opsets) -> list[str]:
    later = Counter((needed, node.op) for node in flow.narrowed if (needed := _opset_lacking(node, flow, opsets)))
    gains = [f"{count} {op} (--opset {opset})" for (opset, op), count in sorted(later.items())]
    return [f"a later opset has {flow.dtype.name} for {', '.join(gains)}"] if gains else []


def _opset_lacking(node: Node, flow: Dataflow, opsets: Opsets) -> int | None:
    """None where the model's opsets can spell the narrowed node. Else the first that can, or 0."""
    if not opsets.first or node.decomposition or Node.onnx_spelling(node, opsets.first) is None:
        return None
    if has_trait(node, Trait.CONTROL):
        needed = 16 if flow.dtype == dtypes.BFLOAT16 else opsets.first
    else:
        needed, _ = Node.onnx_spelling(flow.narrowed[node], opsets.first) or (0, 0)
    return None if 0 < needed <= (opsets.last or needed) else needed


def _unsupported(flow: Dataflow, opsets: Opsets) -> Iterator[tuple[Node, Reason]]:
    for node in flow.reads:
        if node.op == "BitCast" or node not in flow.narrowed:
            yield node, Reason("unsupported", f"the op has no {flow.dtype.name} form for these operands")
        elif (needed := _opset_lacking(node, flow, opsets)) is not None:
            since = f" before opset {needed}" if needed else ""
            yield node, Reason("unsupported", f"ONNX has no {flow.dtype.name} {node.op}{since}")


def _quantized(flow: Dataflow) -> Iterator[tuple[Node, Reason]]:
    """A compiler makes one integer kernel of an op between quantizers, and a Cast there would stop it."""
    for node in flow.reads:
        if is_dequantizer(node) or _computes_on_codes(node):
            yield node, Reason("quantizer", "it is a quantized op, whose scales stay float32")
        if is_dequantizer(node):
            yield from (
                (reader, Reason("quantizer", "it reads a quantizer")) for reader in flow.readers.get(node.output, ())
            )
        if is_quantizer(node) and (maker := flow.makers.get(flow.source(node.operands[0]))):
            yield maker, Reason("quantizer", "it feeds a quantizer")


def _computes_on_codes(node: Node) -> bool:
    """A fused op that only unpacks its weights, as MatMulNBits does, computes in the dtype of its activations."""
    codes = [
        value for value in (*node.operands, *node.outputs) if value.dtype in QUANTIZED and value.dtype.itemsize == 1
    ]
    unpacks = node.decomposition and all(value.is_constant for value in codes) and not is_discontinuous(node)
    return bool(codes) and not unpacks and not has_trait(node, LOCAL)


def _whole_numbers(flow: Dataflow, masks: Masks) -> Iterator[tuple[Node, Reason]]:
    text = "it computes on integers, such as positions or sizes, which may grow"
    yield from ((node, Reason("index", text)) for node in Counting(flow, masks).nodes)
    yield from ((node, Reason("index", "it computes an index or a shape")) for node in index_nodes(flow))


def _unseen_numbers(flow: Dataflow, masks: Masks) -> Iterator[tuple[Node, Reason]]:
    for node, size in sentinel_nodes(flow, masks):
        yield node, Reason("overflow", f"it works on a value that is compared with {size:.3g}, and so may reach that")
    for node, guard in guarded_nodes(flow):
        yield node, Reason("underflow", f"near 0 it depends on a guard of {guard:.3g}, too small for {flow.dtype.name}")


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
