"""Makes the graph in which all is narrow but for some sites."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from npulab.ir import Array, DType, Emitter, Graph, Node, Trait, Value, has_trait
from npulab.ir.core.dtypes import FLOAT32
from npulab.ir.ops.control import with_typed_bodies
from npulab.passes.precision.dataflow import Dataflow, Site, capture_count
from npulab.passes.precision.hazards.masks import Mask, Masks
from npulab.passes.precision.retyping import narrowed_positions, retyped, rounded, takes_any_float


class Converter:
    def __init__(self, flow: Dataflow, masks: Masks) -> None:
        self.flow, self.masks = flow, masks
        self.weights = set(flow.weights)
        # By the identity of the source, so that tied weights stay tied, and all candidates share them.
        self._rounded: dict[int, tuple[Array, Array]] = {}

    def convert(self, narrow: Set[Site]) -> Graph:
        """Inputs and outputs keep their names and dtypes."""
        graph = self.flow.graph
        return _Scope(self, narrow, graph, graph.inputs).converted(FLOAT32)

    def shrunk_masks(self, narrow: Set[Site]) -> list[Mask]:
        return [mask for mask in self.masks.all if not narrow.isdisjoint((*mask.nodes, *mask.sources))]

    def rounded(self, data: Array) -> Array:
        if id(data) not in self._rounded:
            self._rounded[id(data)] = data, rounded(data, self.flow.dtype)
        return self._rounded[id(data)][1]


class _Scope:
    """One graph in conversion. Each value is cast at most once, just before the first node that needs that."""

    def __init__(self, converter: Converter, narrow: Set[Site], graph: Graph, inputs: Sequence[Value]) -> None:
        self.converter, self.flow, self.narrow = converter, converter.flow, narrow
        self.graph, self.inputs = graph, tuple(inputs)
        self.emitter = Emitter(graph.values, [node.name for node in graph.nodes])
        self.stand_ins = {
            source: mask.stand_in(self.flow.dtype) for mask in converter.shrunk_masks(narrow) for source in mask.sources
        }
        self.made = dict(zip(graph.inputs, inputs))
        self.casts: dict[Value, Value] = {}
        # The names of outputs that go to a Cast, while what is made takes another.
        self.promised: set[Value] = set()

    def converted(self, result_dtype: DType) -> Graph:
        for node in self.graph.nodes:
            new = self._holder(node) if has_trait(node, Trait.CONTROL) else self._plain(node)
            outputs = [self._named(old, value, result_dtype) for old, value in zip(node.outputs, new.outputs)]
            self.emitter.append(replace(new, outputs=tuple(outputs)))
            self.made |= zip(node.outputs, outputs)
        outputs = [self._read(value, result_dtype) for value in self.graph.outputs]
        return replace(self.graph, inputs=self.inputs, nodes=tuple(self.emitter.nodes), outputs=tuple(outputs))

    def _named(self, old: Value, new: Value, result_dtype: DType) -> Value:
        if old.dtype != FLOAT32 or new.dtype == result_dtype or old not in self.graph.outputs:
            return new
        self.promised.add(old)
        return replace(new, name=self._fresh(old, new.dtype))

    def _plain(self, node: Node) -> Node:
        if takes_any_float(node):
            return replace(node, inputs=tuple(value and self._as_made(value) for value in node.inputs))
        new, positions = (self.flow.narrowed[node], narrowed_positions(node)) if node in self.narrow else (node, [])
        if node in self.stand_ins:
            fill = _shrunk(node.attrs["value"], self.stand_ins[node]).astype(new.output.dtype)
            new = replace(new, attrs={"value": fill}, outputs=(retyped(new.output, fill.dtype),))
        wanted = (self.flow.dtype if at in positions else FLOAT32 for at in range(len(node.inputs)))
        return replace(
            new, inputs=tuple(value and self._read(value, dtype) for value, dtype in zip(node.inputs, wanted))
        )

    def _holder(self, node: Node) -> Node:
        """What it carries and gives has one dtype. Captures go in as they are."""
        dtype, count = self.flow.dtype if node in self.narrow else FLOAT32, capture_count(node)
        own = [value and self._read(value, dtype) for value in node.inputs[: len(node.inputs) - count]]
        captures = [self._as_made(value) for value in node.operands[len(node.operands) - count :]]

        def typed(value: Value, dtype: DType) -> Value:
            return retyped(value, dtype) if value.dtype == FLOAT32 else value

        bodies = {}
        for name, body in node.subgraphs.items():
            dtypes = [dtype] * (len(body.inputs) - count) + [value.dtype for value in captures]
            bodies[name] = _Scope(self.converter, self.narrow, body, list(map(typed, body.inputs, dtypes))).converted(
                dtype
            )
        outputs = tuple(typed(value, dtype) for value in node.outputs)
        return with_typed_bodies(
            replace(node, inputs=(*own, *captures), outputs=outputs, attrs={**node.attrs, **bodies})
        )

    def _as_made(self, value: Value) -> Value:
        if value not in self.made:
            self.made[value] = self._stored(value)
        return self.made[value]

    def _stored(self, constant: Value) -> Value:
        if constant.dtype != FLOAT32 or constant.data is None:
            return constant
        data = _shrunk(constant.data, self.stand_ins[constant]) if constant in self.stand_ins else constant.data
        if constant in self.converter.weights:
            is_narrow = constant in self.narrow
        else:
            is_free = constant not in self.flow.needed_wide and constant not in self.graph.outputs
            is_narrow = (
                is_free and bool(readers := self.flow.readers.get(constant)) and self.narrow >= set(readers or ())
            )
        if is_narrow or data is not constant.data:
            return Value.of(constant.name, self.converter.rounded(data) if is_narrow else data)
        return constant

    def _read(self, value: Value, dtype: DType) -> Value:
        made = self._as_made(value)
        if value.dtype != FLOAT32 or made.dtype == dtype:
            return made
        if value not in self.casts:
            name = value.name if value in self.promised else self._fresh(value, dtype)
            if made.data is not None and value not in self.converter.weights:
                self.casts[value] = Value.of(name, self.converter.rounded(made.data))
            else:
                cast = self.emitter.add("Cast", [made], {"to": dtype}, name=f"{value.name}/to_{dtype.name}")
                self.casts[value] = replace(cast.output, name=name)
                self.emitter.nodes[-1] = replace(cast, outputs=(self.casts[value],))
        return self.casts[value]

    def _fresh(self, value: Value, dtype: DType) -> str:
        return self.emitter.value_names.fresh(f"{value.name}.{dtype.name}")


def _shrunk(data: Array, most: float) -> Array:
    return np.where(np.isinf(data), data, np.clip(data, -most, most))
