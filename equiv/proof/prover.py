"""Proves the two sides of a pair equal, or finds values of its leaves on which they are not."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import z3

from npulab.equiv import tuning
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.inputs.solver import Formula
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Arrays, Term, cone
from npulab.equiv.proof.formulas import FORMULAS
from npulab.equiv.proof.symbolic import TENSOR_FORMULAS, Encoding, UnencodableError
from npulab.ir import Value
from npulab.ir.core import dtypes


@dataclass(frozen=True)
class Question:
    """Whether the sides can differ, put to the solver."""

    encoding: Encoding
    differs: list[Formula]

    def is_refuted(self, domains: Mapping[Term, Domain]) -> bool:
        """Whether the sides are equal for all values within the domains."""
        return self.encoding.solver.ask(*self.differs, *self.encoding.within(domains)) is False

    def example(self, domains: Mapping[Term, Domain]) -> Arrays | None:
        """Values on which they may differ: whole arrays, or one element that stands for any. Only a run can tell."""
        ordinary = Domain(-tuning.LARGEST_VALUE, tuning.LARGEST_VALUE)
        floats = {term: ordinary & domains.get(term, Domain()) for term in self.encoding.variables if term.is_real}
        model = self.encoding.solver.ask(*self.differs, *self.encoding.within({**domains, **floats}))
        return self.encoding.read(model) if isinstance(model, z3.ModelRef) else None


def question_of(pair: Pair, values: Mapping[Term, Value]) -> Question | None:
    """For elementwise steps at any size, or for small tensors whose shapes are fixed. None for all else."""
    is_elementwise = keeps_shape(pair, values) and all(FORMULAS.get(step.node) for step in pair.changed_steps)
    is_tensors = _is_small_and_fixed(pair, values) and all(
        TENSOR_FORMULAS.get(step.node) for step in pair.changed_steps
    )
    # One element for all is the cheaper, but it knows nothing of a sum or a transpose that both sides share.
    wants_tensors = is_tensors and not (is_elementwise and all(FORMULAS.get(step.node) for step in pair.steps))
    if wants_tensors and (question := _asked(pair, Encoding(values, pair.leaves, lambda v: v.type.static_shape))):
        return question
    return _asked(pair, Encoding(values, pair.leaves)) if is_elementwise else None


def _asked(pair: Pair, encoding: Encoding) -> Question | None:
    try:
        before, after = encoding[pair.before[0]], encoding[pair.after[0]]
    except (UnencodableError, ValueError, z3.Z3Exception):  # shapes that do not fit, or an order of booleans
        return None
    if before.shape != after.shape or pair.before[0].value.dtype != pair.after[0].value.dtype:
        return None
    original, defined = set(pair.before_steps), encoding.defined
    accepted = [claim for step in defined if step in original for claim in defined[step]]
    fails = [z3.Not(claim) for step in defined if step not in original for claim in defined[step]]
    unequal = [a != b for a, b in zip(before.flat, after.flat) if not a.eq(b)]
    return Question(encoding, [*accepted, z3.Or(*unequal, *fails, z3.BoolVal(False, encoding.solver.context))])


def keeps_shape(pair: Pair, values: Mapping[Term, Value]) -> bool:
    """Whether two elementwise sides broadcast to the same shape, and the second to none that the first would refuse."""
    old, new = (_stretching(roots, pair) for roots in (pair.before, pair.after))
    a, b = (values.get(term, term.value) for term in (*pair.before, *pair.after))
    if any(term.value.type.origin for step in pair.steps for term in (*step.reads, *step.results)):
        return False
    is_fixed = a.type.is_static and all(values.get(term, term.value).type.is_static for term in old | new)
    return old == new or (a.shape == b.shape and (is_fixed or _only_ones(old ^ new, old & new, values)))


def _stretching(roots: list[Term], pair: Pair) -> set[Term]:
    """The operands that have a say in the result's shape."""
    steps, leaves = cone(roots, lambda term: term in pair.leaves or not (term.step and FORMULAS.get(term.step.node)))
    constants = [term for term in (*roots, *(t for step in steps for t in step.reads)) if term.data is not None]
    return {term for term in (*leaves, *constants) if term.value.shape != ()}


def _only_ones(one_sided: set[Term], common: set[Term], values: Mapping[Term, Value]) -> bool:
    """Whether each axis of what only one side reads is 1, or is as long as that of an operand of both."""
    shapes = [(values.get(term, term.value).shape or ())[::-1] for term in common]
    return all(
        term.data is not None
        and all(
            any(axis < len(shape) and size in (1, shape[axis]) for shape in shapes)
            for axis, size in enumerate(term.data.shape[::-1])
        )
        for term in one_sided
    )


def _is_small_and_fixed(pair: Pair, values: Mapping[Term, Value]) -> bool:
    types = [values.get(term, term.value).type for step in pair.steps for term in (*step.reads, *step.results)]
    return all(each.is_static and each.size <= tuning.MOST_FORMULAS // 2 for each in types)


def with_rounding_unknown(pair: Pair) -> Pair | None:
    """The pair with a leaf for each computed float that a jump reads, or None if there is none.

    A rounding error there moves the result by a whole step, so what holds of it over the reals says nothing.
    """
    read = {term for step in pair.steps if step.is_discontinuous for term in step.reads}
    computed = {term for term in read if term.is_real and term.data is None} - set(pair.leaves)
    return Pair(pair.before, pair.after, {*pair.leaves, *computed}) if computed else None


def all_combinations(pair: Pair, domains: Mapping[Term, Domain]) -> Arrays | None:
    """Every value of the integer leaves of an elementwise pair, as flat arrays; None where they are too many."""
    is_scalar = all(term.data is None or term.data.shape == () for step in pair.steps for term in step.reads)
    is_pointwise = all(FORMULAS.get(step.node) or step.node.op in _QUANTIZERS for step in pair.steps)
    if not (pair.leaves and is_scalar and is_pointwise) or any(t.value.dtype in dtypes.FLOATS for t in pair.leaves):
        return None
    spans = []
    for term in pair.leaves:
        dtype, domain = term.value.dtype, domains.get(term, Domain())
        least, most = (0, 1) if dtype == dtypes.BOOL else (int(dtypes.info(dtype).min), int(dtypes.info(dtype).max))
        spans.append((math.ceil(max(domain.low, least)), math.floor(min(domain.high, most)) + 1))
    if math.prod(end - start for start, end in spans) > tuning.MOST_COMBINATIONS:
        return None
    grids = np.meshgrid(*(np.arange(*span) for span in spans))
    return {term: grid.ravel().astype(term.value.dtype) for term, grid in zip(pair.leaves, grids)}


# With a scalar scale these work element by element.
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
