"""The sites to narrow, for each price of error.

Latency is a sum over nodes, plus a Cast wherever a value's maker and a reader differ. The square of the error is a sum
of terms that each count once any of a few sites is narrow. So latency plus a price times that is least at a minimum
cut.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator

import numpy as np

from npulab.ir import Node
from npulab.ir.analysis.products import is_product
from npulab.ir.core import dtypes
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import Dataflow, Site
from npulab.passes.precision.ranking.prices import Prices
from npulab.passes.precision.ranking.sensitivity import Errors

_NARROW, _WIDE = "narrow", "wide"
# SciPy's flows are 32-bit integers. All that leaves the source comes to the first, so no cut takes the second.
_TOTAL, _UNCUT = 2**28, 2**29

Edges = list[tuple[Hashable, Hashable, float]]


class Choice:
    """`free` are the sites that may be narrowed."""

    def __init__(self, flow: Dataflow, free: Collection[Site], prices: Prices) -> None:
        self._flow, self._prices = flow, prices
        self.keeping = {site: self._price_of_keeping(site) for site in free}
        self._edges: Edges = [(_NARROW, site, price) for site, price in self.keeping.items()]
        # The Casts of the graph's own inputs and outputs are left out, or a small model would not convert at all.
        for value, maker in flow.makers.items():
            readers = [self._vertex(reader) for reader in flow.readers.get(value, ())]
            readers += [_WIDE] * (value in flow.needed_wide)
            if readers:
                made = self._vertex(maker) if value in flow.gives.get(maker, ()) else _WIDE
                down, up = (value, _NARROW), (value, _WIDE)
                self._edges += [(down, made, prices.casts[value]), *((each, down, np.inf) for each in readers)]
                self._edges += [(made, up, prices.casts[value]), *((up, each, np.inf) for each in readers)]

    def fastest(self) -> frozenset[Site]:
        return self._cut([])

    def ever_wider(self, errors: Errors) -> Iterator[tuple[float, frozenset[Site]]]:
        """Each price of the squared error at which fewer sites are narrow, with those sites."""
        unseen = (tuning.UNSEEN_ERROR * float(dtypes.info(self._flow.dtype).eps)) ** 2
        terms = [(sites & self.keeping.keys(), square) for sites, square in errors.items() if square]
        terms += [(frozenset([site]), unseen) for site in self.keeping]
        links: Edges = [(site, number, np.inf) for number, (sites, _) in enumerate(terms) for site in sites]
        price, last = min(self.keeping.values()) / sum(square for _, square in terms), self.fastest()
        while last:
            narrow = self._cut([*links, *((number, _WIDE, price * square) for number, (_, square) in enumerate(terms))])
            if narrow != last:
                yield price, (last := narrow)
            price *= tuning.PRICE_STEP

    def _price_of_keeping(self, site: Site) -> float:
        prices = self._prices
        if not isinstance(site, Node):
            return prices.casts[site]  # about the time that its other half takes to load
        price = prices.savings[site] + tuning.KEEPING_SHARE * prices.least_cast
        if is_product(site):  # it is kept for its numbers, and never to spare the Casts around it
            ports = (*self._flow.reads[site], *self._flow.gives[site])
            price += sum(prices.casts[value] for value in ports if not value.is_constant)
        return price

    def _vertex(self, site: Site) -> Hashable:
        return site if site in self.keeping else _WIDE

    def _cut(self, more: Edges) -> frozenset[Site]:
        if not self.keeping:
            return frozenset()
        from scipy.sparse import csgraph, csr_array  # slow to import, and only a conversion needs it

        numbers: dict[Hashable, int] = {_NARROW: 0, _WIDE: 1}
        edges = [edge for edge in (*self._edges, *more) if edge[0] is not edge[1]]
        tails, heads = ([numbers.setdefault(edge[end], len(numbers)) for edge in edges] for end in (0, 1))
        scaled = np.array([price for *_, price in edges]) * (_TOTAL / sum(self.keeping.values()))
        network = csr_array((np.ceil(scaled), (tails, heads)), shape=(len(numbers),) * 2)
        network.data = np.minimum(network.data, _UNCUT).astype(np.int32)
        spare = network - csgraph.maximum_flow(network, 0, 1).flow
        reached = set(csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False).tolist())
        return frozenset(site for site in self.keeping if numbers[site] in reached)
