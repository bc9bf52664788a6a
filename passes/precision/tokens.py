"""The samples with other tokens in place of theirs.

A language model's activations leap a hundredfold on a few tokens, which no headroom covers and which a few sentences or
random ids are likely to lack. Those tokens tend to be special ones, at either end of the vocabulary, or to have an
embedding that stands out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from npulab.equiv.inputs.aims import find_aims
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Side, Terms
from npulab.ir import Array, DType, Graph, Value
from npulab.ir.core.dtypes import FLOAT32, INTEGERS, info
from npulab.passes.precision import tuning


def with_other_tokens(
    graph: Graph, samples: Sequence[Mapping[str, Array]], domains: Mapping[str, Domain]
) -> list[dict[str, Array]]:
    """There are none where no input picks the rows of a table. Call it inside `running()`."""
    orders = {
        value.name: _oddest_first(table, value.dtype, domains.get(value.name, Domain()))
        for value, table in _tables(graph)
    }
    sample = max(samples, key=lambda each: sum(each[name].size for name in orders if name in each))
    orders = {name: rows for name, rows in orders.items() if rows.size and name in sample and sample[name].size}
    runs = max((math.ceil(rows.size / sample[name].size) for name, rows in orders.items()), default=0)

    def tokens(name: str, run: int) -> Array:
        own = sample[name]
        return orders[name].take(run * own.size + np.arange(own.size), mode="wrap").reshape(own.shape).astype(own.dtype)

    return [{**sample, **{name: tokens(name, run) for name in orders}} for run in range(min(runs, tuning.TOKEN_RUNS))]


def _tables(graph: Graph) -> Iterator[tuple[Value, Array]]:
    """Each integer input that picks rows, and the shortest table that it picks them from."""
    side = Side(graph, Terms())
    aims = find_aims(Pair(side.outputs, side.outputs))
    for value in graph.inputs:
        aim = aims.get(side.terms[value.name])
        if aim and value.dtype in INTEGERS and not aim.shapes:
            tables = [table.data for table, axis, _ in aim.indexes if axis == 0 and table.data is not None]
            if tables := [table for table in tables if table.ndim == 2 and table.size]:
                yield value, min(tables, key=len)


def _oddest_first(table: Array, dtype: DType, domain: Domain) -> Array:
    """In turns: the first rows, the last, the shortest, the longest, and those with the tallest spike."""
    rows = np.arange(min(len(table), int(info(dtype).max) + 1))
    rows = rows[(domain.low <= rows) & (rows <= domain.high)]
    table = table.astype(FLOAT32, copy=False)
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", table, table))
        spikes = np.maximum(table.max(axis=1), -table.min(axis=1)) / lengths
    keys = rows, -rows, lengths[rows], -lengths[rows], -spikes[rows]
    turns = np.stack([rows[np.argsort(key, kind="stable")] for key in keys], axis=1)[: tuning.TOKENS].ravel()
    return np.array(list(dict.fromkeys(turns.tolist()))[: tuning.TOKENS], np.int64)
