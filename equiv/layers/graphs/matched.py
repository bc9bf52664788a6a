"""The matches that stand so far."""

from __future__ import annotations

from collections.abc import Mapping

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.lookup import Found
from npulab.equiv.layers.graphs.reference import Handed
from npulab.ir import Graph
from npulab.ir.core import dtypes


class Matched:
    def __init__(self, candidate: Graph, ports: Mapping[str, str], handed: Handed) -> None:
        self._candidate, self._ports, self.handed = candidate, ports, handed
        self.found: dict[str, Found] = {}
        # The reference's name for each matched value, and for each input.
        self.names = {name: ports[name] for name in handed.feeds if name in ports}
        # The gaps that are more than rounding.
        self.suspects: dict[str, float] = {}

    def add(self, name: str, found: Found) -> None:
        self.found[name], self.names[name] = found, found.match.name
        if found.gap > self.rounding(name):
            self.suspects[name] = found.gap

    def without(self, names: set[str]) -> Matched:
        rest = Matched(self._candidate, self._ports, self.handed.without(names))
        for name, found in self.found.items():
            if name not in names:
                rest.add(name, found)
        return rest

    def rounding(self, name: str) -> float:
        """The largest gap that the value's own dtype explains."""
        dtype = self._candidate.values[name].dtype
        if dtype not in dtypes.REALS:
            return 0
        return max(tuning.ROUNDINGS * float(dtypes.info(dtype).eps) / 2, tuning.LEAST_GAP)
