"""A run in step mode that shows each node's operands and results, in bodies too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from npulab.interp import run_node
from npulab.interp.step.control import BODY_RUNNER
from npulab.ir import Array, Graph, Node, Trait, Value, has_trait


class Executed(NamedTuple):
    node: Node
    # The fused op in whose body the node lies, or else the node itself.
    owner: Node
    operands: Sequence[Array | None]
    # Each is an object of its own, which its readers get. A node that holds a graph hands on those of its body.
    results: Sequence[Array]


def trace(
    graph: Graph, inputs: Mapping[str, Array], visit: Callable[[Executed], None], owner: Node | None = None
) -> dict[str, Array]:
    """Call it inside `running()`. A node that holds a graph is visited after the nodes in there."""
    env = dict(inputs)
    uses = Counter(value.name for value in graph.outputs) + Counter({k: len(v) for k, v in graph.consumers.items()})

    def read(value: Value) -> Array:
        return env[value.name] if value.data is None else value.data

    for node in graph.nodes:
        operands = [None if value is None else read(value) for value in node.inputs]
        results: Sequence[Array]
        if body := node.decomposition:
            given = dict(zip((value.name for value in body.inputs), (each for each in operands if each is not None)))
            made = trace(body, given, visit, owner or node)
            results = [made[value.name] for value in body.outputs]
        elif has_trait(node, Trait.CONTROL):
            token = BODY_RUNNER.set(lambda inner, feeds, wide: trace(inner, feeds, visit, owner))
            try:
                results = run_node(node, operands)
            finally:
                BODY_RUNNER.reset(token)
        else:
            results = [result.view() for result in run_node(node, operands)]
        visit(Executed(node, owner or node, operands, results))
        env.update((value.name, result) for value, result in zip(node.outputs, results) if uses[value.name])
        for value in node.operands:
            uses[value.name] -= 1
            if not uses[value.name]:
                env.pop(value.name, None)
    return {value.name: read(value) for value in graph.outputs}
