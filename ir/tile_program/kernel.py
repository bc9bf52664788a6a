"""The op that holds a tile program, and is verified with it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from npulab.ir.core.definition import define
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import require
from npulab.ir.tile_program.ops import KERNEL, require_operands
from npulab.ir.tile_program.verifier import verified_program


@define(KERNEL, level="tile", outputs=None)
def kernel(*operands: Value, body: Graph, chip: Any, source: Graph | None = None) -> list[TensorType]:
    """One launch, from global tensors to global tensors. `chip` records the buffers and paths that the body may use."""
    require_operands(operands, body)
    verified_program(body, chip)
    if source is not None:
        require(len(source.nodes) == 1 and len(source.inputs) == len(operands), "its source is not one node like it")
    return [TensorType(value.dtype, value.shape) for value in body.outputs]


def untiled(kernel: Node) -> Node | None:
    """The node that a kernel was lowered from, on the kernel's own inputs and outputs."""
    source: Graph | None = kernel.attrs.get("source")
    if source is None:
        return None
    (node,) = source.nodes
    operands = dict(zip((value.name for value in source.inputs), kernel.inputs))
    inputs = tuple(value and operands[value.name] for value in node.inputs)
    return replace(node, name=kernel.name, inputs=inputs, outputs=kernel.outputs, marks={**node.marks, **kernel.marks})
