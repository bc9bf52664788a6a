"""Range analysis: the values that a term can take, so that a region is not blamed for inputs that it never gets."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.numeric.terms import Operation, Term, cone
from npulab.interp import run_node
from npulab.ir import Array, DType, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.support.errors import ExecutionError

Operands: TypeAlias = list[Domain | None]

_ZERO = Domain(0, 0, True, (0,))
_MARKS = np.array([0, *(sign * size for sign in (1, -1) for size in (1e-6, 0.3, 0.75, 1, 1.6, 3.1, 4.7, 30.5))])

# A rule gives the range of a step's first result from those of its operands. Without one it may be anything.
RANGES: RuleTable[Callable[[Operation, Operands], Domain]] = RuleTable()


def ranges_of(terms: Sequence[Term], inputs: Mapping[Term, Domain]) -> dict[Term, Domain]:
    domains = dict(inputs)

    def domain_of(term: Term) -> Domain:
        if term not in domains:
            domains[term] = _of_dtype(term.value.dtype) if term.data is None else spanning(term.data)
        return domains[term]

    for step in cone(terms, lambda term: False)[0]:
        rule = RANGES.get(step.node)
        first = rule(step, [term and domain_of(term) for term in step.operands]) if rule else Domain()
        for place, term in enumerate(step.results):
            holds = place == 0 or has_trait(step.node, Trait.MOVEMENT)
            domains[term] = _of_dtype(term.value.dtype) & (first if holds else Domain())
    return {term: domain_of(term) for term in terms}


def spanning(array: Array) -> Domain:
    """The smallest domain that holds the array's finite elements."""
    numbers = array.astype(np.float64)
    numbers = numbers[np.isfinite(numbers)]
    if not numbers.size:
        return Domain()
    few = np.unique(numbers[:256])
    only = tuple(few.tolist()) if few.size <= tuning.FEW_VALUES and np.isin(numbers, few).all() else ()
    return Domain(float(numbers.min()), float(numbers.max()), bool((numbers % 1 == 0).all()), only)


def union(domains: Sequence[Domain]) -> Domain:
    few = sorted({number for domain in domains for number in domain.only})
    return Domain(
        min(domain.low for domain in domains),
        max(domain.high for domain in domains),
        all(domain.whole for domain in domains),
        tuple(few) if len(few) <= tuning.FEW_VALUES and all(domain.only for domain in domains) else (),
    )


def _of_dtype(dtype: DType) -> Domain:
    if dtype in dtypes.INTEGERS:
        return Domain(dtypes.info(dtype).min, dtypes.info(dtype).max, whole=True)
    if dtype == dtypes.FLOAT16:
        return Domain(-65504, 65504)
    return Domain(0, 1, True, (0, 1)) if dtype == dtypes.BOOL else Domain()


@RANGES.of(Trait.MOVEMENT)
def _of_copy(step: Operation, operands: Operands) -> Domain:
    return operands[0] or Domain() if step.reads[0].value.dtype == step.results[0].value.dtype else Domain()


@RANGES.of("Concat", "PhonyConcat", "ScatterND", "ScatterElements")
def _of_join(step: Operation, operands: Operands) -> Domain:
    if step.node.attrs.get("reduction", "none") != "none":
        return Domain()
    dtype = step.results[0].value.dtype
    return union([each for term, each in zip(step.operands, operands) if term and each and term.value.dtype == dtype])


@RANGES.of("Pad")
def _of_padding(step: Operation, operands: Operands) -> Domain:
    return union([_of_join(step, operands), _ZERO])


@RANGES.of("Trilu")
def _of_triangle(step: Operation, operands: Operands) -> Domain:
    return union([operands[0] or Domain(), _ZERO])


@RANGES.of("DequantizeLinear")
def _of_dequantized(step: Operation, operands: Operands) -> Domain:
    x, scale, zero = (each or _ZERO for each in (*operands, None)[:3])
    ends = [(x.low - zero.high) * _size(scale), (x.high - zero.low) * _size(scale)]
    return Domain(min(ends[0], 0), max(ends[1], 0)) if scale.low > 0 and np.isfinite(ends).all() else Domain()


@RANGES.of("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "TopK")
def _of_selection(step: Operation, operands: Operands) -> Domain:
    return operands[0] or Domain()


@RANGES.of("ReduceMean", "GlobalAveragePool", "AveragePool", "Resize")
def _of_average(step: Operation, operands: Operands) -> Domain:
    return replace(operands[0] or Domain(), whole=False, only=())


@RANGES.of("ArgMax", "ArgMin")
def _of_position(step: Operation, operands: Operands) -> Domain:
    return Domain(0, (_length(step, step.node.attrs["axis"]) or math.inf) - 1)


@RANGES.of("ReduceSum", "CumSum")
def _of_sum(step: Operation, operands: Operands) -> Domain:
    x = operands[0] or Domain()
    given, made = (t.value.type.size if t.value.type.is_static else 0 for t in (step.reads[0], step.results[0]))
    # A running sum has as many results as terms, and its last may hold them all.
    count = math.inf if not (given and made) else given if given == made else given / made
    return Domain(x.low * count if x.low < 0 else x.low, x.high * count if x.high > 0 else x.high, x.whole)


@RANGES.of("LayerNormalization", "RMSNormalization")
def _of_norm(step: Operation, operands: Operands) -> Domain:
    bound = math.sqrt(_length(step, -1) or math.inf) * _size(operands[1]) + sum(map(_size, operands[2:]))
    return Domain(-bound, bound) if step.node.attrs["axis"] == -1 and math.isfinite(bound) else Domain()


def _always(domain: Domain, *ops: str) -> None:
    RANGES.of(*ops)(lambda step, operands: domain)


_always(Domain(low=0), "ReduceL1", "ReduceL2", "ReduceSumSquare", "LpPool", "GlobalLpPool", "NonZero", "Shape", "Size")
_always(Domain(0, 1), "Softmax", "Hardmax")
_always(Domain(high=0), "LogSoftmax")


def _length(step: Operation, axis: int) -> int | None:
    shape = step.reads[0].value.shape
    size = shape[axis] if shape else None
    return size if isinstance(size, int) else None


def _size(domain: Domain | None) -> float:
    return max(abs(domain.low), abs(domain.high)) if domain else 0


@RANGES.of(Trait.MATMUL, Trait.CONVOLUTION)
def _of_product(step: Operation, operands: Operands) -> Domain:
    is_positive = all(domain.low >= 0 for domain in operands if domain)
    return Domain(
        0 if is_positive and min(step.node.attrs.get(name, 1) for name in ("alpha", "beta")) >= 0 else -math.inf
    )


@RANGES.of("MatMul", "Gemm", "Conv")
def _of_layer(step: Operation, operands: Operands) -> Domain:
    node, weights, low = step.node, step.reads[1].data, _of_product(step, operands).low
    if node.op == "MatMul" and _sums_to_one(step.reads[0]):
        return replace(union([operands[1] or Domain(), _ZERO]), whole=False, only=())
    if weights is None or weights.ndim < 2:
        return Domain(low)
    summed = (
        tuple(range(1, weights.ndim)) if has_trait(node, Trait.CONVOLUTION) else -1 if node.attrs.get("transB") else -2
    )
    gain = float(np.abs(weights).sum(summed, np.float64).max(initial=0)) * abs(node.attrs.get("alpha", 1))
    bound = gain * _size(operands[0]) + abs(node.attrs.get("beta", 1)) * sum(map(_size, operands[2:]))
    return Domain(max(low, -bound), bound) if math.isfinite(bound) else Domain(low)


def _sums_to_one(term: Term) -> bool:
    """Whether each row holds the weights of an average, as in attention."""
    node = term.step and term.step.node
    return bool(node and node.op == "Softmax" and node.attrs["axis"] in (-1, (term.value.rank or 0) - 1))


@RANGES.of(Trait.ELEMENTWISE)
def _of_elementwise(step: Operation, operands: Operands) -> Domain:
    return _on_a_grid(step, operands, lambda *arrays: run_node(step.node, arrays, True)[0])


def _on_a_grid(step: Operation, operands: Operands, evaluate: Callable[..., Array]) -> Domain:
    """Run the op itself on some values of each operand. An operand that it reads twice takes the same value."""
    distinct = {term: domain for term, domain in zip(step.operands, operands) if term and domain}
    if len(distinct) > 3:
        return Domain()
    grids = dict(zip(distinct, np.meshgrid(*map(_grid, distinct, distinct.values()), indexing="ij")))
    try:
        found = spanning(evaluate(*(term and grids[term].ravel() for term in step.operands)))
    except ExecutionError:
        return Domain()
    stays_whole = found.whole and (step.is_discontinuous or all(each.whole or each.only for each in distinct.values()))
    low, high = (
        -math.inf if found.low <= -tuning.LARGEST_VALUE else found.low,
        math.inf if found.high >= tuning.LARGEST_VALUE else found.high,
    )
    return Domain(low, high, stays_whole, found.only if _are_few(operands) else ())


def _are_few(operands: Operands) -> bool:
    return all(domain.only for domain in operands if domain)


@RANGES.of("Clip")
def _of_clip(step: Operation, operands: Operands) -> Domain:
    """The op itself takes only scalars as its bounds."""
    return _on_a_grid(step, operands, lambda x, low=None, high=None: np.clip(x, low, high))


@RANGES.of("Div", "Reciprocal", "Tan")
def _of_quotient(step: Operation, operands: Operands) -> Domain:
    found = _of_elementwise(step, operands)
    return found if _are_few(operands) else replace(found, whole=False)


@RANGES.of("Sign")
def _of_sign(step: Operation, operands: Operands) -> Domain:
    found = _of_elementwise(step, operands)
    return replace(found, only=tuple(sign for sign in (-1, 0, 1) if found.low <= sign <= found.high))


def _grid(term: Term, domain: Domain) -> Array:
    low, high = max(domain.low, -tuning.LARGEST_VALUE * 1e4), min(domain.high, tuning.LARGEST_VALUE * 1e4)
    numbers = np.array(domain.only) if domain.only else np.clip([low, high, (low + high) / 2, *_MARKS], low, high)
    return np.unique(np.rint(numbers) if domain.whole else numbers).astype(dtypes.widened(term.value.dtype))
