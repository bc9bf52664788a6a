"""Shortens chains of Broadcasts."""

from dataclasses import dataclass, replace

from npulab.ir import Node
from npulab.ir.loop_nest.nest import BROADCAST
from npulab.passes.kernel.base import KernelPass, KernelRewriter
from npulab.passes.rewrite import Replacement


@dataclass(frozen=True)
class MergeBroadcastChains(KernelPass):
    """A chain of Broadcasts whose inner links have one consumer each shrinks to its last one."""

    name = "merge-broadcast-chains"
    exact = True

    def rewrite(self, node: Node, k: KernelRewriter) -> Replacement:
        inner = k.producer(node.operands[0], BROADCAST, sole_use=True) if node.op == BROADCAST else None
        if inner is None:
            return None
        # The inner link may have converted a Scalar, which is then the last one's job.
        return replace(node, inputs=inner.inputs, attrs=inner.attrs)
