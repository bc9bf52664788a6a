"""Writes MaskedFill as the Select that hardware has."""

from dataclasses import dataclass

from npulab.ir import Node
from npulab.passes.kernel.base import KernelPass, KernelRewriter
from npulab.passes.rewrite import Replacement


@dataclass(frozen=True)
class MaskedFillToSelect(KernelPass):
    """MaskedFill(x, mask, value) becomes Select(mask, value, x)."""

    name = "masked-fill-to-select"
    exact = True

    def rewrite(self, node: Node, k: KernelRewriter) -> Replacement:
        if node.op != "kernel.MaskedFill":
            return None
        x, mask, value = node.operands
        return k.op("Select", mask, value, x, like=node)
