"""What the built-in passes of one pipeline may spend between them: opsets, and bytes of weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from npulab.ir import Graph, Node
from npulab.ir.formats.opset import Opsets, opsets_of

# A model may grow by a mask or a table of positions, but never by a share of its weights that anyone would notice.
_LEAST_GROWTH = 2**12
_MOST_GROWTH = 2**20
_SHARE = 32


class Allowance:
    def __init__(self, graph: Graph, stays_onnx: bool = True, spare_bytes: int | None = None) -> None:
        self.opsets = opsets_of(graph) if stays_onnx else Opsets(0, None)
        weights = sum(value.type.nbytes for value in graph.constants.values())
        self.spare_bytes = min(_LEAST_GROWTH + weights // _SHARE, _MOST_GROWTH) if spare_bytes is None else spare_bytes
        # For each op that was held back, and the opset that it needs: the first operands of such nodes.
        self._wanted: dict[tuple[int, str], set[str]] = defaultdict(set)

    def admits(self, replaced: Node, added: Sequence[Node]) -> bool:
        """Whether the model can still be saved in its opset with these nodes."""
        first, last = self.opsets
        for node in added if last else ():
            needed = Node.first_opset(node, first)
            if last and needed and needed > last:
                if node.op != replaced.op:
                    self._wanted[needed, node.op].add(node.operands[0].name)
                return False
        return True

    def spend(self, size: int) -> bool:
        """Take so many bytes, if they are left. What a rewrite saves is not there to be spent by another."""
        if size > self.spare_bytes:
            return False
        self.spare_bytes -= max(size, 0)
        return True

    def advice(self) -> list[str]:
        """What a later opset would have allowed."""
        gains = [f"{len(at)} {op} (--opset {opset})" for (opset, op), at in sorted(self._wanted.items())]
        return [f"kept opset {self.opsets.last}; a later one would fuse {', '.join(gains)}"] if gains else []
