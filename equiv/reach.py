"""Estimates the values that a term can reach, so that a region is not blamed for inputs that it never gets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npulab.equiv.probes import Domain
from npulab.equiv.terms import Step, Term, cone
from npulab.interp import run_node
from npulab.ir import Array, DType, Trait, has_trait
from npulab.ir.core import dtypes
from npulab.support.errors import ExecutionError

_FAR = 1e5
_FEW = 4
_MARKS = np.array([0, *(sign * size for sign in (1, -1) for size in (1e-6, 0.3, 0.75, 1, 1.6, 3.1, 4.7, 30.5))])
_KEEPS_RANGE = ("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "TopK")
_AVERAGES = ("ReduceMean", "GlobalAveragePool", "AveragePool", "Resize")
_NEVER_NEGATIVE = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "LpPool", "GlobalLpPool", "NonZero", "Shape", "Size")


def reach(terms: Sequence[Term], inputs: Mapping[Term, Domain]) -> dict[Term, Domain]:
    domains = dict(inputs)

    def domain_of(term: Term) -> Domain:
        if term not in domains:
            domains[term] = _of_dtype(term.value.dtype) if term.data is None else spanning(term.data)
        return domains[term]

    for step in cone(terms, lambda term: False)[0]:
        first = _first_result(step, [term and domain_of(term) for term in step.operands])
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
    only = tuple(few.tolist()) if few.size <= _FEW and np.isin(numbers, few).all() else ()
    return Domain(float(numbers.min()), float(numbers.max()), bool((numbers % 1 == 0).all()), only)


def union(domains: Sequence[Domain]) -> Domain:
    few = sorted({number for domain in domains for number in domain.only})
    return Domain(
        min(domain.low for domain in domains),
        max(domain.high for domain in domains),
        all(domain.whole for domain in domains),
        tuple(few) if len(few) <= _FEW and all(domain.only for domain in domains) else (),
    )


def _of_dtype(dtype: DType) -> Domain:
    if dtype in dtypes.INTEGERS:
        return Domain(dtypes.info(dtype).min, dtypes.info(dtype).max, whole=True)
    if dtype == dtypes.FLOAT16:
        return Domain(-65504, 65504)
    return Domain(0, 1, True, (0, 1)) if dtype == dtypes.BOOL else Domain()


def _first_result(step: Step, operands: list[Domain | None]) -> Domain:
    node, x = step.node, operands[0] or Domain()
    if has_trait(node, Trait.ELEMENTWISE):
        return _on_a_grid(step, operands)
    if has_trait(node, Trait.MOVEMENT):
        kin = [domain for term, domain in zip(step.operands, operands) if term and domain and _is_data(step, term)]
        if node.attrs.get("reduction", "none") != "none":
            return Domain()
        return union([*kin, *([Domain(0, 0, True, (0,))] if node.op in ("Pad", "Trilu") else [])] or [Domain()])
    if node.op == "DequantizeLinear" and operands[1]:
        zero = operands[2] if len(operands) > 2 and operands[2] else Domain(0, 0)
        ends = [(x.low - zero.high) * _size(operands[1]), (x.high - zero.low) * _size(operands[1])]
        return Domain(min(ends[0], 0), max(ends[1], 0)) if operands[1].low > 0 and np.isfinite(ends).all() else Domain()
    if node.op in _KEEPS_RANGE:
        return x
    if node.op in _AVERAGES:
        return Domain(x.low, x.high)
    if node.op in _NEVER_NEGATIVE:
        return Domain(low=0)
    if node.op in ("ArgMax", "ArgMin"):
        return Domain(0, (_length(step, node.attrs["axis"]) or math.inf) - 1)
    if node.op in ("Softmax", "Hardmax", "LogSoftmax"):
        return Domain(high=0) if node.op == "LogSoftmax" else Domain(0, 1)
    if node.op in ("ReduceSum", "CumSum"):
        sizes = [term.value.type.size if term.value.type.is_static else 0 for term in (step.reads[0], step.results[0])]
        count = max(sizes[0] / sizes[1], 1 if node.op == "ReduceSum" else sizes[0]) if all(sizes) else math.inf
        return Domain(x.low * count if x.low < 0 else x.low, x.high * count if x.high > 0 else x.high, x.whole)
    if node.op in ("LayerNormalization", "RMSNormalization") and operands[1]:
        bound = math.sqrt(_length(step, -1) or math.inf) * _size(operands[1]) + sum(map(_size, operands[2:]))
        return Domain(-bound, bound) if node.attrs["axis"] == -1 and math.isfinite(bound) else Domain()
    if has_trait(node, Trait.MATMUL | Trait.CONVOLUTION):
        return _of_product(step, operands)
    return Domain()


def _is_data(step: Step, term: Term) -> bool:
    joins = step.node.op in ("Concat", "PhonyConcat", "Pad", "ScatterND", "ScatterElements")
    return term.value.dtype == step.results[0].value.dtype and (joins or term is step.operands[0])


def _length(step: Step, axis: int) -> int | None:
    shape = step.reads[0].value.shape
    size = shape[axis] if shape else None
    return size if isinstance(size, int) else None


def _size(domain: Domain | None) -> float:
    return max(abs(domain.low), abs(domain.high)) if domain else 0


def _of_product(step: Step, operands: list[Domain | None]) -> Domain:
    node, weights = step.node, step.reads[1].data
    low = 0 if all(domain.low >= 0 for domain in operands if domain) and node.op != "Gemm" else -math.inf
    if weights is None or weights.ndim < 2 or node.op not in ("MatMul", "Gemm", "Conv"):
        return Domain(low)
    axes = tuple(range(1, weights.ndim)) if node.op == "Conv" else -1 if node.attrs.get("transB") else -2
    gain = float(np.abs(weights).sum(axes, np.float64).max(initial=0)) * abs(node.attrs.get("alpha", 1))
    bound = gain * _size(operands[0]) + abs(node.attrs.get("beta", 1)) * sum(map(_size, operands[2:]))
    return Domain(max(low, -bound), bound) if math.isfinite(bound) else Domain(low)


def _on_a_grid(step: Step, operands: list[Domain | None]) -> Domain:
    """Run the op itself on some values of each operand. An operand that it reads twice takes the same value."""
    distinct = {term: domain for term, domain in zip(step.operands, operands) if term and domain}
    if len(distinct) > 3:
        return Domain()
    grids = dict(zip(distinct, np.meshgrid(*map(_grid, distinct, distinct.values()), indexing="ij")))
    try:
        if step.node.op == "Clip":
            low, high = (grids[term] if term else None for term in (*step.operands, None, None)[1:3])
            results = np.clip(grids[step.reads[0]], low, high)
        else:
            results = run_node(step.node, [term and grids[term].ravel() for term in step.operands], True)[0]
    except ExecutionError:
        return Domain()
    found = spanning(results)
    stays_discrete = step.is_discontinuous or all(domain.whole or domain.only for domain in distinct.values())
    if step.node.op in ("Div", "Reciprocal", "Tan") and not all(domain.only for domain in distinct.values()):
        stays_discrete = False
    found = found if stays_discrete else Domain(found.low, found.high)
    if step.node.op != "Sign" and not all(domain.only for domain in distinct.values()):
        found = replace(found, only=())
    return replace(
        found, low=-math.inf if found.low <= -_FAR else found.low, high=math.inf if found.high >= _FAR else found.high
    )


def _grid(term: Term, domain: Domain) -> Array:
    low, high = max(domain.low, -_FAR * 1e4), min(domain.high, _FAR * 1e4)
    numbers = np.array(domain.only) if domain.only else np.clip([low, high, (low + high) / 2, *_MARKS], low, high)
    return np.unique(np.rint(numbers) if domain.whole else numbers).astype(dtypes.widened(term.value.dtype))
