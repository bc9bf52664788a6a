"""The samples with other tokens in place of theirs.

A language model's activations leap a hundredfold on a few tokens, which no headroom covers and which a few sentences or
random ids are likely to lack. Those tokens tend to be special ones, at either end of the vocabulary, or to have an
embedding that stands out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from npulab.equiv.inputs.probes import Domain
from npulab.ir import Array, DType, Graph, Node, Trait, Value
from npulab.ir.core.dtypes import FLOAT32, INTEGERS, info
from npulab.ir.core.rule_table import RuleTable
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


# For each value, the input or the constant that it is a form of.
_Sources = dict[str, Value]
_Lookups = Iterable[tuple[Value, Array]]
# Given the source of each operand, the lookups that a node makes. A rule may add to the sources.
_RULES: RuleTable[Callable[[Node, list[Value | None], _Sources], _Lookups]] = RuleTable()


def _lookups(graph: Graph, sources: _Sources) -> _Lookups:
    """Each integer input that picks rows, with its table."""
    for node in graph.nodes:
        if rule := _RULES.get(node):
            yield from rule(node, [sources.get(v.name, v if v.is_constant else None) for v in node.operands], sources)


@_RULES.of("Gather")
def _picks(node: Node, read: list[Value | None], sources: _Sources) -> _Lookups:
    table, ids = read
    if table and ids and node.attrs["axis"] == 0 and ids.dtype in INTEGERS and not ids.is_constant:
        yield from [(ids, table.data)] if table.data is not None and table.rank == 2 and table.data.size else ()


@_RULES.of("Cast", "DequantizeLinear", "com.microsoft.DequantizeLinear", Trait.VIEW)
def _hands_on(node: Node, read: list[Value | None], sources: _Sources) -> _Lookups:
    sources.update({node.output.name: read[0]} if read[0] else {})
    return ()


@_RULES.of("Add", "Sub", "Clip", "Min", "Max")
def _shifts_or_bounds(node: Node, read: list[Value | None], sources: _Sources) -> _Lookups:
    """Ids are still ids after an offset or a guard."""
    is_ids = read[0] and not read[0].is_constant and read[0].dtype in INTEGERS
    return _hands_on(node, read, sources) if is_ids else ()


@_RULES.of(Trait.DECOMPOSED, Trait.CONTROL)
def _holds(node: Node, read: list[Value | None], sources: _Sources) -> _Lookups:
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
