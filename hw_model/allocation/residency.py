"""What L2 holds as a graph runs."""

from __future__ import annotations

from collections.abc import Iterable

from npulab.hw_model.allocation.plan import shared_bytes
from npulab.hw_model.allocation.subgraphs import Body
from npulab.ir import Node, Value


class L2:
    """A tensor fades from L2 as other traffic follows it. Views and no-task nodes hand on what they cover."""

    def __init__(self, size: float, resident: Iterable[Value] = ()) -> None:
        self.size = size
        self.traffic = 0.0
        self.least = 0.0  # of any tensor: what earlier trips of a loop left, on average
        self.touched: dict[str, float] = {}  # the traffic at each tensor's last use
        for value in resident:
            self.touched[value.name] = 0.0

    def part(self, value: Value | None) -> float:
        """How much of the value is there, in quarters, so that like kernels share one search."""
        if value is None or value.name not in self.touched:
            return self.least
        room = self.size - (self.traffic - self.touched[value.name])
        return max(int(4 * min(room / max(value.type.nbytes, 1), 1)) / 4, self.least)

    def inside(self, body: Body) -> L2:
        """The state in which a subgraph starts."""
        inner = L2(self.size)
        seen = {name: self.touched[value.name] for name, value in body.handed.items() if value.name in self.touched}
        inner.touched = {name: time - self.traffic for name, time in seen.items()}
        fits = sum(value.type.nbytes for value in body.graph.values.values()) <= self.size
        inner.least = max(self.least, fits * (body.runs - 1) / body.runs)
        return inner

    def has_seen(self, value: Value | None) -> bool:
        return value is not None and value.name in self.touched

    def use(self, values: Iterable[Value | None], nbytes: float) -> None:
        self.traffic += nbytes
        self.touched.update((value.name, self.traffic) for value in values if value)

    def hand_on(self, node: Node) -> None:
        sources = {value.name for whole, part, _ in shared_bytes(node) for value in (whole, part)}
        times = [self.touched.get(value.name) for value in node.operands if value.name in sources]
        if times and None not in times:
            self.touched.update((value.name, min(time or 0.0 for time in times)) for value in node.outputs)
