"""Step mode: node by node, with every op rounded to its dtype. This is the meaning of the IR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize

import jax
import numpy as np

from npulab.interp.backend.flat import run_flat
from npulab.interp.backend.implementation import (
    IMPLEMENTATIONS,
    Call,
    Tensor,
    apply,
    make_call,
    rounded,
    static_positions,
)
from npulab.interp.backend.pieces import run_traced
from npulab.interp.backend.xla import to_numpy
from npulab.interp.step.layout import run_in_layouts
from npulab.ir import Array, Graph, Node, Value
from npulab.ir.analysis.weights import require_weights
from npulab.ir.core import dtypes
from npulab.ir.core.definition import unsupported_forms
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.layout import uses_layouts
from npulab.support.errors import ExecutionError, UnsupportedError

_MOST_CALLS = 1024


class _Calls(dict[object, Call]):
    """The calls of nodes that are alike but for their operands' contents, as those of a model's layers are."""

    def __init__(self, node: Node) -> None:
        self.positions = static_positions(node)


_CALLS: WeakKeyDictionary[Node, _Calls] = WeakKeyDictionary()
_SHARED_CALLS: WeakValueDictionary[object, _Calls] = WeakValueDictionary()


@contextmanager
def running() -> Iterator[None]:
    """The scope of all interpretation: true 64-bit types, and no warnings about infinities."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield


def require_implemented(graph: Graph) -> None:
    if lacking := [node for node in graph.walk() if IMPLEMENTATIONS.get(node) is None]:
        raise UnsupportedError(form for node in lacking for form in unsupported_forms(node))


def require_runnable(graph: Graph) -> None:
    require_implemented(graph)
    require_weights(graph, "running a graph")


def run_node(node: Node, operands: Sequence[Array | None], wide: bool = False) -> tuple[Array, ...]:
    """One node's results. Call it inside `running()`."""
    if uses_layouts(node):
        return tuple(run_in_layouts(run_node, node, operands, wide))
    return tuple(map(to_numpy, _results(node, call_for(node, operands, wide), operands)))


def _results(node: Node, call: Call, operands: Sequence[Array | None]) -> Sequence[Tensor]:
    chosen = call.implementation
    try:
        if chosen.guard:
            chosen.guard(call, *operands)
        if chosen.step:
            return rounded(call, chosen.step(call, *operands))
        if chosen.runs == "flat":
            return run_flat(call, operands)
        if chosen.runs == "host":
            return apply(call, *operands)
        return run_traced(call, operands)
    except ExecutionError as error:
        raise ExecutionError(f"{node!r}: {error}") from None


def call_for(node: Node, operands: Sequence[Tensor], wide: bool) -> Call:
    """`make_call`, remembered. Of an operand that is not static it needs the shape alone."""
    shapes = tuple([None if operand is None else operand.shape for operand in operands])
    if (calls := _CALLS.get(node)) is None:
        ports = tuple(value and value.dtype for value in node.inputs), len(node.outputs)
        # Equal bodies may differ in names, which errors show.
        likeness = object() if node.subgraphs else (node.op, fingerprint(node.attrs), ports)
        calls = _CALLS[node] = _SHARED_CALLS.setdefault(likeness, _Calls(node))
    statics = tuple([(operands[index].dtype, operands[index].tobytes()) for index in calls.positions])
    if (key := (shapes, statics, wide)) not in calls:
        if len(calls) > _MOST_CALLS:
            calls.clear()
        calls[key] = make_call(node, operands, wide)
    return calls[key]


def read_constant(value: Value, wide: bool) -> Array:
    assert value.data is not None
    return _WIDENED.get(value.data) if wide else value.data


def widen(array: Array) -> Array:
    if (dtype := dtypes.widened(array.dtype)) == array.dtype:
        return array
    wider = dtypes.aligned_empty(array.shape, dtype)
    wider[...] = array
    return wider


class _Widened:
    """Wide copies of weights, each kept from its second use for as long as its weight lives, up to a total size."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.copies: dict[int, Array | None] = {}

    def get(self, weight: Array) -> Array:
        if (copy := self.copies.get(id(weight))) is not None:
            return copy
        copy = widen(weight)
        if id(weight) not in self.copies:
            self.copies[id(weight)] = None
            finalize(weight, self._drop, id(weight))
        # A run reads its weights in a cycle, so evicting old copies for new ones would never give a hit.
        elif copy is not weight and copy.nbytes <= self.room:
            copy.flags.writeable = False
            self.copies[id(weight)] = copy
            self.room -= copy.nbytes
        return copy

    def _drop(self, key: int) -> None:
        if (copy := self.copies.pop(key, None)) is not None:
            self.room += copy.nbytes


_WIDENED = _Widened(room=2**29)


def run_steps(
    graph: Graph, inputs: Mapping[str, Array], *, wide: bool = False, keep: Collection[str] = ()
) -> dict[str, Array]:
    """The outputs, and after them the values named in `keep`. The rest are freed after their last use."""
    wanted = [*(value.name for value in graph.outputs), *keep]
    uses = Counter(wanted) + Counter({name: len(readers) for name, readers in graph.consumers.items()})
    env = {name: widen(array) if wide else array for name, array in inputs.items()}

    def read(value: Value) -> Array:
        return env[value.name] if value.data is None else read_constant(value, wide)

    with running():
        for node in graph.nodes:
            results = run_node(node, [None if value is None else read(value) for value in node.inputs], wide)
            env.update((value.name, result) for value, result in zip(node.outputs, results) if uses[value.name])
            for value in node.operands:
                uses[value.name] -= 1
                if not uses[value.name]:
                    env.pop(value.name, None)
    return {name: read(graph.values[name]) for name in wanted}
