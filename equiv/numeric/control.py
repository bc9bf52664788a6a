"""Runs a node that holds graphs, while seeing which of them run and counting their rounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from npulab.equiv import tuning
from npulab.equiv.numeric.deadline import require_time
from npulab.interp import run_node, run_steps
from npulab.interp.step.control import BODY_RUNNER
from npulab.ir import Array, Graph, Node, Trait, has_trait
from npulab.support.errors import LimitError

Observer: TypeAlias = Callable[[Graph, Mapping[str, Array]], None]


class TooManyRoundsError(LimitError):
    """The loops ran for longer than a trial may."""


def run_metered(
    node: Node, operands: Sequence[Array | None], wide: bool = False, observe: Observer | None = None
) -> Sequence[Array]:
    """Like `run_node`. `observe` is given each body that runs, with its inputs."""
    if not (node.attrs and has_trait(node, Trait.CONTROL)):
        return run_node(node, operands, wide)
    longest = max((size for array in operands if array is not None for size in array.shape), default=0)
    allowed = tuning.SPARE_ROUNDS + _expected_rounds(node, operands, longest)
    rounds = iter(range(allowed))

    def run_body(body: Graph, inputs: Mapping[str, Array], wide: bool) -> dict[str, Array]:
        require_time()
        if next(rounds, None) is None:
            raise TooManyRoundsError(f"{node!r} had not ended after {allowed:,} rounds")
        if observe:
            observe(body, inputs)
        return run_steps(body, inputs, wide=wide)

    token = BODY_RUNNER.set(run_body)
    try:
        return run_node(node, operands, wide)
    finally:
        BODY_RUNNER.reset(token)


def _expected_rounds(node: Node, operands: Sequence[Array | None], longest: int) -> int:
    """Each loop may walk the longest axis, or count to a number that the graph or its operands hold."""
    counts = [longest]
    if node.op == "Loop" and node.inputs and (trips := node.inputs[0]):
        given = operands[0].item() if operands and operands[0] is not None else (trips.elements or (0,))[0]
        # Exporters write a huge count for a loop that ends by its condition.
        counts += [given] if isinstance(given, int) and given <= tuning.LARGEST_BOUND else []
    holders = [inner for body in node.subgraphs.values() for inner in body.nodes if inner.subgraphs]
    each_round = 1 + sum(_expected_rounds(inner, (), longest) for inner in holders)
    return each_round if node.op == "If" else max(*counts, 1) * each_round
