"""What the built-in passes of one pipeline may spend between them: opsets, bytes of weights, and last bits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import TypeAlias

from npulab.ir import Graph, Node
from npulab.ir.formats.opset import Opsets, opsets_of

# A model may grow by a mask or a table of positions, but never by a share of its weights that anyone would notice.
_LEAST_GROWTH = 2**12
_MOST_GROWTH = 2**20
_SHARE = 32

# For each rewrite of 16-bit arithmetic, the name of the node that was offered, and those of all that it replaced.
HalfSites: TypeAlias = dict[str, set[str]]


class Allowance:
    """It remembers what it has refused, so that the user can be told how to allow that."""

    def __init__(
        self, graph: Graph, stays_onnx: bool = True, spare_bytes: int | None = None, regroup: bool = False
    ) -> None:
        self.opsets = opsets_of(graph) if stays_onnx else Opsets(0, None)
        weights = sum(value.type.nbytes for value in graph.constants.values())
        usual = min(_LEAST_GROWTH + weights // _SHARE, _MOST_GROWTH)
        self.spare_bytes = self._all_bytes = usual if spare_bytes is None else spare_bytes
        self._regroup = regroup
        # For each op that was held back, and the opset that it needs: the first operands of such nodes.
        self._wanted: dict[tuple[int, str], set[str]] = defaultdict(set)
        self._held_back: dict[str, None] = {}
        # Only a checked pipeline opens 16-bit sites: all of them with None.
        self.open_half_sites: Set[str] | None = frozenset()
        self.half_sites: HalfSites = {}
        self.closed_to: dict[str, None] = {}

    def admits(self, replaced: Node, added: Sequence[Node], dropped: int) -> bool:
        """Whether the model's opset can spell these nodes, in no more nodes than they are or than they replace."""
        first, last = self.opsets
        if last is None:
            return True
        needs = {node: (Node.onnx_spelling(node, first) or (first,))[0] for node in added}
        if late := next((node for node in added if needs[node] > last), None):
            if late.op != replaced.op:
                self._wanted[needs[late], late.op].add(late.operands[0].name)
            return False
        opset = max(needs.values(), default=first)  # the one in which the model is then saved
        return sum((Node.onnx_spelling(node, opset) or (opset, 1))[1] for node in added) <= max(len(added), dropped)

    def spend(self, size: int) -> bool:
        """Take so many bytes, if they are left. What a rewrite saves gives back only what others have taken."""
        if size > self.spare_bytes:
            return False
        self.spare_bytes = min(self.spare_bytes - size, self._all_bytes)
        return True

    def may_regroup(self, pass_name: str) -> bool:
        """Whether a pass may move the last bits of floats that feed a discontinuous op."""
        if not self._regroup:
            self._held_back[pass_name] = None
        return self._regroup

    def may_round_halves(self, pass_name: str, node: Node) -> bool:
        """Whether a pass may regroup the 16-bit arithmetic that ends at the node."""
        if is_closed := self.open_half_sites is not None and node.name not in self.open_half_sites:
            self.closed_to[pass_name] = None
        return not is_closed

    def note_half_site(self, node: Node, replaced: Iterable[Node]) -> None:
        self.half_sites.setdefault(node.name, set()).update(each.name for each in replaced)

    def advice(self) -> list[str]:
        lines = []
        if gains := [f"{len(at)} {op} (--opset {opset})" for (opset, op), at in sorted(self._wanted.items())]:
            lines.append(f"kept opset {self.opsets.last}; a later one would fuse {', '.join(gains)}")
        if self._held_back:
            lines.append(
                f"{', '.join(self._held_back)} left alone what feeds a discontinuous or unknown op, where a last bit "
                "can flip a result; --regroup accepts that"
            )
        return lines
