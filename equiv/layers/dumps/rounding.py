"""What a right device may do to a node's numbers, imitated by random moves in a float64 run."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.recompute import Operands, Plan, Recomputation, wide_step
from npulab.interp.step.control import BODY_RUNNER
from npulab.interp.step.nodes import call_for, widen
from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.support.errors import InputError


@dataclass(frozen=True)
class Inside:
    """How an op rounds on the way to one element of its result."""

    # How many terms it adds up, in any order, in float32 or wider.
    terms: float = 1
    # The size of numbers that cancel in it, as 1 does in 1 + erf(x). Its error follows those, however small the result.
    cancelling: float | Array = 0.0


INSIDES: RuleTable[Callable[[Node, Array, Operands], Inside]] = RuleTable()
_FUNCTION = tuning.TERMS_OF_A_FUNCTION


@INSIDES.of("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Clip", "Max", "Min", "Where", "Cast", "DequantizeLinear")
@INSIDES.of("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "DynamicQuantizeLinear", Trait.CONTROL)
def _rounds_once(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside()


@INSIDES.of("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Erfc", "Softplus", "Elu", "Celu", "Selu", "Expm1", "Log1p")
@INSIDES.of("Sin", "Cos", "Acos", "Asin", "Sinh", "Asinh", "Atanh")
def _cancels_a_one(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION, 1.0)


@INSIDES.of("Gelu", "Swish", "HardSwish", "Mish")
def _gated(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION, np.nan_to_num(np.abs(x), posinf=0) / 2)


@INSIDES.of("BatchNormalization", Trait.ELEMENTWISE)
def _function(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION)


@INSIDES.of("Softmax", "LogSoftmax")
def _softmax(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION + x.shape[node.attrs["axis"]], float(node.op == "LogSoftmax"))


@INSIDES.of("RNN", "GRU", "LSTM")
def _recurrent(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_longest_axis(operands), 2.0)


@INSIDES.of("Resize", "GridSample", "RoiAlign", "DeformConv", "DFT", "STFT")
def _by_coordinates(node: Node, x: Array, operands: Operands) -> Inside:
    """A coordinate or an angle is off in proportion to the axis, and not to its root."""
    finite = x[np.isfinite(x)].astype(np.float64)
    return Inside(_longest_axis(operands) ** 2, float(np.abs(finite).mean()) if finite.size else 0.0)


@INSIDES.of(Trait.CONVOLUTION)
def _convolution(node: Node, x: Array, operands: Operands) -> Inside:
    weights = operands[1]
    return Inside(1 if weights is None else math.prod(weights.shape[1:]))


@INSIDES.of(Trait.MATMUL)
def _product(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(x.shape[0 if node.attrs.get("transA") else -1])


@INSIDES.of("InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization")
def _over_a_sample(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION + math.prod(x.shape[2:]))


@INSIDES.of("ReduceLogSumExp", "ReduceLogSum")
def _logarithm_of_a_sum(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION + _reduced(node, x, operands), 1.0)


@INSIDES.of(Trait.REDUCTION, Trait.POOLING)
def _reduction(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_reduced(node, x, operands))


def _reduced(node: Node, x: Array, operands: Operands) -> float:
    """How many elements go into one: a window, whole axes, or for a running sum an axis at most."""
    if window := node.attrs.get("kernel_shape"):
        return float(math.prod(window))
    result = call_for(node, operands, True).results[0]
    return x.size / result.size if result.is_static and 0 < result.size < x.size else _longest_axis([x])


def _unknown(node: Node, x: Array, operands: Operands) -> Inside:
    return Inside(_FUNCTION + _longest_axis(operands))


def _longest_axis(arrays: Operands) -> int:
    return max((size for array in arrays if array is not None for size in array.shape), default=1)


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
        numbers = numbers[np.isfinite(numbers) & (numbers > float(dtypes.info(dtype).min) / 2)]
        is_short = np.ldexp(np.frexp(numbers)[0], tuning.SHORT_BITS) % 1 == 0
        return bool((is_short | ((numbers % 1 == 0) & (np.abs(numbers) * unit_of(dtype) < 0.25))).all())

    return array.dtype not in dtypes.REALS or (is_so(array.flat[:64]) and is_so(array))


def only_moves(node: Node) -> bool:
    return has_trait(node, Trait.MOVEMENT | Trait.SHAPE_ONLY)


class Perturbed:
    """Runs nodes in float64, and moves their numbers as a device would that computes in the given precisions.

    Runs 2n and 2n+1 go opposite ways.
    """

    def __init__(
        self, number: int, precision: Callable[[Node], DType], exact: Container[str] | None, still: Container[Node] = ()
    ) -> None:
        """`exact` names the values that no device rounds. Without it, that is told from their numbers.

        `still` has the nodes that round nothing.
        """
        self.number, self.precision, self.exact, self.still = number, precision, exact, still

    def __call__(self, node: Node, operands: Operands) -> Sequence[Array]:
        present = [array for array in operands if array is not None]
        if only_moves(node) or node in self.still or not present:
            return wide_step(node, operands)
        dtype, rng = (
            self.precision(node),
            np.random.default_rng([self.number // 2, zlib.crc32(ascii(node.name).encode())]),
        )
        if has_trait(node, Trait.CONTROL):
            return self._with_perturbed_bodies(node, operands, dtype, rng)
        inside = (INSIDES.get(node) or _unknown)(node, present[0], operands)
        summing = min(unit_of(dtype), unit_of(dtypes.FLOAT32)) * math.sqrt(max(inside.terms - 1, 0))
        nudge, moved = tuning.NUDGE * math.hypot(unit_of(dtype), summing), []
        for value, array in zip(node.inputs, operands):
            # A mask's 1 that moved would let its -3e38 in.
            stays = value is None or array is None or self._is_exact(value.name, array, dtype)
            moved.append(array if array is None or stays else self._moved(array, nudge, dtype, rng))
        results = wide_step(node, moved)
        return [
            array
            if inside.terms <= 1 or self._is_exact(value.name, array, dtype)
            else self._moved(array, nudge, dtype, rng, inside.cancelling)
            for value, array in zip(node.outputs, results)
        ]

    def _is_exact(self, name: str, array: Array, dtype: DType) -> bool:
        return array.dtype not in dtypes.REALS or (is_plain(array, dtype) if self.exact is None else name in self.exact)

    def _with_perturbed_bodies(
        self, node: Node, operands: Operands, dtype: DType, rng: np.random.Generator
    ) -> Sequence[Array]:
        def precision(inner: Node) -> DType:
            return coarsest([dtype, *(value.dtype for value in (*inner.operands, *inner.outputs))])

        def run_body(body: Graph, inputs: Mapping[str, Array], wide: bool) -> dict[str, Array]:
            # A sum that grows by the same step rounds the same way each round, so half the runs repeat their moves.
            number = self.number + (0 if self.number % 4 < 2 else 4 * int(rng.integers(2**32)))
            plan = Plan(body, {value.name for value in body.outputs})
            run = Recomputation(plan, inputs, Perturbed(number, precision, None))
            return {name: widen(run.compute(name)) for name in plan.turns}

        token = BODY_RUNNER.set(run_body)
        try:
            return wide_step(node, operands)
        finally:
            BODY_RUNNER.reset(token)

    def _moved(
        self, array: Array, nudge: float, dtype: DType, rng: np.random.Generator, cancelling: float | Array = 0
    ) -> Array:
        """Rounding keeps a number's sign, and below the normal numbers its steps stop shrinking."""
        limits, numbers = dtypes.info(dtype), array.astype(np.float64, order="C").reshape(-1)
        # Devices flush the subnormal numbers of wider dtypes to zero.
        step = float(limits.smallest_subnormal) / 2 if dtype == dtypes.FLOAT16 else float(limits.tiny)
        size = np.abs(numbers)
        reach = np.clip(size * nudge, tuning.NUDGE * step, size, out=size)
        if np.any(cancelling):
            reach += nudge * np.ravel(cancelling)
        reach *= (rng.random(reach.size, np.float32) - 0.5) * (2 if self.number % 2 else -2)
        np.add(numbers, reach, out=numbers, where=np.isfinite(reach))
        return numbers.reshape(array.shape)
