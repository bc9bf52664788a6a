"""In which dtype a device computes each node, and which numbers it has no need to round."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.masks import masks_begin
from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.core.types import MAX_CARRIED
from npulab.ir.ops.control import static_operands
from npulab.support.errors import InputError

# The ops that compare, pick or negate numbers, and so have nothing to round.
PICKS: RuleTable[bool] = RuleTable()
PICKS.of("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin", "TopK", "Hardmax")(True)
PICKS.of("Floor", "Ceil", "Round", "Sign", "NonZero", "Cast", "Neg", "Abs", "Relu", "ThresholdedRelu", "Clip")(True)
PICKS.of("Max", "Min", "Where", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", Trait.MOVEMENT)(True)


def rounding_nothing(graph: Graph, precisions: Mapping[Node, DType]) -> set[Node]:
    """The nodes that only pick among inputs and constants, in their own dtype. No device may flip those."""
    nodes: set[Node] = set()
    for node in filter(PICKS.get, graph.nodes):
        floats = [value for value in node.operands if value.dtype in dtypes.REALS]
        makers = {graph.producers[value.name] for value in floats if value.name in graph.producers}
        if makers <= nodes and all(value.dtype == precisions[node] for value in floats):
            nodes.add(node)
    return nodes


def as_precision(spec: object) -> DType | None:
    """What a user says that a device computes in."""
    if spec is None:
        return None
    with suppress(InputError):
        if (dtype := dtypes.as_dtype(spec)) in dtypes.REALS:
            return dtype
    raise InputError(f"the precision must be float16, bfloat16, float32 or float64, not {spec!r}")


def unit_of(dtype: DType) -> float:
    """The most that one rounding moves a number, as a share of it. Float64 cannot show a finer move than its own."""
    return max(float(dtypes.info(dtype).eps) / 2, 2.0**-52)


def coarsest(candidates: Iterable[DType]) -> DType:
    return max((each for each in candidates if each in dtypes.REALS), key=unit_of, default=dtypes.FLOAT64)


def is_plain(array: Array, dtype: DType) -> bool:
    """Whether the numbers are such as masks, counts and factors like 0.5 have, which nothing has rounded."""

    def is_so(part: Array) -> bool:
        numbers = part.astype(np.float64).ravel()
        numbers = numbers[np.isfinite(numbers) & (numbers > masks_begin(dtype))]
        is_short = np.ldexp(np.frexp(numbers)[0], tuning.SHORT_BITS) % 1 == 0
        return bool((is_short | ((numbers % 1 == 0) & (np.abs(numbers) * unit_of(dtype) < 0.25))).all())

    return array.dtype not in dtypes.REALS or (is_so(array.flat[:64]) and is_so(array))


def node_precisions(graph: Graph, observed: Mapping[str, DType]) -> dict[Node, DType]:
    """A node computes in the coarsest of its own dtypes and those of the observed tensors nearest before and after it.

    A float32 tensor next to an integer one says nothing of what lies beyond, so the search goes on through those.
    """
    stored = {name: dtype for name, dtype in observed.items() if dtype in dtypes.REALS}
    before, after = dict(stored), dict(stored)
    precisions = {}
    for node in graph.nodes:
        operands = () if has_trait(node, Trait.SHAPE_ONLY) else node.operands
        precisions[node] = coarsest(before[value.name] for value in operands if value.name in before)
        before.update((value.name, precisions[node]) for value in node.outputs if value.name not in stored)
    for node in reversed(graph.nodes):
        dtype = coarsest(after[value.name] for value in node.outputs if value.name in after)
        for value in () if has_trait(node, Trait.SHAPE_ONLY) else node.operands:
            if value.name not in stored and not value.is_constant:
                after[value.name] = coarsest([dtype, after.get(value.name, dtype)])
        declared = [value.dtype for value in (*node.operands, *node.outputs)]
        declared += [dtypes.FLOAT32 for item in node.attrs.values() if isinstance(item, float)]  # as ONNX stores those
        precisions[node] = coarsest([precisions[node], dtype, *declared])
    return precisions


def steering_shapes(graph: Graph) -> set[str]:
    """The few numbers from which shapes are computed, such as the scales of a Resize. A compiler folds those."""
    steering: set[str] = set()
    for node in reversed(graph.nodes):
        hands_on = any(value.name in steering for value in node.outputs) and not has_trait(node, Trait.SHAPE_ONLY)
        values = node.operands if hands_on else [node.inputs[place] for place in static_operands(node)]
        steering.update(v.name for v in values if v and v.type.is_static and v.type.size <= MAX_CARRIED)
    return steering
