"""Moves a Pad into the convolution or pool that reads it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npulab.ir import Node, Value, dims
from npulab.ir.ops.rules import int_list
from npulab.passes.graph.matching import operand, scalar, with_attrs
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter


@dataclass(frozen=True)
class FoldPad(TensorRewrite):
    """Move constant padding of the spatial axes into a Conv, AveragePool or MaxPool, where it means the same there."""

    name = "fold-pad"
    changes_special_values = True  # a runtime may skip its own padding, which an infinite weight would show

    def moves_last_bits(self, node: Node) -> bool:
        return False  # it only adds zeros in another place

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        pad = rw.producer(node.operands[0], "Pad") if node.op in ("Conv", "AveragePool", "MaxPool") else None
        added = pad and _spatial_amounts(pad)
        if not pad or not added or node.attrs["auto_pad"] not in ("NOTSET", "VALID") or len(node.outputs) > 1:
            return None
        x, fill = pad.operands[0], scalar(value) if (value := operand(pad, 2)) else 0
        own = (node.attrs["auto_pad"] == "NOTSET" and node.attrs["pads"]) or (0,) * len(added)
        pads = [a + b for a, b in zip(own, added)]
        changes: dict[str, object] = {"pads": pads, "auto_pad": "NOTSET"}
        if node.op == "Conv":
            means_the_same = fill == 0
        elif not _fits_pool(node, x, pads):
            return None
        elif node.op == "AveragePool":
            means_the_same = fill == 0 and (node.attrs["count_include_pad"] or not any(own))
            changes["count_include_pad"] = 1
        else:
            # MaxPool ignores its own padding, so the fill must be one that never wins.
            means_the_same = fill == -math.inf or (fill is not None and fill <= 0 and _is_not_negative(x, rw))
        return with_attrs(rw, node, [x, *node.inputs[1:]], **changes) if means_the_same else None


def _spatial_amounts(pad: Node) -> list[int] | None:
    """The amounts in the order of `pads`, if they only add constants to spatial axes."""
    rank, amounts, axes = pad.operands[0].rank, int_list(pad.operands[1]), operand(pad, 3)
    chosen = range(rank or 0) if axes is None else int_list(axes)
    if not rank or not amounts or not chosen or pad.attrs["mode"] != "constant" or min(amounts) < 0:
        return None
    before, after = [0] * rank, [0] * rank
    for index, axis in enumerate(chosen):
        before[axis], after[axis] = amounts[index], amounts[len(chosen) + index]
    return None if any(before[:2] + after[:2]) else before[2:] + after[2:]


def _fits_pool(pool: Node, x: Value, pads: list[int]) -> bool:
    """Whether every window still holds an element of x, as runtimes demand, and no window is lost."""
    kernel = pool.attrs["kernel_shape"]
    if pool.attrs["ceil_mode"] or set(pool.attrs["dilations"] or [1]) != {1}:
        return False
    is_never_empty = all(size is not None and dims.at_least(size, 1) for size in (x.shape or ())[2:])
    # An empty axis is an error anyway where the padding alone is shorter than a window.
    refuses_empty = all(a + b < size for a, b, size in zip(pads, pads[len(kernel) :], kernel))
    return (is_never_empty or refuses_empty) and all(amount < size for amount, size in zip(pads, kernel * 2))


def _is_not_negative(x: Value, rw: Rewriter) -> bool:
    if clip := rw.producer(x, "Clip"):
        bounds = [scalar(bound) for bound in clip.inputs[1:]]
        return bool(bounds) and all(bound is not None and bound >= 0 for bound in bounds)
    return rw.producer(x, "Relu", "Abs", "Sigmoid", "Exp") is not None
