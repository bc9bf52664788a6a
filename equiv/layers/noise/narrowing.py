"""The fused ops that say, in an attribute, that their kernel may round more than their dtypes do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable


@dataclass(frozen=True)
class Narrowing:
    """What a kernel may do to its matrix product."""

    precision: DType
    # If given, the first operand may be quantized to int8, with a scale for each block of its last axis.
    block: int | None = None

    def half_steps(self, x: Array) -> float | Array:
        if not (self.block and x.size):
            return 0.0
        peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], self.block), -1)
        return np.asarray(peaks.repeat(self.block, -1)[..., : x.shape[-1]] / np.iinfo(np.int8).max / 2)


NARROWINGS: RuleTable[Callable[[Node], Narrowing | None]] = RuleTable()


@NARROWINGS.of("com.microsoft.MatMulNBits")
def _by_accuracy_level(node: Node) -> Narrowing | None:
    in_bytes = Narrowing(dtypes.BFLOAT16, node.attrs["block_size"])  # which has as many significant bits as int8
    return {2: Narrowing(dtypes.FLOAT16), 3: Narrowing(dtypes.BFLOAT16), 4: in_bytes}.get(node.attrs["accuracy_level"])


def narrowed_products(graph: Graph, spelled: Graph) -> dict[Node, Narrowing]:
    """The nodes of the spelled-out graph that the graph's fused ops allow to be narrowed."""
    allowed = {(node.name, node.op): rule(node) for node in graph.walk() if (rule := NARROWINGS.get(node))}
    products = (node for node in spelled.walk() if has_trait(node, Trait.MATMUL))
    return {node: found for node in products if node.origin and (found := allowed.get(node.origin[:2]))}
