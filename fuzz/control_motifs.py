"""Branches and loops, whose bodies are grown from the other motifs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from npulab.fuzz.draw import Draw, rank_of, require, shape_of
from npulab.ir import Graph, Value

# Puts some motif behind a value of a body, and gives a result of the same type.
Grower: TypeAlias = Callable[[Draw, Value], Value]


def branch(d: Draw, x: Value, grow: Grower) -> Value:
    def body(name: str) -> Graph:
        inner = _nested(d, name)
        return inner.builder.build(grow(inner, inner.input(x.dtype, shape_of(x))))

    return d.op("If", _condition(d), x, then_branch=body("then"), else_branch=body("else"))


def loop(d: Draw, x: Value, grow: Grower) -> Value:
    inner = _nested(d, "round")
    inner.builder.input("index", "int64", ())
    going = inner.builder.op("Identity", inner.builder.input("going", "bool", ()))
    body = inner.builder.build(going, grow(inner, inner.input(x.dtype, shape_of(x))))
    trips = d.op("Size", x) if rank_of(x) == 1 and d.chance(0.5) else np.array(d.pick(1, 2, 3), np.int64)
    return d.op("Loop", trips, np.array(True), x, body=body)


def scan(d: Draw, x: Value, grow: Grower) -> Value:
    require(rank_of(x) > 0)
    inner = _nested(d, "slice")
    body = inner.builder.build(grow(inner, inner.input(x.dtype, shape_of(x)[1:])))
    return d.op("Scan", x, body=body, num_scan_inputs=1)


def _nested(d: Draw, name: str) -> Draw:
    inner = Draw(d.random.getrandbits(32), name)
    inner.is_symbolic = False
    return inner


def _condition(d: Draw) -> Value:
    """An input itself, one that must take a rare value, or a test of the data."""
    kind = d.pick("flag", "mode", "data")
    if kind == "flag":
        return d.builder.input(kind, "bool", ())
    if kind == "mode":
        return d.builder.add("Equal", [d.builder.input(kind, "int64", ()), d.pick(2, 8000, 16000)], {}).output
    first = d.builder.op("Cast", d.builder.inputs[0], to="float32")
    return d.builder.add("Greater", [d.builder.op("ReduceMax", first, keepdims=0), 0.5], {}).output


MOTIFS = (branch, branch, loop, scan)
