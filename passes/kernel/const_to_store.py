"""Gives a constant a buffer before it is stored."""

from dataclasses import dataclass, replace

from npulab.ir import Node
from npulab.ir.loop_nest.nest import STORE
from npulab.passes.kernel.base import KernelPass, KernelRewriter
from npulab.passes.rewrite import Replacement


@dataclass(frozen=True)
class BroadcastConstToStore(KernelPass):
    """Put a Broadcast between a Scalar and each Store that it feeds. The Store's dtype wins over the Scalar's."""

    name = "broadcast-const-to-store"
    exact = True

    def rewrite(self, node: Node, k: KernelRewriter) -> Replacement:
        if node.op != STORE or not k.is_scalar(node.operands[0]):
            return None
        fill = k.op(
            "Broadcast", *node.operands, like=node, name=f"scalar_broadcast_{node.name}", dtype=node.output.dtype
        )
        return replace(node, inputs=(fill,))
