"""Runs steps on formulas in place of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import z3

from npulab.equiv import tuning
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.inputs.solver import Formula, Solver
from npulab.equiv.numeric.terms import Operation, Term, cone
from npulab.equiv.proof.formulas import FORMULAS, less, literal, sort_of
from npulab.interp import run_node
from npulab.ir import Array, SymDim, Trait, Value
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.ops.reduce import reduced_axes
from npulab.support.errors import NpulabError


class UnencodableError(Exception):
    """The steps have no formulas, or too many."""


# For tensors of fixed shapes: a rule gives a step's results from arrays of formulas.
TENSOR_FORMULAS: RuleTable[Callable[[Encoding, Operation], Sequence[Array]]] = RuleTable()


class Encoding:
    """Each tensor is an array of formulas. Without `shape_of` it is one element that stands for any, at any size.

    The result of a step that has no rule is a variable, like a leaf. So what holds here holds of the real steps.
    """

    def __init__(
        self,
        values: Mapping[Term, Value],
        leaves: Collection[Term],
        shape_of: Callable[[Value], tuple[int, ...] | None] | None = None,
    ) -> None:
        self.solver, self.values, self.leaves, self.shape_of = Solver(), values, set(leaves), shape_of
        self.variables: dict[Term, Array] = {}
        # For each integer division, that its divisor is not 0.
        self.defined: dict[Operation, list[Formula]] = {}
        # Whether a float was taken for a real, so that nothing is known of rounding or NaN.
        self.is_over_the_reals = False
        self._arrays: dict[Term, Array] = {}
        self._left = tuning.MOST_FORMULAS

    def __getitem__(self, root: Term) -> Array:
        if root not in self._arrays:
            for step in cone([root], lambda term: term in self._arrays or not self._has_rule(term))[0]:
                rule = TENSOR_FORMULAS.get(step.node) if self.shape_of else _elementwise
                assert rule
                self.is_over_the_reals |= any(t.value.dtype in dtypes.FLOATS for t in (*step.reads, *step.results))
                self._arrays.update(zip(step.results, rule(self, step)))
        if root not in self._arrays:
            self._arrays[root] = self._start(root)
        return self._arrays[root]

    def _has_rule(self, term: Term) -> bool:
        if term.step is None or term in self.leaves or self._sizes_in(term):
            return False
        if self.shape_of is None:
            return FORMULAS.get(term.step.node) is not None
        is_plain = not any(each.value.type.origin for each in (term, *term.step.reads))
        return is_plain and TENSOR_FORMULAS.get(term.step.node) is not None

    def _sizes_in(self, term: Term) -> Sequence[Any]:
        """The elements of a tensor that inference knows as sizes."""
        value = self.values.get(term, term.value)
        is_known = self.shape_of and value.dtype == dtypes.INT64 and value.type.is_static and term.data is None
        elements = value.elements or ()
        return elements if is_known and all(isinstance(each, int | SymDim) for each in elements) else ()

    def _start(self, term: Term) -> Array:
        value, context = self.values.get(term, term.value), self.solver.context
        if sizes := self._sizes_in(term):
            return _array([z3.Int2BV(self.solver.size(each), 64) for each in sizes], value.type.static_shape)
        data = term.data
        if data is not None and not self.shape_of and data.size and (data == data.flat[0]).all():
            data = data.flat[:1].reshape(())
        if data is not None and (self.shape_of or not data.ndim):
            self.spend(data.size)
            if data.dtype in dtypes.FLOATS and not np.isfinite(data).all():
                raise UnencodableError
            return _array([literal(each, data.dtype, context) for each in data.flat], data.shape)
        if (shape := self.shape_of(value) if self.shape_of else ()) is None:
            raise UnencodableError
        self.spend(count := math.prod(shape))
        sort, number = sort_of(value.dtype, context), len(self.variables)
        self.variables[term] = _array([z3.Const(f"v{number}/{i}", sort) for i in range(count)], shape)
        return self.variables[term]

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise UnencodableError

    def within(self, domains: Mapping[Term, Domain]) -> list[Formula]:
        """That each variable lies in its domain."""
        claims = []
        for term, array in self.variables.items():
            dtype, domain, context = term.value.dtype, domains.get(term, Domain()), self.solver.context
            least, most = (0, 1) if dtype == dtypes.BOOL else (dtypes.info(dtype).min, dtypes.info(dtype).max)
            for x in array.flat:
                if domain.only:
                    claims.append(z3.Or([x == literal(each, dtype, context) for each in domain.only]))
                elif dtype != dtypes.BOOL:
                    if domain.low > float(least):
                        low = math.ceil(domain.low) if dtype in dtypes.INTEGERS else domain.low
                        claims.append(z3.Not(less(dtype, x, literal(low, dtype, context))))
                    if domain.high < float(most):
                        high = math.floor(domain.high) if dtype in dtypes.INTEGERS else domain.high
                        claims.append(z3.Not(less(dtype, literal(high, dtype, context), x)))
        return claims

    def read(self, model: z3.ModelRef) -> dict[Term, Array]:
        """The arrays that a model gives the variables."""
        return {
            term: np.array([_number(model.eval(x, True), term) for x in array.flat], object)
            .astype(np.float64 if term.value.dtype in dtypes.FLOATS else term.value.dtype)
            .astype(term.value.dtype)
            .reshape(array.shape)
            for term, array in self.variables.items()
        }


def _number(element: Formula, term: Term) -> Any:
    if z3.is_bool(element):
        return z3.is_true(element)
    if z3.is_bv(element):
        return element.as_signed_long() if dtypes.info(term.value.dtype).min else element.as_long()
    fraction = (element.approx(20) if z3.is_algebraic_value(element) else element).as_fraction()
    return float(min(max(fraction, -(10**300)), 10**300))


def _array(formulas: Sequence[Formula], shape: tuple[int, ...]) -> Array:
    return np.fromiter(formulas, object, len(formulas)).reshape(shape)


@TENSOR_FORMULAS.of(Trait.ELEMENTWISE)
def _elementwise(encoding: Encoding, step: Operation) -> list[Array]:
    rule = FORMULAS.get(step.node)
    assert rule
    elements = np.broadcast(*(encoding[term] if term else np.array(None) for term in step.operands))
    encoding.spend(elements.size)
    if step.node.op.endswith(("Div", "Mod")) and step.reads[1].value.dtype in dtypes.INTEGERS:
        encoding.defined[step] = [divisor != 0 for divisor in encoding[step.reads[1]].flat]
    return [_array([rule(step, *each) for each in elements], elements.shape)]


@TENSOR_FORMULAS.of("Transpose", "Concat", "Split", "Slice", "Gather", "Tile", "Expand", Trait.VIEW)
def _moved(encoding: Encoding, step: Operation) -> list[Array]:
    """The op itself moves the numbers of the formulas."""
    moved = step.reads if step.node.op == "Concat" else step.reads[:1]
    if any(term.data is None for term in step.reads[len(moved) :]):
        raise UnencodableError
    arrays = [encoding[term] for term in moved]
    starts = np.cumsum([0, *(array.size for array in arrays)])
    numbers = [np.arange(start, start + array.size).reshape(array.shape) for start, array in zip(starts, arrays)]
    inputs = [Value.of(term.value.name, array) for term, array in zip(moved, numbers)]
    node = replace(step.node, inputs=(*inputs, *step.node.inputs[len(moved) :]))
    try:
        results = run_node(node, [*numbers, *(term and term.data for term in step.operands[len(moved) :])])
    except NpulabError:
        raise UnencodableError from None
    formulas = np.concatenate([array.ravel() for array in arrays])
    return [formulas[result.ravel()].reshape(result.shape) for result in results]


@TENSOR_FORMULAS.of("MatMul", "Gemm")
def _product(encoding: Encoding, step: Operation) -> list[Array]:
    attrs, (a, b, *bias) = step.node.attrs, (encoding[term] for term in step.reads)
    a, b = a.T if attrs.get("transA") else a, b.T if attrs.get("transB") else b
    if min(a.ndim, b.ndim) < 2 or not a.size or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        raise UnencodableError
    encoding.spend(2 * max(a.size * b.shape[-1], b.size * a.shape[-2]))
    return [sum(bias, a @ b)]


@TENSOR_FORMULAS.of("ReduceSum")
def _summed(encoding: Encoding, step: Operation) -> list[Array]:
    x, listed, attrs = encoding[step.reads[0]], [term.data for term in step.reads[1:]], step.node.attrs
    if not x.size or not x.ndim or any(each is None for each in listed):
        raise UnencodableError
    encoding.spend(x.size)
    axes = reduced_axes(x.ndim, tuple(np.ravel(listed).astype(int).tolist()), attrs["noop_with_empty_axes"])  # type: ignore[arg-type]
    total = x.sum(axes, keepdims=True)
    return [total if attrs["keepdims"] else total.squeeze(axes)]
