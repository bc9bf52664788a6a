"""Recovers Softmax and LogSoftmax from their pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npulab.ir import Node, Value
from npulab.ir.core.dtypes import REALS
from npulab.passes.graph.formulas import Reduction, lines_up, node_product, reduction, unviewed
from npulab.passes.graph.matching import WIDE_FLOATS, scalar
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter


@dataclass(frozen=True)
class Softmax(TensorRewrite):
    """Fuse a softmax that subtracts its maximum. One that does not overflows where the op would not, and stays."""

    name = "softmax"
    fuses = True
    changes_special_values = True  # a runtime's own Softmax may treat a row of infinities in another way

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op not in ("Div", "Mul", "Sub") or node.output.dtype not in REALS:
            return None
        op, found = ("LogSoftmax", _log_form(node, rw)) if node.op == "Sub" else ("Softmax", _plain_form(node, rw))
        if not found or len(found.axes) != 1 or node.output.rank != found.source.rank:
            return None
        return rw.add(op, [found.source], {"axis": found.axes[0]})


def _plain_form(node: Node, rw: Rewriter) -> Reduction | None:
    found = node_product(node, rw)
    if not found or found.coefficient != 1 or sorted(exponent for _, exponent in found.factors) != [-1, 1]:
        return None
    (total, _), (powers, _) = sorted(found.factors, key=lambda factor: factor[1])
    summed = _sum(total, rw)
    return _shifted(summed, rw) if summed and summed.source is powers and lines_up(total, summed) else None


def _log_form(node: Node, rw: Rewriter) -> Reduction | None:
    shifted, log_total = node.operands
    log = rw.producer(unviewed(log_total, rw), "Log")
    summed = log and _sum(log.operands[0], rw)
    exp = summed and rw.producer(summed.source, "Exp")
    return (
        _shifted(summed, rw) if summed and exp and exp.operands[0] is shifted and lines_up(log_total, summed) else None
    )


def _sum(total: Value, rw: Rewriter) -> Reduction | None:
    """JAX adds 16-bit numbers up in float32, and rounds the sum."""
    rounding = rw.producer(unviewed(total, rw), "Cast")
    summed = reduction(rounding.operands[0] if rounding else total, "ReduceSum", rw)
    if not rounding or not summed:
        return summed
    widening = rw.producer(summed.source, "Cast") if summed.source.dtype in WIDE_FLOATS else None
    return widening and summed._replace(source=widening.operands[0])


def _shifted(summed: Reduction, rw: Rewriter) -> Reduction | None:
    """For a sum of `exp(x - max(x))`, x and the axes."""
    exp = rw.producer(summed.source, "Exp")
    shift = exp and rw.producer(exp.operands[0], "Sub")
    if shift is None:
        return None
    x, largest = shift.operands
    wanted = Reduction(x, summed.axes)
    return (
        wanted if reduction(_unfloored(largest, rw), "ReduceMax", rw) == wanted and lines_up(largest, wanted) else None
    )


def _unfloored(value: Value, rw: Rewriter) -> Value:
    """JAX writes a maximum that starts from minus infinity as max(-inf, ...)."""
    floor = rw.producer(unviewed(value, rw), "Max")
    others = [each for each in floor.operands if scalar(each) != -math.inf] if floor else []
    return others[0] if len(others) == 1 else value
