"""Finds out whether a dump's floats are 16-bit results that a tool stored as float32."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.noise.band import some_of
from npulab.equiv.layers.noise.observed import Observed
from npulab.equiv.layers.noise.simulation import Simulation
from npulab.ir import Array, DType, Graph
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError


def widened_from(graph: Graph, dumped: Observed) -> tuple[DType, list[str]] | None:
    """The narrow dtype, and the tensors that fit it. That is believed of a dump, and never of a few tensors in it."""
    fitting: dict[DType, list[str]] = {dtypes.BFLOAT16: [], dtypes.FLOAT16: []}
    telling = set()
    for name in dumped.results:
        if name in graph.producers and dumped.dtypes[name] in (dtypes.FLOAT32, dtypes.FLOAT64):
            array = dumped.read(name)
            some = some_of(array)
            if np.unique(some[some % 1 > 0]).size >= tuning.TELLING_FRACTIONS:
                telling.add(name)
            for dtype, names in fitting.items():
                names += [name] * _fits(array, dtype)
    for dtype, names in fitting.items():
        votes, against = telling.intersection(names), telling.difference(names)
        if len(votes) > len(against) and _were_rounded(graph, dumped, votes, dtype, len(against) + 1):
            return dtype, names
    return None


def _were_rounded(graph: Graph, dumped: Observed, names: Collection[str], dtype: DType, least: int) -> bool:
    """Whether so many would not fit by themselves, as what is dequantized by a power of two does."""
    simulation = Simulation(graph, dumped, {})
    for name in simulation.names:
        if name in names and not simulation.obstacle(name):
            with suppress(ExecutionError, LimitError):
                least -= not _fits(simulation.recompute(name).exact.astype(dumped.dtypes[name]), dtype)
        if not least:
            return True
    return False


def _fits(array: Array, dtype: DType) -> bool:
    return all(np.array_equal(part.astype(dtype).astype(part.dtype), part, True) for part in (array.flat[:64], array))
