"""What a vector core can run. A kernel may have a meaning, and so pass the verifier, and still break these rules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.hw_model import Chip, load_chip
from npulab.ir import Graph, Node, Trait, has_trait, verify
from npulab.ir.loop_nest.nest import (
    COMPUTE_TYPES,
    FUSED,
    LOAD,
    OUTPUT,
    REDUCTIONS,
    SCALAR_OPERANDS,
    STORE,
    LoopNest,
    Schedule,
)
from npulab.ir.tile_program.ops import KERNEL
from npulab.ir.tile_program.verifier import verified_program
from npulab.passes.base import Context, Pass
from npulab.passes.tile.builder import chip_record
from npulab.support.errors import GraphError, ShapeError

# The dtypes that the 910B's reductions take. No such list is known for other chips.
_DTYPES_OF_910B = {
    "kernel.Sum": ("float32", "int32"),
    "kernel.Mean": ("float32",),
    "kernel.Max": ("float16", "float32"),
}
_FAULTS_SHOWN = 3

Faults = Iterator[tuple[Node, str]]


def hardware_faults(graph: Graph, chip: Any = "910b2") -> list[str]:
    """Why the chip cannot run the graph's fused and tiled kernels, one line a fault. A legal graph gives none."""
    verify(graph)
    return [*_faults(graph, load_chip(chip)), *_tile_faults(graph, chip)]


def _tile_faults(graph: Graph, chip: Any) -> Iterator[str]:
    """The verifier holds a tiled kernel to the chip that it records, which need not be this one."""
    for node in (node for node in graph.walk() if node.op == KERNEL):
        try:
            verified_program(node.attrs["body"], chip_record(chip))
        except ShapeError as error:
            yield f"in {node!r}: {error}"


@dataclass(frozen=True)
class CheckLegality(Pass):
    """Change nothing, and refuse a graph that has a kernel which the chip cannot run."""

    name = "check-kernel-legality"
    exact = True

    def precheck(self, graph: Graph, context: Context) -> None:
        if faults := _faults(graph, load_chip(context.chip)):
            more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
            raise GraphError("; ".join(faults[:_FAULTS_SHOWN]) + more)

    def run(self, graph: Graph, context: Context) -> Graph:
        return graph


def _faults(graph: Graph, chip: Chip) -> list[str]:
    found = []
    for node in graph.nodes:
        if node.op == FUSED:
            nest = LoopNest.of(node)
            faults = [*_shapes(nest), *_operands(nest), *_addresses(nest), *unsupported_dtypes(nest, chip)]
            found += [f"in {node!r}: {inner!r}: {reason}" for inner, reason in faults]
        elif node.op in COMPUTE_TYPES:
            found.append(f"{node!r}: it lies outside any kernel")
        elif has_trait(node, Trait.CONTROL):
            found += [fault for body in node.subgraphs.values() for fault in _faults(body, chip)]
    return found


def full_reductions(nest: LoopNest) -> list[Node]:
    """The reductions that leave no loop of their schedule."""
    return [
        node
        for node in nest.body.nodes
        if node.op in REDUCTIONS and 0 < len(nest.reduced(node)) == len(Schedule.of(node).sched_axes)
    ]


def unsupported_dtypes(nest: LoopNest, chip: Chip) -> Faults:
    for node in nest.body.nodes if chip.name.lower().startswith("910b") else ():
        if (allowed := _DTYPES_OF_910B.get(node.op)) and node.output.dtype.name not in allowed:
            yield node, f"the {chip.name} has it for {' and '.join(allowed)}, not {node.output.dtype.name}"


def _shapes(nest: LoopNest) -> Faults:
    for node in nest.body.nodes:
        if (schedule := Schedule.of(node)).api_type == "compute" and not schedule.sched_axes:
            yield node, "it runs in no loop (scalar-to-1d mends that)"
        if node.op == "kernel.MaskedFill":
            yield node, "there is no such instruction (masked-fill-to-select mends that)"
    for node in full_reductions(nest):
        yield node, "it reduces every axis (expand-dims-for-all-reduce mends that)"


def _operands(nest: LoopNest) -> Faults:
    for node in nest.body.nodes:
        for index, value in enumerate(() if node.op in (LOAD, OUTPUT) else node.operands):
            is_single = nest.is_scalar(value) or value.type.size == 1 < node.output.type.size
            if is_single and node.op == STORE:
                yield node, f"the constant {value.name!r} has no buffer to copy (broadcast-const-to-store mends that)"
            elif is_single and index not in SCALAR_OPERANDS.get(node.op, ()):
                yield node, f"input {index} must be a whole tensor, so {value.name!r} needs a Broadcast"


def _addresses(nest: LoopNest) -> Faults:
    for node in nest.body.nodes:
        if node.op == OUTPUT:
            yield from _coverage(nest, node)
        elif node.op not in (LOAD, STORE):
            view = nest.view(node.output)
            if not view.is_nested and np.unique(view.addresses()).size < view.size:
                yield node, f"its strides {list(view.strides)} put several elements at one address"


def _coverage(nest: LoopNest, output: Node) -> Faults:
    if nest.sole_dense_store(output):
        return
    writes = np.bincount(nest.stored_addresses(output), minlength=output.output.type.size)
    if writes.max() > 1:
        yield output, f"element {np.argmax(writes > 1)} is stored more than once"
    if writes.min() == 0:
        yield output, f"element {np.argmin(writes)} is never stored"
