"""The samples with other tokens in place of theirs.

A language model's activations leap a hundredfold on a few tokens, which no headroom covers and which a few sentences or
random ids are likely to lack. Those tokens tend to be special ones, at either end of the vocabulary, or to have an
embedding that stands out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from npulab.equiv.inputs.probes import Domain
from npulab.ir import Array, DType, Graph, Trait, Value, has_trait
from npulab.ir.core.dtypes import FLOAT32, INTEGERS, info
from npulab.passes.graph.matching import is_dequantizer
from npulab.passes.precision import tuning
from npulab.passes.precision.dataflow import capture_count


def with_other_tokens(
    graph: Graph, samples: Sequence[Mapping[str, Array]], domains: Mapping[str, Domain]
) -> list[dict[str, Array]]:
    """There are none where no input picks the rows of a table."""
    lookups = _lookups(graph, {value.name: value for value in graph.inputs})
    # Of several tables, the shortest bounds the tokens.
    tables = dict(sorted(lookups, key=lambda each: -len(each[1])))
    sample = max(samples, key=lambda each: sum(each[value.name].size for value in tables))
    orders = {v.name: _oddest_first(table, v.dtype, domains.get(v.name, Domain())) for v, table in tables.items()}
    orders = {name: rows for name, rows in orders.items() if rows.size and sample[name].size}
    runs = max((math.ceil(rows.size / sample[name].size) for name, rows in orders.items()), default=0)

    def tokens(name: str, run: int) -> Array:
        own = sample[name]
        return orders[name].take(run * own.size + np.arange(own.size), mode="wrap").reshape(own.shape).astype(own.dtype)

    return [{**sample, **{name: tokens(name, run) for name in orders}} for run in range(min(runs, tuning.TOKEN_RUNS))]


def _lookups(graph: Graph, sources: dict[str, Value]) -> Iterator[tuple[Value, Array]]:
    """Each integer input that picks rows, with its table. `sources` has the input or constant behind a value."""
    for node in graph.nodes:
        read = [sources.get(value.name, value if value.is_constant else None) for value in node.operands]
        if node.op == "Gather" and node.attrs["axis"] == 0 and (table := read[0]) and (ids := read[1]):
            is_embedding = table.data is not None and table.rank == 2 and table.data.size
            if is_embedding and ids.dtype in INTEGERS and not ids.is_constant:
                yield ids, np.asarray(table.data)
        elif (node.op == "Cast" or has_trait(node, Trait.VIEW) or is_dequantizer(node)) and read[0]:
            sources[node.output.name] = read[0]
        elif node.decomposition or has_trait(node, Trait.CONTROL):
            handed = read if node.decomposition else read[len(read) - capture_count(node) :]
            for body in node.subgraphs.values():
                pairs = zip(reversed(body.inputs), reversed(handed))
                yield from _lookups(body, {inner.name: outer for inner, outer in pairs if outer})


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
