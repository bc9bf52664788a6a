"""Runs a node that holds graphs, while seeing which of them run and counting their rounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from npulab.equiv import tuning
from npulab.equiv.numeric.deadline import require_time
from npulab.interp import run_node, run_steps
from npulab.interp.step.control import BODY_RUNNER
from npulab.ir import Array, Graph, Node, Trait, has_trait
from npulab.ir.core.graph import fingerprint
from npulab.support.errors import LimitError

Observer: TypeAlias = Callable[[Graph, Mapping[str, Array]], None]


class TooManyRoundsError(LimitError):
    """The loops ran for longer than a trial may."""


@dataclass
class Patience:
    """The rounds that a loop may take beyond what its operands explain. Each run that does not end halves them."""

    spare: int = tuning.SPARE_ROUNDS

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For trying whether the first graph takes an input. Outside it, each run has all the spare rounds."""
        token = _PATIENCE.set(self)
        try:
            yield
        finally:
            _PATIENCE.reset(token)


@dataclass(frozen=True)
class Run:
    # Empty where it had not ended after its rounds.
    results: Sequence[Array]
    rounds: int = 0
    # The digests of the graphs within the node that ran.
    bodies: frozenset[bytes] = frozenset()


_PATIENCE: ContextVar[Patience | None] = ContextVar("patience", default=None)
_KEPT: WeakKeyDictionary[Node, dict[object, Run]] = WeakKeyDictionary()


def run_metered(node: Node, operands: Sequence[Array | None], wide: bool = False) -> Run:
    """Like `run_node`. Loops are slow and trials repeat their operands, so the last few runs of each are kept."""
    if not (node.attrs and has_trait(node, Trait.CONTROL)):
        return Run(run_node(node, operands, wide))
    patience = _PATIENCE.get() or Patience()
    allowed = patience.spare + _expected_rounds(node, operands)
    kept, key = _KEPT.setdefault(node, {}), _fits(operands) and (wide, fingerprint(tuple(operands)))
    run = kept.pop(key, None)
    if run is None or (not run.results and run.rounds < allowed):
        run = _run(node, operands, wide, allowed, lambda body, inputs: None)
    if key and _fits(run.results):
        kept[key] = run
        if len(kept) > tuning.KEPT_RUNS:
            del kept[next(iter(kept))]
    if not run.results or run.rounds > allowed:
        patience.spare = max(patience.spare // 2, tuning.FEWEST_SPARE_ROUNDS)
        raise TooManyRoundsError(f"{node!r} had not ended after {allowed:,} rounds")
    return run


def observe_rounds(node: Node, operands: Sequence[Array | None], observe: Observer) -> None:
    """`observe` is given each body that runs, with its inputs."""
    _run(node, operands, False, tuning.SPARE_ROUNDS + _expected_rounds(node, operands), observe)


def _fits(arrays: Sequence[Array | None]) -> bool:
    return sum(array.nbytes for array in arrays if array is not None) <= tuning.BYTES_A_KEPT_RUN


def _run(node: Node, operands: Sequence[Array | None], wide: bool, allowed: int, observe: Observer) -> Run:
    bodies: list[bytes] = []

    def run_body(body: Graph, inputs: Mapping[str, Array], wide: bool) -> dict[str, Array]:
        require_time()
        if len(bodies) == allowed:
            raise TooManyRoundsError
        bodies.append(body.digest)
        observe(body, inputs)
        return run_steps(body, inputs, wide=wide)

    token = BODY_RUNNER.set(run_body)
    try:
        return Run(run_node(node, operands, wide), len(bodies), frozenset(bodies))
    except TooManyRoundsError:
        return Run((), allowed)
    finally:
        BODY_RUNNER.reset(token)


def _expected_rounds(node: Node, operands: Sequence[Array | None], longest: int = 0) -> int:
    """Each loop may walk the longest axis, or count to a number that the graph or its operands hold."""
    longest = max([longest, *(size for array in operands if array is not None for size in array.shape)])
    counts = [longest]
    if node.op == "Loop" and node.inputs and (trips := node.inputs[0]):
        given = operands[0].item() if operands and operands[0] is not None else (trips.elements or (0,))[0]
        # Exporters write a huge count for a loop that ends by its condition.
        counts += [given] if isinstance(given, int) and given <= tuning.LARGEST_BOUND else []
    holders = [inner for body in node.subgraphs.values() for inner in body.nodes if inner.subgraphs]
    each_round = 1 + sum(_expected_rounds(inner, (), longest) for inner in holders)
    return each_round if node.op == "If" else max(*counts, 1) * each_round
