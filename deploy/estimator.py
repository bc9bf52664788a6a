"""Prices a graph as it is written, or as the vendor's compiler would leave it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from npulab import hw_model
from npulab.hw_model import ChipLike, Estimate, Table, load_chip
from npulab.hw_model.estimator import precision_dtype, resident_values
from npulab.ir import Graph, Shapes, Value
from npulab.ir.analysis.weights import without_weights
from npulab.ir.core.dtypes import FLOAT32


def estimate(
    graph: Graph,
    chip: ChipLike = "910b2",
    shapes: Shapes | None = None,
    l2_resident: Iterable[str] = (),
    *,
    precision: Any = None,
    tilings: Mapping[str, Any] | None = None,
    compiled: bool = False,
) -> Estimate:
    """The latency and buffer use of a graph: as it stands, or with `compiled` after folding, fusion and layouts.

    `l2_resident` names the inputs and constants that L2 holds at the start. `precision="float16"` prices every float32
    tensor as that type. `tilings` gives kernels, by name, a tiling in place of the best one. A graph below the graph
    level has been through a compiler already, and is priced as it stands.
    """
    if not compiled or not isinstance(graph, Graph) or graph.level != "graph":
        return hw_model.estimate(graph, chip, shapes, l2_resident, precision=precision, tilings=tilings)
    from npulab.deploy.compiler.pipeline import Compiler  # late, since pricing a graph as written needs no pass

    chip = load_chip(chip)
    compiler = Compiler(chip, precision=FLOAT32 if precision is None else precision_dtype(precision))
    resident = {value.name for value in resident_values(graph, l2_resident)}
    for stage in compiler.stages(without_weights(graph), shapes):
        resident = {heir for name in resident for heir in _heirs(graph.values[name], graph, stage)}
        graph = stage
    fixed = {value.name: value.type.static_shape for value in graph.inputs}
    cost = hw_model.estimate(graph, chip, fixed, sorted(resident), precision=precision, tilings=tilings)
    return replace(cost, compiled=True)


def _heirs(value: Value, before: Graph, after: Graph) -> list[str]:
    """What a step left of a value: itself, or the new weights that it went into."""
    if value.name in after.values or not value.is_constant:
        return [value.name] * (value.name in after.values)
    kept = {node.name: node for node in after.nodes}
    readers, pending = [], list(before.consumers[value.name])
    while pending:
        if (node := pending.pop()).name in kept:
            readers.append(kept[node.name])
        else:
            pending += [reader for result in node.outputs for reader in before.consumers[result.name]]
    readers += [
        after.producers[v.name]
        for node in readers
        for v in node.operands
        if v.name not in before.values and not v.is_constant
    ]
    new = (v for node in readers for v in node.operands if v.is_constant and v.name not in before.constants)
    return [each.name for each in new if (each.type.origin or each.type).size <= value.type.size]


def sweep(
    subject: Graph | str, shapes: Iterable[Any] | None = None, *, compiled: bool = False, **options: Any
) -> Table:
    """`npulab.hw_model.sweep`, which with `compiled` prices each case as the vendor's compiler would leave it."""
    return hw_model.sweep(subject, shapes, estimator=partial(estimate, compiled=compiled), **options)
