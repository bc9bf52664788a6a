"""Cuts a failing pair down to a few nodes and small shapes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.checker import AccuracyWarning, Checker, check
from npulab.equiv.inputs.settings import Settings
from npulab.equiv.numeric.band import VISIBLE
from npulab.equiv.numeric.judge import Provenance, Rules, judge
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Arrays, Side, Term, Terms, cone, evaluate
from npulab.equiv.verdict import Verdict
from npulab.interp import running
from npulab.ir import Array, Graph, GraphBuilder, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.marks import OPSET
from npulab.ir.ops.control import static_operands
from npulab.support.errors import InputError, NpulabError


@dataclass(frozen=True)
class Failing:
    """Two graphs, and inputs on which they differ."""

    before: Graph
    after: Graph
    feeds: Mapping[str, Array]


def reduce_pair(before: Graph, after: Graph, verdict: Verdict) -> tuple[Graph, Graph, Verdict]:
    """A smaller pair that still differs, with its own verdict. Where none is found, the pair as it was."""
    if verdict.status != "different" or verdict.counterexample is None or verdict.difference is None:
        raise InputError(f"only a pair that is different can be reduced; this one is {verdict.status}")
    before, after = verdict.graphs or (before, after)
    kind = verdict.difference.kind
    rules = Rules(kind == "inexact", kind == "special", max_error=None if kind == "accuracy" else math.inf)
    with running():
        core = Checker(Settings(inputs=verdict.counterexample)).core(before, after, rules)
        if core is None:
            return before, after, verdict
        stages = [_as_graphs(*core, like=before, level=after.level)]
        attempts = iter(range(tuning.REDUCTIONS))
        for candidates in (_with_fewer_nodes, _with_smaller_shapes):
            while smaller := next((c for c, _ in zip(candidates(stages[-1]), attempts) if _differs(c, rules)), None):
                stages.append(smaller)
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        for stage in (stages[-1], stages[0]):
            small = check(stage.before, stage.after, rules.special_values, inputs=stage.feeds, exact=rules.exact)
            if small.status == "different":
                return stage.before, stage.after, small
    return before, after, verdict


def _as_pair(failing: Failing) -> tuple[Pair, dict[Term, Array]]:
    terms = Terms()
    before, after = Side(failing.before, terms), Side(failing.after, terms)
    return Pair(before.outputs, after.outputs), {before.terms[name]: array for name, array in failing.feeds.items()}


def _differs(failing: Failing, rules: Rules) -> bool:
    try:
        outcome = judge(*_as_pair(failing), rules, Provenance(everyday=True))
    except (RejectedError, NpulabError):
        return False
    finding = outcome.finding or outcome.ruin
    return finding is not None and finding.clarity >= VISIBLE


def _as_graphs(pair: Pair, arrays: Arrays, like: Graph, level: str, constants: Arrays | None = None) -> Failing:
    """Each side as a graph of its own, inferred afresh at the arrays' shapes."""

    def build(root: Term) -> Graph:
        builder = GraphBuilder(like.name, level)
        values: dict[Term, Value] = {}
        for term in pair.leaves:
            name = builder.value_names.fresh(term.value.name)
            stored = replace(term.value.type, shape=arrays[term].shape, elements=None)
            builder.inputs.append(values.setdefault(term, Value(name, stored)))

        def value_of(term: Term) -> Value:
            if term not in values:
                constant = builder.constant((constants or {}).get(term, term.data), name=term.value.name)
                values[term] = replace(constant, type=term.value.type) if term.value.type.origin else constant
            return values[term]

        for step in cone([root], pair.leaves.__contains__)[0]:
            node, operands = step.node, [term and value_of(term) for term in step.operands]
            names = [value.name for value in node.outputs]
            values |= zip(
                step.results, builder.add(node.op, operands, node.attrs, name=node.name, outputs=names).outputs
            )
        return replace(builder.build(result=value_of(root)), marks=opset)

    opset = {OPSET: like.marks[OPSET]} if OPSET in like.marks else {}
    before, after = build(pair.before[0]), build(pair.after[0])
    return Failing(before, after, {value.name: arrays[term] for value, term in zip(before.inputs, pair.leaves)})


def _with_fewer_nodes(failing: Failing) -> Iterator[Failing]:
    """Turn what both sides compute alike into inputs, or drop the same last op from both."""
    pair, env = _as_pair(failing)
    shared = [step for step in pair.before_steps if step in pair.shared]
    evaluate(shared, env, {*env, *(term for step in shared for term in step.results)})
    for step in reversed(shared):
        if step.results[0].value.elements is None:
            leaves = {*pair.leaves, *step.results}
            yield _as_graphs(Pair(pair.before, pair.after, leaves), env, failing.before, failing.after.level)
    old, new = pair.before[0].step, pair.after[0].step
    if old and new and old.node.op == new.node.op and fingerprint(old.node.attrs) == fingerprint(new.node.attrs):
        unlike = [(a, b) for a, b in zip(old.operands, new.operands) if a is not b]
        if len(unlike) == 1 and (a := unlike[0][0]) and (b := unlike[0][1]) and (a.step or b.step):
            yield _as_graphs(Pair([a], [b]), env, failing.before, failing.after.level)


def _with_smaller_shapes(failing: Failing) -> Iterator[Failing]:
    """Cut all axes of one size at once, since those tend to belong together, or else one axis of one tensor."""
    pair, feeds = _as_pair(failing)
    constants = {term: term.data for step in pair.steps for term in step.reads if term.data is not None}
    listed = {
        term
        for step in pair.steps
        for place in static_operands(step.node)
        if has_trait(step.node, Trait.MOVEMENT) and place < len(step.operands) and (term := step.operands[place])
    }
    tensors = {term: array for term, array in (feeds | constants).items() if term not in listed}
    axes = [(term, axis) for term, array in tensors.items() for axis, size in enumerate(array.shape) if size > 1]
    sizes = sorted({tensors[term].shape[axis] for term, axis in axes}, reverse=True)
    groups = [[(term, axis) for term, axis in axes if tensors[term].shape[axis] == size] for size in sizes]
    for group in (*groups, *([each] for each in axes)):
        size = tensors[group[0][0]].shape[group[0][1]]
        for window in _windows(size):
            cut = dict(tensors)
            for term, axis in group:
                cut[term] = np.take(cut[term], window, axis)
            for term in listed & constants.keys():
                is_sizes = constants[term].dtype in dtypes.INDICES and len(group) > 1
                cut[term] = (
                    np.where(constants[term] == size, len(window), constants[term]) if is_sizes else constants[term]
                )
            try:
                yield _as_graphs(pair, feeds | cut, failing.before, failing.after.level, cut)
            except NpulabError:
                break


def _windows(size: int) -> Sequence[range]:
    half = (size + 1) // 2
    return list(dict.fromkeys([range(min(2, half)), range(half), range(size - half, size)]))
