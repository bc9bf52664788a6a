"""Finds out whether a dump's floats are 16-bit results that a tool stored as float32."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.dumps.device import Device
from npulab.equiv.layers.dumps.tensors import Dumped
from npulab.ir import Array, DType, Graph
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError, LimitError


def widened_from(graph: Graph, dumped: Dumped) -> tuple[DType, list[str]] | None:
    """The narrow dtype, and the tensors that fit it. That is believed of a dump, and never of a few tensors in it."""
    fitting: dict[DType, list[str]] = {dtypes.BFLOAT16: [], dtypes.FLOAT16: []}
    telling = set()
    for name in dumped:
        if name in graph.producers and dumped.dtypes[name] in (dtypes.FLOAT32, dtypes.FLOAT64):
            array = dumped.stored(name)
            some = array.flat[:: max(array.size // 1021, 1)]
            if np.unique(some[some % 1 > 0]).size >= tuning.TELLING_FRACTIONS:
                telling.add(name)
            for dtype, names in fitting.items():
                names += [name] * _fits(array, dtype)
    for dtype, names in fitting.items():
        votes, against = telling.intersection(names), telling.difference(names)
        if len(votes) > len(against) and _were_rounded(graph, dumped, votes, dtype, len(against) + 1):
            return dtype, names
    return None


def _were_rounded(graph: Graph, dumped: Dumped, names: Collection[str], dtype: DType, least: int) -> bool:
    """Whether so many would not fit by themselves, as what is dequantized by a power of two does."""
    device = Device(graph, dumped)
    for name in device.plan.turns:
        if name in names and not device.lack(device.layer(name)):
            with suppress(ExecutionError, LimitError):
                least -= not _fits(device.expected(name).astype(dumped.dtypes[name]), dtype)
        if not least:
            return True
    return False


def _fits(array: Array, dtype: DType) -> bool:
    return all(np.array_equal(part.astype(dtype).astype(part.dtype), part, True) for part in (array.flat[:64], array))
