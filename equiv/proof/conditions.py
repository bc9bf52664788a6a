"""Solves for the graph inputs that make a branch or a loop body run, or a test on sizes come out either way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import z3

from npulab.equiv import tuning
from npulab.equiv.align.bodies import Body
from npulab.equiv.inputs.pool import InputPool
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.inputs.sizes import Sizes, shape_at
from npulab.equiv.inputs.solver import Formula
from npulab.equiv.inputs.work import trips_of
from npulab.equiv.numeric.terms import Arrays, Operation, Term
from npulab.equiv.proof.formulas import literal
from npulab.equiv.proof.symbolic import Encoding, UnencodableError
from npulab.ir.core import dtypes
from npulab.ir.ops.control import BRANCHES, decided


@dataclass(frozen=True)
class Entry:
    """Sizes, and the values of some inputs, under which a body should run."""

    sizes: Sizes
    pinned: Arrays


@dataclass(frozen=True)
class Unreachable:
    """No input within the user's bounds makes the body run."""


def entry_to(body: Body, pool: InputPool) -> Entry | Unreachable | None:
    """None where the solver cannot tell."""
    values, base = pool.before.values, pool.small.case.sizes
    for each in body.path:
        condition = each.step.reads[0]
        if each.name in BRANCHES and decided(condition.value) == bool(BRANCHES.index(each.name)):
            return Unreachable()
    encoding = Encoding(values, (), lambda value: shape_at(value, base))
    solver = encoding.solver
    try:
        claims = [claim for each in body.path for claim in _guards(each, encoding)]
    except (UnencodableError, ValueError, z3.Z3Exception):
        return None
    solver.bound(pool.limits)
    claims += encoding.within(pool.domains)
    shapes = {term: values.get(term, term.value).type for term in encoding.variables}
    if solver.ask(*claims) is False:
        # What is impossible over the reals, or at one size, may yet happen.
        is_sure = not encoding.is_over_the_reals and all(each.is_static for each in shapes.values())
        return Unreachable() if is_sure else None
    claims += encoding.within(
        {term: Domain(-tuning.LARGEST_VALUE, tuning.LARGEST_VALUE) for term in shapes if term.is_real}
    )
    # An input that decides a shape or a trip count must stay small, and others may as well, each as far as it can.
    for term in (each for each in pool.before.inputs if each in shapes and each.value.dtype != dtypes.BOOL):
        limits = (encoding.within({term: Domain(-most, most)}) for most in tuning.SMALL_COUNTS)
        claims += next((each for each in limits if isinstance(solver.ask(*claims, *each), z3.ModelRef)), [])
    if not (found := solver.nearest(base, *claims)):
        return None
    arrays = encoding.read(found[0])
    return Entry(found[1], {term: arrays[term] for term in pool.before.inputs if term in arrays})


class Guard:
    """A branch's condition, as a formula in some earlier values at given sizes."""

    def __init__(self, body: Body, pool: InputPool, domains: Mapping[Term, Domain], sizes: Sizes) -> None:
        """`domains` has each of those values."""
        self._encoding = encoding = Encoding(pool.before.values, domains.keys(), lambda value: shape_at(value, sizes))
        try:
            self._claims = [*_guards(body, encoding), *encoding.within(domains)]
        except (UnencodableError, ValueError, z3.Z3Exception):
            self._claims = []
        encoding.solver.bound({name: (size, size) for name, size in sizes.items()})

    def met(self, feeds: Arrays, rng: np.random.Generator) -> Arrays:
        """The values with few elements changed, so that the branch is taken; or as they are, where the solver fails."""
        encoding = self._encoding
        variables = {t: x for t, x in encoding.variables.items() if t in feeds and x.shape == feeds[t].shape}
        if not self._claims or not variables:
            return feeds
        wishes = [
            x == literal(number, term.value.dtype, encoding.solver.context)
            for term, array in variables.items()
            for x, number in zip(array.flat, feeds[term].flat)
            if np.isfinite(number)
        ]
        model = encoding.solver.granting([wishes[each] for each in rng.permutation(len(wishes))], *self._claims)
        return (
            feeds if model is None else {**feeds, **{t: x for t, x in encoding.read(model).items() if t in variables}}
        )


def sizes_that_flip(steps: Iterable[Operation], pool: InputPool) -> Iterator[Sizes]:
    """For each conjunction or disjunction of tests on sizes, sizes that make it true, and others that make it false."""
    base, values = pool.small.case.sizes, pool.before.values
    for step in (step for step in steps if base and step.node.op in ("And", "Or") and step.node.output.type.is_static):
        encoding = Encoding(values, (), lambda value: shape_at(value, base))
        with suppress(UnencodableError, ValueError, z3.Z3Exception):
            tests = encoding[step.results[0]].ravel()
            encoding.solver.bound(pool.limits)
            claims = [tests[0], z3.Not(tests[0])] if tests.size and not encoding.variables else []
            yield from (found[1] for claim in claims if (found := encoding.solver.nearest(base, claim)))


def _guards(body: Body, encoding: Encoding) -> list[Formula]:
    step = body.step
    if step.node.op == "If":
        condition = encoding[step.reads[0]].item()
        return [condition if body.name == BRANCHES[0] else z3.Not(condition)]
    if step.node.op == "Loop":
        trips, going = (*step.operands, None, None)[:2]
        return [*([encoding[trips].item() > 0] if trips else []), *([encoding[going].item()] if going else [])]
    length = trips_of(step.node, [term and encoding.values.get(term, term.value) for term in step.operands])
    return [] if length is None else [encoding.solver.size(length) > 0]
