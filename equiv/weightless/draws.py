"""How each weight is made up. What reads it says what size it has in a trained model, and what it must not be."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.weightless.sources import everywhere
from npulab.ir import Array, Graph, Node, TensorType, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable

DRAW = "draw"  # the mark that a weight has its Draw under
SUMS = ("Add", "Sub", "Sum")  # the ops for which a weight is a bias
_BIAS = 0.1
_STRICTEST = ("positive", "matrix", "table", "signed", "indices")


@dataclass(frozen=True)
class Draw:
    """What `size` means follows from the kind.

    A matrix, or a table that no product reads, is normal with that deviation. Other floats lie within half of it, with
    either sign or positive. Codes go up to it, and indices stay below it. A selection has two ±1 in each row.
    """

    kind: Literal["matrix", "table", "signed", "positive", "codes", "indices", "selection"]
    size: float = 1.0
    outliers: tuple[float, ...] = ()  # each stands once in every row

    def array(self, tensor: TensorType, rng: np.random.Generator) -> Array:
        shape = tensor.static_shape
        numbers: Any
        if self.kind in ("matrix", "table"):
            numbers = rng.standard_normal(shape, np.float32) * np.float32(self.size)
        elif self.kind in ("signed", "positive"):
            numbers = (rng.random(shape, np.float32) + 0.5) * np.float32(self.size)
            numbers = numbers * rng.choice(np.array([-1, 1], np.int8), shape) if self.kind == "signed" else numbers
        elif self.kind == "codes":
            least = max(-self.size, dtypes.info(tensor.dtype).min)
            numbers = rng.integers(int(least), int(self.size), shape, np.int16, endpoint=True)
        elif self.kind == "indices":
            numbers = rng.integers(0, int(self.size), shape)
        else:
            places, signs = rng.integers(0, shape[-1], (2, *shape[:-1], 1)), rng.choice([-1, 1], (2, *shape[:-1], 1))
            numbers = sum((np.arange(shape[-1]) == place) * sign.astype(np.int8) for place, sign in zip(places, signs))
        for outlier in self.outliers if tensor.size else ():
            numbers = np.array(numbers, ndmin=1)
            np.put_along_axis(numbers, rng.integers(0, numbers.shape[-1], (*numbers.shape[:-1], 1)), outlier, -1)
        return dtypes.frozen_copy(np.reshape(numbers, shape).astype(tensor.dtype, copy=False))

    @property
    def reach(self) -> tuple[float, float]:
        """The range within which a float is probed."""
        ends = (-tuning.WEIGHT_REACH, tuning.WEIGHT_REACH, *self.outliers)
        if self.kind == "positive":
            ends = (self.size / tuning.WEIGHT_REACH, self.size * tuning.WEIGHT_REACH, *self.outliers)
        return min(ends), max(ends)


def with_draws(before: Graph, after: Graph) -> tuple[Graph, Graph]:
    """Each weight of both graphs marked with the draw that its readers in the first one ask for."""
    asked: dict[str | None, list[Draw]] = {}
    for graph in (before, *(body for node in before.walk() for body in node.subgraphs.values())):
        for weight in (value for value in graph.constants.values() if value.identity):
            asked.setdefault(weight.identity, []).extend(_asked_of(weight, graph))

    def marked(value: Value) -> Value:
        return replace(value, marks={DRAW: _chosen(value, asked.get(value.identity, []))}) if value.identity else value

    return everywhere(before, marked), everywhere(after, marked)


def scaled(graph: Graph, weights: Collection[str], gain: float) -> Graph:
    """With the floats among these weights made up so many times as large."""

    def marked(value: Value) -> Value:
        if value.identity not in weights or value.dtype not in dtypes.FLOATS:
            return value
        return replace(value, marks={DRAW: replace(value.marks[DRAW], size=value.marks[DRAW].size * gain)})

    return everywhere(graph, marked)


def _chosen(weight: Value, asked: list[Draw]) -> Draw:
    """Of several readers the strictest counts."""
    if weight.dtype in dtypes.FLOATS:
        shape = weight.type.origin_shape or ()
        tables = [Draw("table", _per(shape[-1]))] if sum(size != 1 for size in shape) > 1 else []
        last = Draw("signed" if float(dtypes.info(weight.dtype).min) < 0 else "positive")
        return min((*asked, *tables, last), key=lambda draw: _STRICTEST.index(draw.kind))
    if indices := [draw.size for draw in asked if draw.kind == "indices"]:
        return Draw("indices", min(indices))
    return (
        Draw("codes", _largest(weight)) if weight.dtype != bool and weight.dtype.itemsize == 1 else Draw("indices", 2)
    )


def _asked_of(value: Value, graph: Graph) -> Iterator[Draw]:
    """Of a weight, and of what is made of it by copying, or by arithmetic with other constants."""
    for node in dict.fromkeys(graph.consumers[value.name]):
        place = [each and each.name for each in node.inputs].index(value.name)
        rule = DRAWS.get(node)
        if draw := rule and rule(node, place, graph):
            yield draw
        is_copied = has_trait(node, Trait.MOVEMENT | Trait.VIEW) and (place == 0 or node.op == "Concat")
        others = (each for each in node.operands if each.name != value.name)
        if is_copied or (has_trait(node, Trait.ELEMENTWISE) and all(each.is_constant for each in others)):
            for result in node.outputs:
                yield from _asked_of(result, graph)


def _per(count: object) -> float:
    """The size of each term at which a sum of so many is about 1."""
    return 1 / math.sqrt(max(count, 1)) if isinstance(count, int) else _BIAS


def _largest(codes: Value) -> int:
    return min(int(dtypes.info(codes.dtype).max), 255)


def _shape(value: Value) -> tuple[object, ...]:
    return value.type.origin_shape or (None,)


# A rule gives the draw for an operand of a node, by its place.
DRAWS: RuleTable[Callable[[Node, int, Graph], Draw | None]] = RuleTable()


@DRAWS.of(Trait.MATMUL, Trait.CONVOLUTION)
def _of_layer(node: Node, place: int, graph: Graph) -> Draw | None:
    if place > 1:
        return Draw("signed", _BIAS)
    shape = _shape(node.operands[place])
    if has_trait(node, Trait.CONVOLUTION):
        return Draw("matrix", math.prod(map(_per, shape[1:]))) if place else None
    is_last = len(shape) == 1 or bool(node.attrs.get("transB" if place else "transA")) == bool(place)
    return Draw("matrix", _per(shape[-1 if is_last else -2]))


@DRAWS.of(*SUMS)
def _of_sum(node: Node, place: int, graph: Graph) -> Draw:
    return Draw("signed", _BIAS)


@DRAWS.of(Trait.NORMALIZATION, "BatchNormalization")
def _of_norm(node: Node, place: int, graph: Graph) -> Draw | None:
    return {2: Draw("signed", _BIAS), 3: Draw("signed", _BIAS), 4: Draw("positive")}.get(place)


@DRAWS.of("Sqrt", "Log", "Pow")
def _of_root(node: Node, place: int, graph: Graph) -> Draw | None:
    return None if place else Draw("positive")


@DRAWS.of("Gather", "GatherElements")
def _of_lookup(node: Node, place: int, graph: Graph) -> Draw | None:
    size = node.operands[0].shape and node.operands[0].shape[node.attrs["axis"]]
    return Draw("indices", size) if place and isinstance(size, int) and size else None


@DRAWS.of("QuantizeLinear", "DequantizeLinear")
def _of_quantizer(node: Node, place: int, graph: Graph) -> Draw | None:
    codes = node.output if node.op == "QuantizeLinear" else node.operands[0]
    if place != 1 or codes.dtype not in dtypes.INTEGERS:
        return Draw("positive") if place == 1 else None
    span = _per(max(codes.type.static_shape, default=1)) if codes.is_constant else tuning.WEIGHT_REACH
    return Draw("positive", span / _largest(codes))


@DRAWS.of("Mul")
def _of_factor(node: Node, place: int, graph: Graph) -> Draw | None:
    """A scale behind a product of integers takes the size of the weight's codes out again."""
    cast = graph.producers.get(node.operands[1 - place].name)
    product = graph.producers.get(cast.operands[0].name) if cast and cast.op == "Cast" else None
    if not product or product.op != "MatMulInteger":
        return None
    return Draw("positive", _per(_shape(product.operands[0])[-1]) / _largest(product.operands[1]))
