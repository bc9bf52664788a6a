"""Gives two graphs the same made-up weights, so that they can be run."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.settings import Ranges
from npulab.equiv.inputs.sizes import Sizes
from npulab.equiv.verdict import Location
from npulab.equiv.weightless.draws import DRAW
from npulab.equiv.weightless.factors import FACTOR, factored, weight_count
from npulab.equiv.weightless.sources import everywhere
from npulab.ir import Array, Graph, Value, dims
from npulab.ir.analysis.weights import lacking_data
from npulab.ir.core import dtypes
from npulab.ir.core.marks import DEFAULTS
from npulab.support.errors import LimitError


@dataclass(frozen=True)
class Filled:
    before: Graph
    after: Graph
    # Of the weights that became inputs.
    ranges: Ranges


def filled(before: Graph, after: Graph, seed: int, probed: bool = False) -> Filled:
    """With `probed`, small weights become inputs that have the made-up numbers as their defaults, so that trials also
    give them zeros, ties and thresholds. Both graphs must then know them by one name.
    Raises LimitError where they do not fit.
    """
    graphs = factored(before, after)
    if (count := weight_count(graphs)) > tuning.MOST_WEIGHTS:
        largest = max((value for graph in graphs for value in lacking_data(graph)), key=lambda value: value.type.size)
        raise LimitError(f"{count:,} numbers would have to be made up, {largest.type.size:,} for {largest.name!r}")
    weights = {value.identity: value for graph in graphs[::-1] for value in lacking_data(graph)}
    arrays = {identity: _drawn(weight, seed) for identity, weight in weights.items()}
    bodies = (body for graph in graphs for node in graph.nodes for body in node.subgraphs.values())
    inner = {value.identity for body in bodies for value in lacking_data(body)}
    free = {
        identity: Value(weight.name, weight.type)
        for identity, weight in sorted(weights.items())
        if probed and identity not in inner and _is_probed(weight)
    }

    def given(value: Value) -> Value:
        return (
            (free.get(value.identity) or Value(value.name, value.type, arrays[value.identity]))
            if value.identity
            else value
        )

    def complete(graph: Graph) -> Graph:
        defaults = {**graph.defaults, **{value.name: arrays[identity] for identity, value in free.items()}}
        inputs, marks = (
            (*graph.inputs, *free.values()),
            {**graph.marks, DEFAULTS: defaults} if defaults else graph.marks,
        )
        return replace(everywhere(graph, given), inputs=inputs, marks=marks)

    reaches = {
        value.name: weights[key].marks[DRAW].reach for key, value in free.items() if value.dtype in dtypes.FLOATS
    }
    return Filled(complete(graphs[0]), complete(graphs[1]), reaches)


def _drawn(weight: Value, seed: int) -> Array:
    rng = np.random.default_rng([seed, zlib.crc32(str(weight.identity).encode())])
    array: Array = weight.marks[DRAW].array(weight.type, rng)
    return array


def _is_probed(weight: Value) -> bool:
    is_table = weight.marks[DRAW].kind in ("table", "indices")
    return (
        weight.type.size <= (tuning.PROBED_TABLE if is_table else tuning.PROBED_MATRIX) and FACTOR not in weight.marks
    )


def largest_tensor(graph: Graph, sizes: Sizes) -> int:
    """In elements, of those that are computed from the inputs. A size that is still open counts as 1."""
    fed = {value.name for value in graph.inputs}
    for node in graph.nodes:
        if any(value.name in fed for value in node.operands):
            fed.update(value.name for value in node.outputs)
    shapes = {graph.values[name].shape or () for name in fed}
    fixed = ([dims.substitute(size, sizes) for size in shape] for shape in shapes)
    return max((math.prod(size for size in shape if isinstance(size, int)) for shape in fixed), default=0)


def unfactored(location: Location | None, graphs: Filled) -> Location | None:
    """A place among the nodes that stand in for one with a factored weight is that node."""

    def source(name: str | None, *searched: Graph) -> tuple[str, str] | None:
        origin = next((node.origin for graph in searched for node in graph.nodes if node.name == name), None)
        return origin[:2] if origin and not origin.inner else None

    if location and (found := source(location.before_node, graphs.before)):
        location = replace(location, before_node=found[0], before_op=found[1])
    if location and (found := source(location.node, graphs.after, graphs.before)):
        location = replace(location, node=found[0], op=found[1], value="")
    return location
