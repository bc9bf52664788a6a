"""Spells fused kernels out in tensor ops, so that whatever knows those can look inside a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.core.definition import OPS
from npulab.ir.core.graph import Graph, Node, Origin, Value
from npulab.ir.core.layout import has_layout
from npulab.ir.loop_nest.nest import (
    BROADCAST,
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


def unfused(graph: Graph) -> Graph:
    """A verified graph with the same results and no kernel.Fused node, for comparing and not for pricing.

    Each new node has the kernel and its own node in there as its `origin`.
    """
    if not any(node.op == FUSED for node in graph.nodes):
        return graph
    emitter = Emitter(graph.values, [node.name for node in graph.nodes])
    for node in graph.nodes:
        if node.op == FUSED:
            _Speller(emitter, node).spell()
        else:
            emitter.append(node)
    return replace(graph, nodes=tuple(emitter.nodes))


class _Speller:
    def __init__(self, emitter: Emitter, kernel: Node) -> None:
        self.emitter, self.kernel, self.nest = emitter, kernel, LoopNest.of(kernel)
        self.inner = "data"  # the name of the node that is being spelled

    def spell(self) -> None:
        operands = [
            self._op("TransData", x, dst_format="ND") if has_layout(x.type) else x for x in self.kernel.operands
        ]
        env = {data.name: operand for data, operand in zip(self.nest.body.inputs, operands)}
        for node in self.nest.body.nodes:
            self.inner = node.name
            env[node.output.name] = self._tensor(node, [env[value.name] for value in node.operands])
        for index, (inner, outer) in enumerate(zip(self.nest.body.outputs, self.kernel.outputs)):
            op, attrs = "Identity", {}
            if has_layout(outer.type):
                op, attrs = "TransData", {"dst_format": outer.type.format, "c0": outer.type.static_shape[-1]}
            name = self.kernel.name if index == 0 else self.emitter.node_names.fresh(self.kernel.name)
            source = self._formatted(env[inner.name], outer)
            last = Node(name, op, (source,), (outer,), OPS[op].read_attrs(attrs), self.kernel.after)
            self.emitter.append(replace(last, origin=Origin(self.kernel.name, self.kernel.op, inner.name)))

    def _formatted(self, value: Value, outer: Value) -> Value:
        """The value under the format of the result's origin, which says which of its axes a layout cuts."""
        if not has_layout(outer.type) or value.type.format == outer.type.origin_format:
            return value
        name = self.emitter.node_names.fresh(self._name("Identity"))
        named = Value(self.emitter.value_names.fresh(name), replace(value.type, format=outer.type.origin_format))
        return self.emitter.append(Node(name, "Identity", (value,), (named,))).output

    def _name(self, op: str) -> str:
        return f"{self.kernel.name}/{self.inner}/{op.lower()}"

    def _op(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        origin = Origin(self.kernel.name, self.kernel.op, self.inner)
        return self.emitter.add(op, inputs, attrs, name=self._name(op), origin=origin).output

    def _reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self._op("Reshape", x, np.array(shape, np.int64))

    def _transposed(self, x: Value, order: Sequence[int]) -> Value:
        moved = [axis for axis in order if x.type.static_shape[axis] > 1]
        return x if moved == sorted(moved) else self._op("Transpose", x, perm=order)

    def _picked(self, x: Value, positions: Any) -> Value:
        return self._op("Gather", self._reshaped(x, [x.type.size]), np.asarray(positions, np.int64))

    def _tensor(self, node: Node, inputs: list[Value]) -> Value:
        dtype = node.output.dtype
        if node.op == SCALAR:
            return self.emitter.constant(node.attrs["value"], dtype, name=self._name("Constant"))
        if node.op == OUTPUT:
            return self._output(node, inputs)
        view = self.nest.view(node.output)
        if node.op == LOAD:
            return self._load(inputs[0], view, node.attrs["offset"])
        if node.op in (BROADCAST, STORE):
            result = inputs[0] if inputs[0].dtype == dtype else self._op("Cast", inputs[0], to=dtype)
        elif node.op in REDUCTIONS:
            axes = np.array(self.nest.reduced(node), np.int64)
            result = self._op(REDUCTIONS[node.op], inputs[0], axes, noop_with_empty_axes=1)
        else:
            inputs = [*inputs[1:], inputs[0]] if node.op == "kernel.MaskedFill" else inputs
            result = self._op(ELEMENTWISE[node.op], *inputs, **node.attrs)
        if result.shape != view.repeats:
            result = self._op("Expand", result, np.array(view.repeats, np.int64))
        return result if node.op == STORE or view.is_nested else self._picked(result, view.survivors())

    def _load(self, data: Value, view: View, offset: int) -> Value:
        if not view.is_dense or view.size != data.type.size:
            return self._picked(data, view.addresses(offset))
        order = view.order
        if sorted(walked := [axis for axis in order if view.repeats[axis] > 1]) != walked:
            block = self._reshaped(data, [view.repeats[axis] for axis in order])
            return self._transposed(block, np.argsort(order).tolist())
        return self._reshaped(data, view.repeats)

    def _output(self, node: Node, pieces: list[Value]) -> Value:
        tensor = node.output.type
        if view := self.nest.sole_dense_store(node):
            self.inner = self.nest.body.producers[node.operands[0].name].name
            return self._reshaped(self._transposed(pieces[0], view.order), tensor.static_shape)
        flat = [self._reshaped(piece, [piece.type.size]) for piece in pieces]
        writers = last_writers(self.nest.stored_addresses(node), tensor.size)
        unwritten = [poison(tensor.dtype)] if (writers < 0).any() else []
        return self._picked(self._op("Concat", *flat, *unwritten, axis=0), writers.reshape(tensor.static_shape))
