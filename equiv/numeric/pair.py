"""Two computations on the same leaves: a whole graph before and after, or one changed region."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TypeVar

from npulab.equiv import tuning
from npulab.equiv.numeric.control import TooManyRoundsError
from npulab.equiv.numeric.runs import Perturbed, holds_rounded_numbers, may_be_rounded
from npulab.equiv.numeric.terms import Arrays, Operation, Runner, Term, cone, declared, evaluate, read
from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.analysis.discontinuity import can_flip, is_discontinuous
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint
from npulab.support.errors import ExecutionError

T = TypeVar("T", Term, Value)


class RejectedError(Exception):
    """The original does not run on these inputs, so they prove nothing."""


class Pair:
    def __init__(self, before: Sequence[Term], after: Sequence[Term], leaves: Collection[Term] = ()) -> None:
        self.before, self.after = list(before), list(after)
        self.before_steps, before_leaves = cone(before, leaves.__contains__)
        after_steps, after_leaves = cone(after, leaves.__contains__)
        self.shared = set(self.before_steps) & set(after_steps)
        self.new_steps = [step for step in after_steps if step not in self.shared]
        self.old_steps = [step for step in self.before_steps if step not in self.shared]
        self.changed_steps = self.old_steps + self.new_steps
        self.steps = self.before_steps + self.new_steps
        self.leaves = sorted({*before_leaves, *after_leaves}, key=lambda term: term.order)
        self._read_after = {term for step in self.new_steps for term in step.reads} | {*before, *after}

    def run(self, feeds: Arrays, runner: Runner = declared) -> tuple[list[Array], list[Array]]:
        """Both sides' outputs; what they share runs once. Any error but RejectedError is the after side's."""
        env = dict(feeds)
        try:
            evaluate(self.before_steps, env, self._read_after, runner)
        except (ExecutionError, TooManyRoundsError) as error:
            raise RejectedError(str(error)) from None
        evaluate(self.new_steps, env, {*self.before, *self.after}, runner)
        return [read(env, term) for term in self.before], [read(env, term) for term in self.after]

    def perturbed(self, number: int) -> Perturbed:
        return Perturbed(number, *self._rounded)

    @property
    def perturbations(self) -> int:
        """With nothing to nudge or to flip, float64's own rounding is all there is: one run each way shows it."""
        return tuning.PERTURBED_RUNS if self.can_flip or any(self._rounded) else 2

    @cached_property
    def _rounded(self) -> tuple[set[Term], set[Operation], set[Value]]:
        """What a fold may have rounded, or may have consumed: the constants and attributes of one side alone."""
        sides = self.old_steps, self.new_steps
        outside = _of_one_side([[(step.node, step.reads) for step in steps] for steps in sides], lambda term: term)
        within = _of_one_side(
            [[(node, node.operands) for node in _nodes_within(steps)] for steps in sides],
            lambda value: fingerprint(value.data),
        )
        old_ops, new_ops = ({_op_of(step) for step in steps} for steps in sides)
        steps = {
            step for step in self.changed_steps if holds_rounded_numbers(step) and _op_of(step) in old_ops ^ new_ops
        }
        return outside, steps, within

    @cached_property
    def can_flip(self) -> bool:
        """Whether rounding noise can grow into a whole step somewhere in what changed."""
        return any(can_flip(step.node) for step in self.changed_steps)

    @cached_property
    def adds(self) -> bool:
        """Whether something can cancel on the way."""
        return any(step.node.op in ("Add", "Sub", "Sum", "ReduceSum") for step in self.steps)

    @cached_property
    def divides(self) -> bool:
        """Whether the sign of a zero can become that of an infinity."""
        divisors = [step.operands[-1] for step in self.steps if step.node.op in ("Div", "Reciprocal")]
        powers = any(step.node.op == "Pow" for step in self.steps)
        return powers or any(term and term.data is None for term in divisors)

    @cached_property
    def inexact(self) -> set[Term]:
        """The terms that depend on a float leaf's elements, or on a rounded constant of the original."""
        reached = {term for term in self.leaves if term.value.dtype in dtypes.FLOATS}
        constants = {term for step in self.before_steps for term in step.reads}
        reached |= {term for term in constants if term.data is not None and may_be_rounded(term.data)}
        for step in self.steps:
            if not has_trait(step.node, Trait.SHAPE_ONLY) and not reached.isdisjoint(step.reads):
                reached.update(step.results)
        return reached


def _nodes_within(steps: Sequence[Operation]) -> list[Node]:
    holders = [step.node for step in steps if has_trait(step.node, Trait.CONTROL)]
    return [inner for node in holders for body in node.subgraphs.values() for inner in body.walk()]


def _of_one_side(sides: Sequence[Sequence[tuple[Node, Sequence[T]]]], key: Callable[[T], object]) -> set[T]:
    """Of the operands that two sides' nodes read, the rounded constants that one side lacks, but for thresholds."""
    old, new = (
        {each: key(each) for _, operands in side for each in operands if each.data is not None} for side in sides
    )
    common = set(old.values()) & set(new.values())
    thresholds = {each for side in sides for node, operands in side if _compares(node) for each in operands}
    alone = {each for each, its_key in (old | new).items() if its_key not in common} - thresholds
    return {each for each in alone if each.data is not None and may_be_rounded(each.data)}


def _compares(node: Node) -> bool:
    return (is_discontinuous(node) or has_trait(node, Trait.CONTROL)) and node.output.dtype == dtypes.BOOL


def _op_of(step: Operation) -> object:
    return step.node.op, fingerprint(step.node.attrs)
