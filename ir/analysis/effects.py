"""Tells the nodes whose results follow from their operands."""

from __future__ import annotations

from npulab.ir.core.definition import is_opaque
from npulab.ir.core.graph import Node
from npulab.ir.core.marks import GUESSED


def is_repeatable(node: Node) -> bool:
    """Whether the same operands surely give the same results: nothing in it is opaque, may draw random numbers,
    or works on a dtype that is guessed.
    """
    inner = (each for body in node.subgraphs.values() for each in body.walk())
    return all(not is_opaque(each) and GUESSED not in each.marks and not _may_draw(each) for each in (node, *inner))


def _may_draw(node: Node) -> bool:
    if node.op != "Dropout":
        return False
    ratio, training = (*node.inputs, None, None)[1:3]
    is_off = training is None or any(v and v.data is not None and not v.data.any() for v in (ratio, training))
    return not is_off
