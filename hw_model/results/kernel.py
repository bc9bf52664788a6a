"""A kernel of an estimate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from npulab.hw_model.templates.kernel_cost import KernelCost
from npulab.hw_model.templates.trust import Trust
from npulab.hw_model.templates.work import Tiling


@dataclass(frozen=True)
class Kernel:
    """One launch in a graph."""

    name: str  # its node's; inside a subgraph, a path such as "loop/body/add"
    op: str  # of a fused kernel, what it does
    kind: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]  # of what it reads
    cost: KernelCost  # of one run
    trust: Trust
    warm: tuple[float, ...] = ()  # the part of each read that L2 held
    runs: int = 1
    node: str = ""  # the node of the outermost graph that launches it

    @property
    def latency_us(self) -> float:
        return self.cost.latency_us * self.runs

    @property
    def tiling(self) -> Tiling:
        return self.cost.tiling

    @property
    def peak_bytes(self) -> dict[str, int]:
        return self.cost.peak_bytes

    @property
    def path_bytes(self) -> Mapping[str, int]:
        return self.cost.path_bytes

    @property
    def spelled_shapes(self) -> str:
        shapes = ["x".join(map(str, shape)) or "1" for shape in self.shapes]
        return "; ".join(shapes if len(shapes) < 5 else [*shapes[:3], f"{len(shapes) - 3} more"])

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("name", "op", "kind", "dtype", "shapes", "runs")}
        return own | self.cost.to_dict() | {"latency_us": self.latency_us, "trust": asdict(self.trust)}
