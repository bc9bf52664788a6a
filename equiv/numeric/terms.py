"""Values hashed by structure, so that two graphs share whatever they have in common."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, final

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.control import run_metered
from npulab.equiv.numeric.deadline import require_time
from npulab.interp import run_node
from npulab.ir import Array, Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.discontinuity import is_discontinuous
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.marks import OFFSET
from npulab.support.errors import ExecutionError

_clock = itertools.count()


@final
@dataclass(eq=False, slots=True)
class Term:
    """An input, a constant, or a result of a step. `value` is the first value seen with this structure."""

    value: Value
    step: Operation | None = None
    # The term under which arrays are cached, once a pass has shown the two to match.
    stand_in: Term | None = None
    # Of a constant that was evaluated here: a result of a step on other constants, which has these elements.
    folded_from: Term | None = None
    order: int = field(default_factory=_clock.__next__)

    @property
    def data(self) -> Array | None:
        return self.value.data

    @property
    def is_real(self) -> bool:
        return self.value.dtype in dtypes.REALS


@final
@dataclass(eq=False, slots=True)
class Operation:
    node: Node
    operands: tuple[Term | None, ...]
    # Equal for steps that give the same results from the same operands.
    function: object
    results: tuple[Term, ...] = ()
    order: int = field(default_factory=_clock.__next__)
    reads: list[Term] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = [term for term in self.operands if term is not None]

    @property
    def is_discontinuous(self) -> bool:
        return is_discontinuous(self.node) or has_trait(self.node, Trait.CONTROL)


Arrays: TypeAlias = Mapping[Term, Array]
Runner: TypeAlias = Callable[[Operation, list[Array | None]], Sequence[Array]]


class Terms:
    """The table that gives equal structures the same term."""

    def __init__(self) -> None:
        self._inputs: dict[tuple[str, object], Term] = {}
        self._steps: dict[object, tuple[Term, ...]] = {}
        self._without_data: dict[object, Term] = {}
        self._by_identity: dict[int, tuple[Array, Term]] = {}
        self._by_sample: dict[object, list[Term]] = defaultdict(list)

    def input(self, value: Value) -> Term:
        return self._inputs.setdefault((value.name, value.dtype), Term(value))

    def constant(self, value: Value) -> Term:
        """One without data is a leaf, as an input is, and equals only itself."""
        if (data := value.data) is None:
            return self._without_data.setdefault((value.identity, value.type), Term(value))
        if id(data) not in self._by_identity:
            # A few elements find the candidates, so weights are compared once and never hashed.
            sample = data.flat[:: max(data.size // 61, 1)].tobytes()
            bucket = self._by_sample[data.dtype, data.shape, sample]
            term = next((each for each in bucket if same_bits(each.data, data)), None)
            if term is None:
                bucket.append(term := Term(value))
            self._by_identity[id(data)] = data, term
        return self._by_identity[id(data)][1]

    def results(self, node: Node, operands: Sequence[Term | None]) -> tuple[Term, ...]:
        """The terms of a node's outputs. What depends on no input is evaluated, in its declared dtypes."""
        if node.op == "Identity" and operands[0]:
            return (operands[0],)
        layouts = tuple(value.type if value.type.origin else None for value in (*node.operands, *node.outputs))
        # Marks carry meaning only for the lower levels' ops, whose names have a prefix; offsets only in memory mode.
        marks = fingerprint((node.marks, *({**v.marks, OFFSET: 0} for v in node.outputs))) if "." in node.op else None
        function = node.op, fingerprint(node.attrs), layouts, marks
        if (key := (function, tuple(operands))) not in self._steps:
            step = Operation(node, tuple(operands), function)
            step.results = tuple(Term(value, step) for value in node.outputs)
            self._steps[key] = self._folded(step) or step.results
        return self._steps[key]

    def _folded(self, step: Operation) -> tuple[Term, ...] | None:
        if any(term.data is None for term in step.reads):
            return None
        given = sum(term.value.type.nbytes for term in step.reads)
        made = sum(value.type.nbytes for value in step.node.outputs if value.type.is_static)
        if made > 8 * given + tuning.LARGEST_FOLD_GROWTH:
            return None
        try:
            arrays = run_node(step.node, [term and term.data for term in step.operands])
        except ExecutionError:
            return None
        for array in arrays:
            array.flags.writeable = False
        terms = tuple(self.constant(Value.of(value.name, array)) for value, array in zip(step.node.outputs, arrays))
        for term, result in zip(terms, step.results):
            if term.order > result.order:
                term.folded_from = result
        return terms


def same_bits(a: Array | None, b: Array) -> bool:
    bits = f"u{b.itemsize}"
    return a is not None and a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


class Side:
    """One graph as terms. Nodes that no output needs are left out."""

    def __init__(self, graph: Graph, terms: Terms, inputs: Sequence[Term] | None = None) -> None:
        """`inputs` binds a body to the terms that its holder hands to it."""
        needed = {value.name for value in graph.outputs}
        nodes = []
        for node in reversed(graph.nodes):
            if any(value.name in needed for value in node.outputs):
                needed.update(value.name for value in node.operands)
                nodes.append(node)
        self.graph = replace(graph, nodes=tuple(reversed(nodes))) if len(nodes) < len(graph.nodes) else graph
        self.inputs = [terms.input(value) for value in graph.inputs] if inputs is None else list(inputs)
        self.terms = {value.name: term for value, term in zip(graph.inputs, self.inputs)}
        self.terms.update((name, terms.constant(value)) for name, value in self.graph.constants.items())
        for node in self.graph.nodes:
            results = terms.results(node, [value and self.terms[value.name] for value in node.inputs])
            self.terms.update(zip((value.name for value in node.outputs), results))
        self.outputs = [self.terms[value.name] for value in graph.outputs]
        # This graph's own first value for each term: it has this graph's names and inferred shapes.
        self.values = {term: self.graph.values[name] for name, term in reversed(self.terms.items())}

    def named(self, feeds: Arrays) -> dict[str, Array]:
        return {value.name: feeds[term] for value, term in zip(self.graph.inputs, self.inputs)}


def cone(roots: Iterable[Term], is_leaf: Callable[[Term], bool]) -> tuple[list[Operation], list[Term]]:
    """The steps behind the roots in running order, and the leaves, other than constants, at which they start."""
    steps: set[Operation] = set()
    leaves: set[Term] = set()
    pending = list(roots)
    while pending:
        term = pending.pop()
        if term.data is not None:
            continue
        if term.step is None or is_leaf(term):
            leaves.add(term)
        elif term.step not in steps:
            steps.add(term.step)
            pending += term.step.reads
    return sorted(steps, key=lambda step: step.order), sorted(leaves, key=lambda term: term.order)


def declared(step: Operation, operands: list[Array | None]) -> Sequence[Array]:
    return run_metered(step.node, operands).results


def evaluate(
    steps: Sequence[Operation], env: dict[Term, Array], keep: Collection[Term], run: Runner = declared
) -> None:
    """Run steps into `env`, which already holds their leaves. What is not to be kept goes after its last use."""
    uses = Counter(term for step in steps for term in step.reads)
    for step in steps:
        require_time()
        results = run(step, [term and read(env, term) for term in step.operands])
        for term, array in zip(step.results, results):
            if uses[term] or term in keep:
                env.setdefault(term, array)
        for term in step.reads:
            uses[term] -= 1
            if not uses[term] and term not in keep:
                env.pop(term, None)


def read(env: Arrays, term: Term) -> Array:
    return env[term] if term.data is None else term.data
