"""Random valid graphs, grown from the motifs that optimizers match."""

from __future__ import annotations

import random
from dataclasses import replace
from functools import partial
from typing import Any

from npulab.fuzz import arithmetic_motifs, control_motifs, layer_motifs, movement_motifs
from npulab.fuzz.draw import FLOATS, INTEGERS, SYMBOLS, Draw, Motif, require, shape_of
from npulab.ir import Graph, Value
from npulab.ir.core.marks import OPSET
from npulab.ir.dims import product, substitute
from npulab.support.errors import ShapeError

MOTIFS = (*arithmetic_motifs.MOTIFS, *movement_motifs.MOTIFS, *layer_motifs.MOTIFS)
# From 18 on, axes are operands; 20 brings Gelu, and 23 RMSNormalization.
_OPSETS = (13, 17, 18, 18, 20, 23)
_WITH_CONTROL_FLOW = 0.15
_TRIES_A_BODY = 20
_MOST_RANK = 5
_MOST_ELEMENTS = 600
# A graph is valid at least where every symbol has this size or more.
LEAST_SIZE = 3


def random_graph(seed: int = 0, case: int = 0) -> Graph:
    """A small graph of standard ONNX ops. It is case number `case` of a campaign with this seed."""
    d = Draw(f"{seed}/{case}", f"seed{seed}_case{case}")
    rank = d.pick(0, *[1] * 2, *[2] * 7, *[3] * 5, *[4] * 2)
    last = d.input(d.usually(d.pick(*FLOATS), *INTEGERS), [d.size() for _ in range(rank)])
    ends: list[Value] = []
    wanted = d.pick(1, 2, 2, 3, 3, 4)
    while len(ends) < wanted:
        motif = d.pick(*MOTIFS)
        # The same motif twice makes the chains that get merged.
        for _ in range(d.usually(1, 2)):
            if grown := _grow(d, motif, d.usually(last, *filter(_is_usable, d.values))):
                ends.append(last := grown)
    if random.Random(f"{seed}/{case}/control").random() < _WITH_CONTROL_FLOW:
        holder = partial(d.pick(*control_motifs.MOTIFS), grow=_grow_alike)
        # onnxruntime drops a Cast that changes nothing even where a body reads it, and then cannot run the graph.
        is_cast = any(node.op == "Cast" and last in node.outputs for node in d.builder.nodes)
        if not is_cast and (grown := _grow(d, holder, last)):
            ends.append(last := _grow(d, d.pick(*MOTIFS), grown) or grown)
    read = {value.name for node in d.builder.nodes for value in node.operands}
    outputs = [value for value in ends if value is last or (value.name not in read and d.chance(0.9))]
    # A value inside a motif that is wanted outside too must survive the motif's fusion.
    inner = [value for node in d.builder.nodes for value in node.outputs if _is_usable(value)]
    outputs += [d.pick(*inner)] if d.chance(0.25) else []
    graph = d.builder.build(*{value.name: value for value in outputs}.values())
    return replace(graph, marks={OPSET: d.pick(*_OPSETS)})


def _grow_alike(d: Draw, start: Value) -> Value:
    """For a body: a motif that needs no further input, and keeps the type."""
    inputs = len(d.builder.inputs)

    def alike(d: Draw, start: Value) -> Value:
        result = d.pick(*MOTIFS)(d, start)
        require(result.type == start.type and len(d.builder.inputs) == inputs)
        return result

    return next(filter(None, (_grow(d, alike, start) for _ in range(_TRIES_A_BODY))), None) or d.op("Identity", start)


def _grow(d: Draw, motif: Motif, start: Value) -> Value | None:
    """The motif's result; or None, with the graph as it was, where it does not fit."""
    lists: tuple[list[Any], ...] = d.builder.nodes, d.builder.inputs, d.values
    lengths = [len(each) for each in lists]
    try:
        result = motif(d, start)
        require(result is not start and all(map(_is_usable, d.values[lengths[2] :])))
    except ShapeError:
        for dropped in d.builder.inputs[lengths[1] :]:
            d.builder.value_names.taken.remove(dropped.name)
        for each, length in zip(lists, lengths):
            del each[length:]
        return None
    return result


def _is_usable(value: Value) -> bool:
    if value.shape is None or None in value.shape or len(value.shape) > _MOST_RANK:
        return False
    count = substitute(product(shape_of(value)), dict.fromkeys(SYMBOLS, LEAST_SIZE))
    return isinstance(count, int) and 0 < count <= _MOST_ELEMENTS
