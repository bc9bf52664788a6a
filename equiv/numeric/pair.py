"""Two computations on the same leaves: a whole graph before and after, or one changed region."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from npulab.equiv.numeric.control import TooManyRoundsError
from npulab.equiv.numeric.runs import Perturbed, holds_rounded_numbers, may_be_rounded
from npulab.equiv.numeric.terms import Arrays, Operation, Runner, Term, cone, declared, evaluate, read
from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.analysis.discontinuity import is_discontinuous
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint
from npulab.support.errors import ExecutionError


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
        return Perturbed(number, *self._rounded, self._rounded_within)

    @cached_property
    def _rounded(self) -> tuple[set[Term], set[Operation]]:
        """What a fold may have rounded, or may have consumed: the constants and attributes of one side alone."""
        old, new = ({term for step in steps for term in step.reads} for steps in (self.old_steps, self.new_steps))
        thresholds = {term for step in self.changed_steps if _compares(step) for term in step.reads}
        constants = {term for term in (old ^ new) - thresholds if term.data is not None and may_be_rounded(term.data)}
        old_ops, new_ops = ({_op_of(step) for step in steps} for steps in (self.old_steps, self.new_steps))
        steps = {
            step for step in self.changed_steps if holds_rounded_numbers(step) and _op_of(step) in old_ops ^ new_ops
        }
        return constants, steps

    @cached_property
    def _rounded_within(self) -> set[Value]:
        """The like for the constants in the bodies of branches and loops."""
        old, new = (_nodes_within(steps) for steps in (self.old_steps, self.new_steps))
        keys = {
            value: fingerprint(value.data)
            for node in (*old, *new)
            for value in node.operands
            if value.data is not None and may_be_rounded(value.data)
        }
        common = set.intersection(
            *({keys.get(value) for node in nodes for value in node.operands} for nodes in (old, new))
        )
        tests = [node for node in (*old, *new) if is_discontinuous(node) and node.output.dtype == dtypes.BOOL]
        return {value for value, key in keys.items() if key not in common} - {
            v for node in tests for v in node.operands
        }

    @cached_property
    def can_flip(self) -> bool:
        """Whether rounding noise can grow into a whole step somewhere in what changed."""
        nodes = [*(step.node for step in self.changed_steps), *_nodes_within(self.changed_steps)]
        return any(
            is_discontinuous(node) and any(value.dtype in dtypes.REALS for value in node.operands) for node in nodes
        )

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


def _compares(step: Operation) -> bool:
    return step.is_discontinuous and step.results[0].value.dtype == dtypes.BOOL


def _op_of(step: Operation) -> object:
    return step.node.op, fingerprint(step.node.attrs)
