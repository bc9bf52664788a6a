"""A graph that runs on several devices: the program of one, and how the whole tensors are cut among them.

As a graph it is one node, with the whole model's inputs and outputs. The node holds the program, which is what is
priced. Its decomposition is that program once for each device, with the collectives spelled out, so it runs and is
checked as any other op with a body.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from npulab.ir.analysis.binding import Shapes, bind_symbols
from npulab.ir.analysis.inference import map_values, with_input_types
from npulab.ir.build.builder import Emitter
from npulab.ir.build.defining import define_decomposed
from npulab.ir.core.definition import Trait, has_trait
from npulab.ir.core.dtypes import REALS, Array
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.marks import DEFAULTS
from npulab.ir.core.types import TensorType
from npulab.ir.ops.collective import COMBINED_BY
from npulab.ir.ops.rules import require, with_dim
from npulab.support.errors import InputError

SHARDED = "npulab.parallel.Sharded"
Span = tuple[int, int]


class Cut(NamedTuple):
    """For each device, the (start, stop) ranges that it holds of one axis. Two devices may hold the same."""

    axis: int
    spans: tuple[tuple[Span, ...], ...]

    @property
    def size(self) -> int:
        """How much of the axis each device holds."""
        return sum(stop - start for start, stop in self.spans[0])

    def places(self, device: int) -> Array:
        return np.concatenate([np.arange(*span, dtype=np.int64) for span in self.spans[device]])

    def shard_type(self, whole: TensorType) -> TensorType:
        return TensorType(whole.dtype, whole.shape and with_dim(whole.shape, self.axis, self.size), whole.format)

    def shard(self, whole: Array, device: int) -> Array:
        pieces = [whole[(slice(None),) * self.axis + (slice(*span),)] for span in self.spans[device]]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self.axis)


Cuts = tuple[Cut | None, ...]  # None for a tensor that every device has whole


@dataclass(frozen=True, repr=False)
class Sharding:
    devices: int
    # Its inputs are the shards of `operands`, and its outputs those of the model's outputs.
    program: Graph
    # The model's inputs and weights, whole.
    operands: tuple[Value, ...]
    operand_cuts: Cuts
    result_cuts: Cuts
    # The model's name, inputs, outputs and marks, without its nodes.
    signature: Graph

    @staticmethod
    def of(graph: Graph) -> Sharding:
        """Open a sharded graph."""
        if [node.op for node in graph.nodes] != [SHARDED] or graph.outputs != graph.nodes[0].outputs:
            raise InputError(f"a sharded graph is one node of {SHARDED} and nothing else, so shard it last")
        (node,) = graph.nodes
        cuts = (_as_cuts(node.attrs[name]) for name in ("operand_cuts", "result_cuts"))
        devices, program = node.attrs["devices"], node.attrs["program"]
        return Sharding(devices, program, node.operands, next(cuts), next(cuts), replace(graph, nodes=()))

    def graph(self) -> Graph:
        """The whole model, to run, check and save."""
        b = Emitter(value.name for value in self.operands)
        attrs = {name: getattr(self, name) for name in ("devices", "program", "operand_cuts", "result_cuts")}
        node = b.add(SHARDED, self.operands, attrs, outputs=[value.name for value in self.signature.outputs])
        return replace(self.signature, nodes=(node,), outputs=node.outputs, after=())

    def device(self, index: int = 0) -> Graph:
        """The program with one device's weights as constants, to price or to compile."""
        if not 0 <= index < self.devices:
            raise InputError(f"there is no device {index}; they go from 0 to {self.devices - 1}")
        weights, inputs, defaults = {}, {}, {}
        for formal, whole, cut in zip(self.program.inputs, self.operands, self.operand_cuts):
            if whole.is_constant:
                weights[formal.name] = _constant_shard(formal.name, whole, cut, index)
                continue
            inputs[formal] = cut.shard_type(whole.type) if cut else whole.type
            if (default := self.signature.defaults.get(whole.name)) is not None:
                defaults[formal.name] = cut.shard(default, index) if cut else default
        graph = map_values(self.program, lambda value: weights.get(value.name, value))
        marks = {**self.signature.marks, DEFAULTS: defaults} if defaults else self.signature.marks
        graph = replace(graph, inputs=tuple(inputs), marks=marks)
        is_typed = all(formal.type == given for formal, given in inputs.items())
        return graph if is_typed else with_input_types(graph, list(inputs.values()))

    def __repr__(self) -> str:
        count = sum(has_trait(node, Trait.COLLECTIVE) for node in self.program.nodes)
        return f"<Sharding over {self.devices} devices: {len(self.program.nodes)} nodes on each, {count} collectives>"


def on_one_device(graph: Graph, shapes: Shapes | None) -> tuple[Graph, Shapes | None]:
    """What a chip runs of a graph, and the shapes of the whole inputs as that sees them."""
    if all(node.op != SHARDED for node in graph.nodes):
        return graph, shapes
    sharding = Sharding.of(graph)
    bind_symbols(graph, shapes)
    local: dict[str, Any] = dict(shapes or {})
    for whole, cut in zip(sharding.operands, sharding.operand_cuts):
        if cut and whole.name in local:
            local[whole.name] = with_dim(tuple(local[whole.name]), cut.axis, cut.size)
    return sharding.device(), local


def _constant_shard(name: str, whole: Value, cut: Cut | None, device: int) -> Value:
    if cut is None:
        return replace(whole, name=name)
    if whole.data is not None:
        return Value.of(name, cut.shard(whole.data, device))
    return Value(name, cut.shard_type(whole.type), identity=f"{whole.identity}/{cut.axis}/{cut.spans[device]}")


def _as_cuts(attribute: Sequence[Any]) -> Cuts:
    return tuple(Cut(*entry) if entry else None for entry in attribute)


def _on_every_device(
    b: Emitter, *operands: Value, devices: int, program: Graph, operand_cuts: Any, result_cuts: Any
) -> list[Value]:
    """What several devices compute from the very same values is computed once."""
    require(len(operands) == len(program.inputs) == len(operand_cuts), "each operand needs an input and a cut")
    require(len(program.outputs) == len(result_cuts), "each result needs a cut")
    b.value_names.taken.update(program.constants)
    copies = {name: [value] * devices for name, value in program.constants.items()}
    for formal, whole, cut in zip(program.inputs, operands, _as_cuts(operand_cuts)):
        copies[formal.name] = shards = _shards(b, whole, cut, devices) if cut else [whole] * devices
        for shard in shards:
            require(shard.type.agrees_with(formal.type), f"its program takes {formal!r}, but is given {shard.type}")
    for node in program.nodes:
        given = [[value and copies[value.name][device] for value in node.inputs] for device in range(devices)]
        if has_trait(node, Trait.COLLECTIVE):
            copies[node.output.name] = _exchanged(b, node, copies[node.operands[0].name])
        else:
            copies.update(zip((value.name for value in node.outputs), map(list, zip(*_repeated(b, node, given)))))
    return [_joined(b, value, copies[value.name], cut) for value, cut in zip(program.outputs, _as_cuts(result_cuts))]


def _shards(b: Emitter, whole: Value, cut: Cut, devices: int) -> list[Value]:
    require(len(cut.spans) == devices, f"{whole.name!r} is cut for {len(cut.spans)} devices, not {devices}")
    made = {}
    for spans in dict.fromkeys(cut.spans):
        pieces = [b.op("Slice", whole, [start], [stop], [cut.axis]) for start, stop in spans]
        made[spans] = pieces[0] if len(pieces) == 1 else b.op("Concat", *pieces, axis=cut.axis)
    return [made[spans] for spans in cut.spans]


def _repeated(b: Emitter, node: Node, given: Sequence[Sequence[Value | None]]) -> list[tuple[Value, ...]]:
    """The node's results on each device."""
    sees_no_difference = node.op == "Shape" and None not in (node.operands[0].shape or (None,))
    keys = [tuple(given[0] if sees_no_difference else inputs) for inputs in given]
    made = {}
    for inputs in (distinct := dict.fromkeys(keys)):
        suffix = f"@{keys.index(inputs)}" if len(distinct) > 1 else ""
        made[inputs] = tuple(Value(b.value_names.fresh(value.name + suffix), value.type) for value in node.outputs)
        name = b.node_names.fresh(node.name + suffix)
        b.append(replace(node, name=name, inputs=inputs, outputs=made[inputs], after=()))
    return [made[inputs] for inputs in keys]


def _exchanged(b: Emitter, node: Node, given: Sequence[Value]) -> list[Value]:
    devices = node.attrs["devices"]
    require(devices == len(given), f"{node!r} is for {devices} devices, not {len(given)}")
    if node.op == "AllGather":
        return [b.op("Concat", *given, axis=node.attrs["axis"], name=node.name, outputs=[node.output.name])] * devices
    whole = b.op(COMBINED_BY[node.attrs["reduction"]], *given, name=node.name, outputs=[node.output.name])
    if node.op == "AllReduce":
        return [whole] * devices
    return list(b.op("Split", whole, axis=node.attrs["axis"], num_outputs=devices))


def _joined(b: Emitter, result: Value, copies: Sequence[Value], cut: Cut | None) -> Value:
    if cut is None:
        require(
            len(set(copies)) == 1,
            f"the output {result.name!r} must be the same on every device, but each computes it from its own shards; "
            "an AllReduce or an AllGather is missing",
        )
        return copies[0]
    require([len(spans) for spans in cut.spans] == [1] * len(copies), "each device must give one range of a result")
    pieces = []
    for spans in sorted(set(cut.spans)):
        held = list(dict.fromkeys(copy for copy, own in zip(copies, cut.spans) if own == spans))
        # Copies of a repeated head are all weighed in, so that a wrong one shows.
        require(len(held) == 1 or result.dtype in REALS, f"devices that hold one range of {result.name!r} may disagree")
        pieces.append(held[0] if len(held) == 1 else b.op("Mean", *held))
    return b.add("Concat", pieces, {"axis": cut.axis}).output


define_decomposed(SHARDED, _on_every_device)
