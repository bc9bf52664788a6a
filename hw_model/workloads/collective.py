"""A collective as one launch, which the device waits out."""

from __future__ import annotations

from npulab.hw_model.templates.collective import Collective
from npulab.hw_model.workloads.launch import Launch, describes
from npulab.ir import Node, Trait


@describes(Trait.COLLECTIVE)
def collective(node: Node) -> list[Launch]:
    (x,) = node.operands
    return [Launch("collective", Collective(node.op, node.attrs["devices"], x.type.nbytes, x.dtype), [x])]
