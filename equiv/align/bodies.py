"""The graphs within If, Loop and Scan as terms, so that what changed in there is found as it is outside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from npulab.equiv import tuning
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.numeric.control import observe_rounds
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Arrays, Operation, Side, Term, Terms, cone
from npulab.ir import Array, Graph, TensorType, Trait, Value, has_trait
from npulab.ir.analysis.inference import map_values
from npulab.ir.core.graph import fingerprint
from npulab.support.errors import ExecutionError, LimitError


@dataclass(frozen=True, eq=False)
class Body:
    """One graph of a step, with its captures bound to the terms outside."""

    step: Operation
    name: str
    side: Side
    outer: Body | None

    @property
    def graph(self) -> Graph:
        return self.step.node.subgraphs[self.name]

    @property
    def path(self) -> tuple[Body, ...]:
        """The bodies from the outermost down to this one."""
        return (*self.outer.path, self) if self.outer else (self,)

    @cached_property
    def steps(self) -> list[Operation]:
        return cone(self.side.outputs, set(self.side.inputs).__contains__)[0]

    def __str__(self) -> str:
        return f"the {self.name.replace('_', '-')} of {self.step.node.name}"


def bodies_of(steps: Iterable[Operation], terms: Terms, outer: Body | None = None) -> Iterator[Body]:
    """Every body of the steps, nested ones too. What a loop carries is a term that goes by its place and depth."""
    for step in steps:
        for name, graph in step.node.subgraphs.items() if has_trait(step.node, Trait.CONTROL) else ():
            count = len(graph.inputs) if step.node.op == "If" else step.node.attrs["num_captures"]
            depth = len(outer.path) if outer else 0
            carried = [
                terms.input(Value(f"round {depth}/{place}: {value.type}", value.type))
                for place, value in enumerate(graph.inputs[: len(graph.inputs) - count])
            ]
            body = Body(step, name, Side(graph, terms, [*carried, *step.reads[len(step.reads) - count :]]), outer)
            yield body
            yield from bodies_of(body.steps, terms, body)


def changed_bodies(pair: Pair, terms: Terms) -> list[Body]:
    """The bodies that compute something which no body of the other side does."""
    old, new = (list(bodies_of(steps, terms)) for steps in (pair.old_steps, pair.new_steps))

    def meaning(body: Body) -> object:
        # A branch is the same wherever it stands, but a loop's rounds depend on what it starts from.
        loops = [each.step for each in body.path if each.step.node.op != "If"]
        starts = [step.operands[: len(step.operands) - step.node.attrs["num_captures"]] for step in loops]
        return tuple(body.side.outputs), tuple(starts), tuple(map(_settings, loops))

    common = set(map(meaning, old)) & set(map(meaning, new))
    return [body for body in (*new, *old) if meaning(body) not in common]


def twins(pair: Pair) -> list[tuple[Operation, Operation]]:
    """The old and new control steps that stand in each other's place."""
    old, new = (
        [step for step in steps if has_trait(step.node, Trait.CONTROL)] for steps in (pair.old_steps, pair.new_steps)
    )
    return [(a, b) for a, b in zip(old, new) if len(old) == len(new) and _settings(a) == _settings(b)]


def _settings(step: Operation) -> object:
    others = {name: item for name, item in step.node.attrs.items() if name != "num_captures"}
    return step.node.op, fingerprint({name: item for name, item in others.items() if not isinstance(item, Graph)})


@dataclass(frozen=True, eq=False)
class BodyPair:
    """Two bodies as graphs of their own with the same inputs, so that they are checked like any others."""

    old: Body
    new: Body
    before: Graph
    after: Graph
    # The name that each term has as an input of both.
    names: dict[Term, str]

    def rounds(self, sample: Sample) -> list[dict[str, Array]]:
        """The inputs that the first graph gives its body on a sample, round by round."""
        step, seen = self.old.step, list[dict[str, Array]]()

        def observe(body: Graph, inputs: Mapping[str, Array]) -> None:
            if body.digest == self.old.graph.digest and len(seen) < tuning.KEPT_ROUNDS:
                given = zip(self.old.side.inputs, inputs.values())
                seen.append({self.names[term]: array for term, array in given if term in self.names})

        try:
            values = sample.values(step.reads)
            observe_rounds(step.node, [term and values[term] for term in step.operands], observe)
        except (RejectedError, ExecutionError, LimitError):
            return []
        return seen

    def outside(self, feeds: Mapping[str, Array]) -> Arrays:
        """The values of the holder's operands that make a body start on these inputs."""
        operands = self.old.step.operands[self.old.step.node.op == "If" :]
        given = zip(self.old.side.inputs, operands)
        return {outer: feeds[self.names[term]] for term, outer in given if outer and term in self.names}


def paired_bodies(old: Operation, new: Operation, terms: Terms) -> Iterator[BodyPair | None]:
    """For each body that changed, the two as a pair; or None where the second reads what the first does not."""
    firsts, seconds = ({b.name: b for b in bodies_of([step], terms) if b.outer is None} for step in (old, new))
    for name, first in firsts.items():
        second = seconds[name]
        if first.side.outputs == second.side.outputs:
            continue
        used = [cone(body.side.outputs, set(body.side.inputs).__contains__)[1] for body in (first, second)]
        given = {term: value for term, value in zip(first.side.inputs, first.graph.inputs) if term.data is None}
        if len(first.side.outputs) != len(second.side.outputs) or not given.keys() >= set(used[1]):
            yield None
            continue
        inputs = {
            term: Value(f"input {number}", TensorType(value.dtype, value.shape))
            for number, (term, value) in enumerate(given.items())
            if term in used[0] or term in used[1]
        }
        names = {term: value.name for term, value in inputs.items()}
        yield BodyPair(first, second, _closed(first, inputs), _closed(second, inputs), names)


def _closed(body: Body, inputs: dict[Term, Value]) -> Graph:
    bound = {
        value.name: inputs.get(term) or (value if term.data is None else Value.of(value.name, term.data))
        for value, term in zip(body.graph.inputs, body.side.inputs)
    }
    return replace(
        map_values(body.side.graph, lambda value: bound.get(value.name, value)), inputs=tuple(inputs.values())
    )
