"""Where the time of a prefill or of a decode step goes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npulab.hw_model import Chip, Kernel, VectorKernel
from npulab.hw_model.interval import interval_us
from npulab.hw_model.templates.trust import Trust
from npulab.support.table import Table

# Between two steps a server samples a token, updates its batch and launches a captured graph. No chip figure gives that
# time, and it differs from one server to the next, so it is taken to be right within a factor only.
HOST_US = 2000.0
_HOST_FACTOR = 3.0
_PARTS = {
    **dict.fromkeys(("matmul", "weight-only matmul"), "linear layers"),
    **dict.fromkeys(("grouped matmul", "weight-only grouped matmul", "routing"), "experts"),
    "collective": "collectives",
}


@dataclass(frozen=True, repr=False)
class Phase:
    """The mean of some forward passes, each with the host's time before it."""

    chip: Chip
    passes: Sequence[Sequence[Kernel]]
    host_us: float

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [kernel for each in self.passes for kernel in each]

    @property
    def device_us(self) -> float:
        return self._mean_us(self.kernels)

    @property
    def latency_us(self) -> float:
        return self.device_us + self.host_us

    @property
    def interval_us(self) -> tuple[float, float]:
        """A nominal 80%. The host and the device are taken to err independently."""
        return joined([(self.device_us, self._interval_us(self.kernels)), (self.host_us, self._host_interval_us)])

    @property
    def parts(self) -> Table:
        """A row for each kind of work, with the trust in most of its time."""
        rows = [self._part(name, kernels) for name, kernels in self._grouped(_part_of)]
        if self.host_us:
            rows.append(self._row("host", self.host_us, self._host_interval_us, "assumed", "host_us sets it"))
        return Table(rows)

    @property
    def table(self) -> Table:
        """A row for each kernel of a layer, slowest first, with its time in all layers."""
        return Table(
            {"name": name, "op": kernels[0].op, "runs": round(sum(k.runs for k in kernels) / len(self.passes))}
            | {"latency_us": (time := self._mean_us(kernels)), "percent": 100 * time / self.latency_us}
            | {"bound": kernels[-1].cost.bound, "trust": _main_trust(kernels).level}
            for name, kernels in self._grouped(lambda kernel: re.sub(r"\blayers\.\d+\.", "", kernel.name))
        )

    def to_dict(self) -> dict[str, Any]:
        times = {name: getattr(self, name) for name in ("latency_us", "interval_us", "device_us", "host_us")}
        return times | {"parts": self.parts, "kernels": self.table}

    def __repr__(self) -> str:
        return f"<Phase {self.device_us:,.0f} us on the device and {self.host_us:,.0f} us on the host>"

    @property
    def _host_interval_us(self) -> tuple[float, float]:
        return self.host_us / _HOST_FACTOR, self.host_us * _HOST_FACTOR

    def _mean_us(self, kernels: Sequence[Kernel]) -> float:
        return sum(kernel.latency_us for kernel in kernels) / len(self.passes)

    def _interval_us(self, kernels: Sequence[Kernel]) -> tuple[float, float]:
        low, high = interval_us(self.chip, kernels)
        return low / len(self.passes), high / len(self.passes)

    def _grouped(self, key: Callable[[Kernel], str]) -> list[tuple[str, list[Kernel]]]:
        groups = defaultdict(list)
        for kernel in self.kernels:
            groups[key(kernel)].append(kernel)
        return sorted(groups.items(), key=lambda group: -self._mean_us(group[1]))

    def _part(self, name: str, kernels: Sequence[Kernel]) -> dict[str, Any]:
        trust = _main_trust(kernels)
        return self._row(name, self._mean_us(kernels), self._interval_us(kernels), trust.level, trust.reason)

    def _row(self, part: str, time: float, interval: tuple[float, float], trust: str, reason: str) -> dict[str, Any]:
        times = {"latency_us": time, "low_us": interval[0], "high_us": interval[1]}
        return {"part": part, **times, "percent": 100 * time / self.latency_us, "trust": trust, "trust_reason": reason}


def joined(times: Sequence[tuple[float, tuple[float, float]]]) -> tuple[float, float]:
    """The interval of a sum of independent times, each of which comes with its own."""
    total = sum(time for time, _ in times)
    below = math.hypot(*(time - low for time, (low, _) in times))
    return total - below, total + math.hypot(*(high - time for time, (_, high) in times))


def _part_of(kernel: Kernel) -> str:
    if isinstance(kernel.cost.work, VectorKernel):
        return "vector ops"
    return "logits" if kernel.kind == "matmul" and "lm_head" in kernel.name else _PARTS.get(kernel.kind, kernel.kind)


def _main_trust(kernels: Sequence[Kernel]) -> Trust:
    times: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        times[kernel.trust.level] += kernel.latency_us
    return max(kernels, key=lambda kernel: (times[kernel.trust.level], kernel.latency_us)).trust
