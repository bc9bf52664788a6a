"""Which nodes multiply matrices."""

from __future__ import annotations

from npulab.ir.core.definition import Trait, has_trait
from npulab.ir.core.graph import Node


def is_product(node: Node) -> bool:
    """Whether it is a matmul or a convolution, or a fused op that holds one."""
    inner = node.decomposition.walk() if node.decomposition else ()
    return any(has_trait(each, Trait.MATMUL | Trait.CONVOLUTION) for each in (node, *inner))
