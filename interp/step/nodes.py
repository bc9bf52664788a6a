"""Step mode: node by node, with every op rounded to its dtype. This is the meaning of the IR."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, finalize

import jax
import numpy as np

from npulab.interp.backend.flat import LARGE, run_flat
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
from npulab.interp.backend.product import ROW_MULTIPLE
from npulab.interp.backend.xla import executable, signature_of, to_numpy
from npulab.interp.step.layout import run_in_layouts
from npulab.ir import Array, Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.weights import require_weights
from npulab.ir.core import dtypes
from npulab.ir.core.definition import unsupported_forms
from npulab.ir.core.layout import uses_layouts
from npulab.support.errors import ExecutionError, UnsupportedError

_CALLS: WeakKeyDictionary[Node, tuple[list[int], dict[object, Call]]] = WeakKeyDictionary()
_CALLS_A_NODE = 64
_NATIVE_FLOATS = frozenset({dtypes.FLOAT32, dtypes.FLOAT64})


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
    return tuple(map(to_numpy, _start(node, operands, wide)))


def _start(node: Node, operands: Sequence[Tensor], wide: bool) -> Sequence[Tensor]:
    """Like `run_node`, but operands and results may be JAX arrays on which XLA is still at work."""
    if uses_layouts(node):
        return run_in_layouts(run_node, node, _on_host(operands), wide)
    call = call_for(node, operands, wide)
    chosen = call.implementation
    if _is_one_program(call, operands):
        return executable(apply, call, signature_of(operands))(*operands)  # type: ignore[no-any-return]
    if not has_trait(node, Trait.SHAPE_ONLY):
        operands = _on_host(operands)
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


def _on_host(operands: Sequence[Tensor]) -> list[Any]:
    return [each if each is None or type(each) is np.ndarray else to_numpy(each) for each in operands]


def _is_one_program(call: Call, operands: Sequence[Tensor]) -> bool:
    """Whether the node is large arithmetic that needs nothing of the host, so that the next need not wait for it."""
    chosen = call.implementation
    if call.op == "MatMul":
        # Other products are padded to share their programs.
        fits = operands[1].ndim == 2 and operands[0].ndim >= 2 and math.prod(call.shape[:-1]) % ROW_MULTIPLE == 0
    else:
        fits = chosen.runs == "flat" and not chosen.step
    # The guards of elementwise ops concern integers alone.
    return (
        fits
        and math.prod(call.shape) >= LARGE
        and all(each is not None and each.size and each.dtype in _NATIVE_FLOATS for each in operands)
    )


def call_for(node: Node, operands: Sequence[Tensor], wide: bool) -> Call:
    """`make_call`, remembered. Of an operand that is not static it needs the shape alone."""
    shapes = tuple([None if operand is None else operand.shape for operand in operands])
    if (remembered := _CALLS.get(node)) is None:
        remembered = _CALLS[node] = static_positions(node), {}
    positions, calls = remembered
    statics = tuple([(operands[index].dtype, operands[index].tobytes()) for index in positions])
    if (key := (shapes, statics, wide)) not in calls:
        if len(calls) > _CALLS_A_NODE:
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
    """Wide copies of weights, each kept for as long as its weight lives, up to a total size."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.copies: dict[int, Array] = {}

    def get(self, weight: Array) -> Array:
        if (copy := self.copies.get(id(weight))) is not None:
            return copy
        copy = widen(weight)
        # A run reads its weights in a cycle, so evicting old copies for new ones would never give a hit.
        if copy is not weight and copy.nbytes <= self.room:
            copy.flags.writeable = False
            self.copies[id(weight)] = copy
            self.room -= copy.nbytes
            finalize(weight, self._drop, id(weight))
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
    env: dict[str, Tensor] = {name: widen(array) if wide else array for name, array in inputs.items()}

    def read(value: Value) -> Tensor:
        return env[value.name] if value.data is None else read_constant(value, wide)

    with running():
        for node in graph.nodes:
            results = _start(node, [None if value is None else read(value) for value in node.inputs], wide)
            env.update((value.name, result) for value, result in zip(node.outputs, results) if uses[value.name])
            for value in node.operands:
                uses[value.name] -= 1
                if not uses[value.name]:
                    env.pop(value.name, None)
    return {name: to_numpy(read(graph.values[name])) for name in wanted}
