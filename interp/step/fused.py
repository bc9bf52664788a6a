"""Runs a fused kernel. Every Load and Store addresses a flat buffer through its offset, repeats and strides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from npulab.interp.backend.implementation import Call, Tensor, apply, as_dtype, implements, namespace
from npulab.interp.step.nodes import call_for, run_node
from npulab.ir import OPS, Array, Node, TensorType, Value
from npulab.ir.core import dtypes
from npulab.ir.loop_nest.nest import (
    BROADCAST,
    COMPUTE_TYPES,
    ELEMENTWISE,
    FUSED,
    LOAD,
    OUTPUT,
    REDUCTIONS,
    SCALAR,
    STORE,
    LoopNest,
    View,
    last_writers,
    poison,
)
from npulab.support.errors import ExecutionError

_TENSOR_NODES: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()


@implements(FUSED, runs="host")
def fused(call: Call, *operands: Tensor) -> Tensor:
    nest = LoopNest(**call.attrs)
    results = {node.output.name: tensor for node, tensor in walk(nest, operands, call.wide) if node.op == OUTPUT}
    return [results[value.name] for value in nest.body.outputs]


@implements(*COMPUTE_TYPES, runs="host")
def misplaced(call: Call, *operands: Tensor) -> Tensor:
    raise ExecutionError(f"it runs only inside a {FUSED} node")


def walk(nest: LoopNest, operands: Sequence[Tensor], wide: bool) -> Iterator[tuple[Node, Tensor]]:
    """Each node of a verified kernel with its tensor, which has one dimension for each loop (an Output: its shape)."""
    env = {value.name: operand for value, operand in zip(nest.body.inputs, operands)}
    for node in nest.body.nodes:
        inputs = [env[value.name] for value in node.operands]
        env[node.output.name] = result = _evaluate(nest, node, inputs, wide)
        yield node, result
        for value in node.operands:
            if nest.body.consumers[value.name][-1] is node:
                env.pop(value.name, None)


def _evaluate(nest: LoopNest, node: Node, inputs: list[Tensor], wide: bool) -> Tensor:
    if node.op == OUTPUT:
        return _assemble(nest, node, inputs)
    view = nest.view(node.output)
    if node.op == LOAD:
        return _read(inputs[0].reshape(-1), view, node.attrs["offset"])
    result = compute(node, inputs, nest.reduced(node) if node.op in REDUCTIONS else (), wide)
    result = namespace(result).broadcast_to(result, view.repeats)
    if node.op == STORE or view.is_nested:
        return result
    return result.reshape(-1)[view.survivors()]


def compute(node: Node, operands: Sequence[Tensor], reduced: Sequence[int] = (), wide: bool = False) -> Tensor:
    """One node's arithmetic on arrays of any shapes that broadcast together, rounded to its dtype.

    A reduction leaves the dimensions in `reduced` with size 1. Broadcast and Store give their operand, in their own
    dtype, and a Scalar has rank 0. Call it inside `running()`.
    """
    dtype = dtypes.widened(node.output.dtype) if wide else node.output.dtype
    if node.op in (SCALAR, BROADCAST, STORE):
        return as_dtype(node.attrs["value"] if node.op == SCALAR else operands[0], dtype)
    if node.op in REDUCTIONS:
        operands = [operands[0], np.array(reduced, np.int64)]
    elif node.op == "kernel.MaskedFill":
        operands = [operands[1], operands[2], operands[0]]
    tensor_node = _tensor_node(node)
    if namespace(*operands) is np:
        return run_node(tensor_node, operands, wide)[0]
    return apply(call_for(tensor_node, operands, wide), *operands)[0]


def _tensor_node(node: Node) -> Node:
    """The tensor op that has this node's arithmetic."""
    if node not in _TENSOR_NODES:
        op, inputs, attrs = ELEMENTWISE.get(node.op) or REDUCTIONS[node.op], node.operands, dict(node.attrs)
        if node.op in REDUCTIONS:
            inputs, attrs = (*inputs, Value("axes", TensorType("int64", None))), {"noop_with_empty_axes": 1}
        elif node.op == "kernel.MaskedFill":
            inputs = inputs[1], inputs[2], inputs[0]
        _TENSOR_NODES[node] = Node(node.name, op, inputs, node.outputs, OPS[op].read_attrs(attrs))
    return _TENSOR_NODES[node]


def _read(buffer: Tensor, view: View, offset: int) -> Tensor:
    if view.is_dense:
        order = view.order
        block = buffer[offset : offset + view.size].reshape([view.repeats[index] for index in order])
        return block.transpose(np.argsort(order).tolist())
    if isinstance(buffer, np.ndarray):
        return _window(np.ascontiguousarray(buffer), view, offset)
    return buffer[view.addresses(offset, jnp)]


def _window(buffer: Array, view: View, offset: int) -> Array:
    """The verifier has held the view to the buffer's bounds. The bytes pass as plain integers, which suit any dtype."""
    strides = [stride * buffer.itemsize if repeat > 1 else 0 for repeat, stride in zip(view.repeats, view.strides)]
    return as_strided(buffer[offset:].view(f"u{buffer.itemsize}"), view.repeats, strides).view(buffer.dtype)


def _assemble(nest: LoopNest, output: Node, pieces: list[Tensor]) -> Tensor:
    """An Output's buffer once its Stores have run, in order. What none of them wrote is poison."""
    shape = output.output.type.static_shape
    if view := nest.sole_dense_store(output):
        return pieces[0].transpose(view.order).reshape(shape)
    elements = namespace(*pieces).concatenate([*(piece.reshape(-1) for piece in pieces), poison(pieces[0].dtype)])
    return elements[last_writers(nest.stored_addresses(output), output.output.type.size)].reshape(shape)
