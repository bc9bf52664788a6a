"""One case of a campaign: make its graph, run the passes on it, and reduce what fails."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv import Verdict
from npulab.equiv.checker import ordinary_inputs
from npulab.fuzz.bug_report import reduce
from npulab.fuzz.findings import Finding
from npulab.fuzz.generator import LEAST_SIZE, random_graph
from npulab.fuzz.mutants import KINDS, mutate
from npulab.fuzz.onnx_function import InvalidModelError, UnreadableModelError, as_exported
from npulab.fuzz.shrinking import shrink
from npulab.hw_model import Chip
from npulab.ir import Graph, Shapes, input_shapes
from npulab.passes import PassError, PostcheckError, PrecheckError, optimize
from npulab.passes.pipeline import PassLike
from npulab.support.errors import NpulabError

_SHRINKING_ATTEMPTS = 60
_MUTATION_ATTEMPTS = 200
_NAMES_AND_NUMBERS = re.compile(r"""'[^']*'|"[^"]*"|\[[^]]*]|(?<=name: )\S+|(?<!\.py:)(?<!\d)-?\d[\d.,e+-]*""")


@dataclass(frozen=True)
class Failure:
    kind: str
    pass_name: str
    reason: str
    verdict: Verdict | None = None
    pair: tuple[Graph, Graph] | None = None

    @property
    def symptom(self) -> tuple[str, ...]:
        """What must stay the same while the graph shrinks."""
        if self.kind in ("different", "less accurate"):
            return self.kind, self.pass_name
        return self.kind, self.pass_name, _NAMES_AND_NUMBERS.sub("", "" if self.verdict is not None else self.reason)


@dataclass(frozen=True)
class Trial:
    """All that a worker needs. A case's outcome depends on this and its number alone."""

    passes: Sequence[PassLike] | None
    models: Sequence[Graph]
    seed: int
    to: str
    chip: Chip
    shapes: Shapes
    special_values: bool
    through_onnx: bool = False

    def __call__(self, case: int) -> Finding | str:
        """A finding, or else "equivalent", "unchanged" or "skipped"."""
        graph = self.graph(case)
        outcome = self.outcome(graph)
        if isinstance(outcome, str):
            return outcome
        if self.models and not self._is_valid(graph):
            return "skipped"
        failures = [outcome]

        def still_fails(smaller: Graph) -> bool:
            found = self.outcome(smaller)
            if isinstance(found, str) or found.symptom != outcome.symptom or not self._is_valid(smaller):
                return False
            failures.append(found)
            return True

        graph = shrink(graph, still_fails, _SHRINKING_ATTEMPTS)
        return _finding(failures[-1], graph, case)

    def graph(self, case: int) -> Graph:
        return as_exported(self._drawn(case)) if self.through_onnx else self._drawn(case)

    def _drawn(self, case: int) -> Graph:
        """A random graph; or one of the models, the first time as it is, and then with up to three changes."""
        if not self.models:
            return random_graph(self.seed, case)
        graph, rng = self.models[case % len(self.models)], np.random.default_rng([self.seed, case])
        choose = random.Random(f"{self.seed}/{case}").choice
        changes = choose((1, 2, 3)) if case >= len(self.models) else 0
        for _ in range(_MUTATION_ATTEMPTS):
            if changes and graph.nodes and (mutant := mutate(graph, choose(graph.nodes), choose([*KINDS]), rng)):
                graph, changes = mutant.graph, changes - 1
        return graph

    def outcome(self, graph: Graph) -> Failure | str:
        try:
            result = optimize(
                graph,
                self.passes,
                to=self.to,
                chip=self.chip,
                shapes=self._shapes(graph),
                strict=True,
                special_values=self.special_values,
                seed=self.seed,
            )
        except PassError as error:
            is_refusal = isinstance(error, PrecheckError) and isinstance(error.__cause__, NpulabError)
            return "skipped" if is_refusal and error.graph is graph else _failure(error)
        except Exception as error:  # a fault of the checker is a finding too, and says nothing about the pass
            return Failure("inconclusive", "", f"the check failed: {type(error).__name__}: {error}")
        if result.verdict is not None and result.verdict.status != "equivalent":
            return Failure("inconclusive", "", result.verdict.reason, result.verdict, (graph, result.graph))
        return "unchanged" if result.graph is graph else "equivalent"

    def _shapes(self, graph: Graph) -> Shapes | None:
        given = {value.name: self.shapes[value.name] for value in graph.inputs if value.name in self.shapes}
        return (given or None) if self.to == "graph" else input_shapes(graph, given, LEAST_SIZE)

    def _is_valid(self, graph: Graph) -> bool:
        """A mutation or a cut can leave a graph that rejects every input. No pass is to blame for that."""
        try:
            ordinary_inputs(graph, self._shapes(graph), self.seed)
        except NpulabError:
            return False
        return True


def _failure(error: PassError) -> Failure:
    if error.verdict is not None and error.rejected is not None:
        kind: str = "less accurate" if error.verdict.status == "equivalent" else error.verdict.status
        return Failure(kind, error.pass_name, error.reason, error.verdict, (error.graph, error.rejected))
    if isinstance(error, PostcheckError) or isinstance(error.__cause__, InvalidModelError):
        return Failure("invalid", error.pass_name, error.reason)
    kind = "inconclusive" if isinstance(error.__cause__, UnreadableModelError) else "crash"
    return Failure(kind, error.pass_name, error.reason)


def _finding(failure: Failure, graph: Graph, case: int) -> Finding:
    finding = Finding(failure.kind, failure.pass_name, failure.reason, graph, (case,), failure.symptom)
    if failure.verdict is None or failure.pair is None:
        return finding
    (before, after), verdict = failure.pair, failure.verdict
    # Ops that only lead to the fault, or show it, are on both sides, and do not make it another fault.
    ops = _rewritten(before, after) or {node.op for node in before.nodes}
    if verdict.status == "different":
        small = reduce(before, after, verdict)
        before, after, verdict = small.before, small.after, small.verdict
    return replace(finding, key=(*finding.key, *sorted(ops)), before=before, after=after, verdict=verdict)


def _rewritten(before: Graph, after: Graph) -> set[str]:
    old, new = ([node.op for node in graph.nodes] for graph in (before, after))
    return {op for op in old if old.count(op) > new.count(op)}
