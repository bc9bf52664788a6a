"""Ops that have a decomposition. Step mode runs the body, which is their meaning. Jit mode inlines it, unless the op
has a JAX kernel of its author's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npulab.interp.backend.implementation import Call, Tensor, implements
from npulab.interp.step.nodes import run_steps
from npulab.ir import OPS, Array, Graph, Node, Trait, dims
from npulab.ir.build.inlining import inlined
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.marks import MADE_FOR
from npulab.support.errors import ExecutionError, NpulabError

OWN_KERNELS: dict[str, Callable[..., Any]] = {}


def with_traceable_ops(graph: Graph, wide: bool) -> Graph:
    """A wide run takes the body, since a kernel may narrow inside."""
    return inlined(graph, lambda node: wide or not _has_own_kernel(node))


def _has_own_kernel(node: Node) -> bool:
    """A file may use the same name for another op, so the body must be the one that the kernel stands for."""
    define, body = OPS[node.op].decomposition if node.op in OWN_KERNELS else None, node.decomposition
    if define is None or body is None:
        return False
    try:
        known = define(node.inputs, OPS[node.op].read_attrs(body.marks[MADE_FOR]))
    except (NpulabError, TypeError):
        return False
    return replace(known, marks={}).digest == replace(body, marks={}).digest


def _run_body(call: Call, *operands: Array | None) -> list[Array]:
    body, present = call[DECOMPOSITION], [operand for operand in operands if operand is not None]
    results = run_steps(body, {value.name: operand for value, operand in zip(body.inputs, present)}, wide=call.wide)
    return [results[value.name] for value in body.outputs]


@implements(Trait.DECOMPOSED, runs="host", step=_run_body)
def own_kernel(call: Call, *operands: Tensor) -> list[Tensor]:
    try:
        results = OWN_KERNELS[call.op](*operands, **call[DECOMPOSITION].marks[MADE_FOR])
    except (TypeError, ValueError, IndexError) as error:
        raise ExecutionError(f"JAX cannot trace its kernel: {str(error).strip().splitlines()[0]}") from error
    results = list(results) if isinstance(results, tuple | list) else [results]
    found, wanted = ([dims.spell(getattr(each, "shape", None)) for each in side] for side in (results, call.results))
    if found != wanted:
        raise ExecutionError(f"its kernel gives {' and '.join(found)}, but its body {' and '.join(wanted)}")
    return results
