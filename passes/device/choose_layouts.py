"""Stores weights, and chains of convolutions, in the layouts that the cube reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from npulab import hw_model
from npulab.ir import DType, Emitter, Graph, Node, Trait, Value, has_trait
from npulab.ir.core import dtypes
from npulab.ir.core.layout import PER_CHANNEL, QUANTIZERS, default_c0, stored_as, uses_layouts
from npulab.ir.core.marks import NO_TASK
from npulab.passes.base import Context, Pass
from npulab.passes.device.cancel_trans_data import converted
from npulab.passes.device.drop_plan import without_plan
from npulab.passes.device.fix_shapes import at_device_level
from npulab.passes.rewrite import map_subgraphs
from npulab.support.errors import NpulabError

_WEIGHT_FORMATS = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger"), "FRACTAL_NZ"),
    **dict.fromkeys(("Conv", "ConvInteger"), "FRACTAL_Z"),
}


@dataclass(frozen=True)
class _Choice:
    """The formats in which a node reads, by the position of the input, and writes."""

    inputs: Mapping[int, str]
    output: str | None = None


_Choices: TypeAlias = dict[str, _Choice]


@dataclass(frozen=True)
class ChooseLayouts(Pass):
    """Convert weights ahead of time, and keep chains of convolutions in NC1HWC0, where the estimate is no worse.

    `force` does so whatever it costs, and also keeps the activations of matmuls in FRACTAL_NZ.
    """

    name = "choose-layouts"
    exact = True

    force: bool = False

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = map_subgraphs(graph, lambda body: self.run(body, context))
        chip = hw_model.load_chip(context.chip)
        c0 = partial(block_size, chip)
        converter = _Converter(c0)
        weights = {node.name: choice for node in graph.nodes if (choice := _weight_choice(graph, node))}
        chains = _chains(graph, c0, matmuls=self.force)

        def pays(part: Graph, old: _Choices, new: _Choices) -> bool:
            if self.force:
                return True
            try:
                before, after = (hw_model.estimate(converter.apply(part, each), chip).latency_us for each in (old, new))
            except NpulabError as error:
                context.note(f"{part.nodes[0]!r} keeps its layout, since it has no estimate: {error}")
                return False
            return bool(after <= before * (1 + 1e-9))

        weights = {name: c for name, c in weights.items() if pays(_part(graph, [name]), {}, {name: c})}
        choices = dict(weights)
        for chain in chains:
            chain = _with_weights(chain, weights)
            if pays(_part(graph, list(chain)), weights, chain):
                choices |= chain
            else:
                context.note(f"the chain from {graph.node(next(iter(chain)))!r} stays plain: converting costs more")
        return at_device_level(without_plan(converter.apply(graph, choices))) if choices else graph


def with_blocked_layouts(graph: Graph, c0: Callable[[DType], int], has_blocked_weight: Callable[[Node], bool]) -> Graph:
    """The graph with every chain of convolutions in NC1HWC0, whatever that costs. Bodies stay as they are."""
    choices = {n.name: c for n in graph.nodes if (c := _weight_choice(graph, n)) and has_blocked_weight(n)}
    for chain in _chains(graph, c0, matmuls=False):
        choices |= _with_weights(chain, choices)
    return at_device_level(_Converter(c0).apply(graph, choices) if choices else graph)


def _with_weights(chain: _Choices, weights: _Choices) -> _Choices:
    return {
        name: replace(choice, inputs={**choice.inputs, **weights[name].inputs}) if name in weights else choice
        for name, choice in chain.items()
    }


def block_size(chip: hw_model.Chip, dtype: DType) -> int:
    """A Fixpipe cuts the cube's 32-bit results into blocks of 32 bytes. Through UB they keep their 16 columns."""
    return 8 if "l0c->gm" in chip.paths and dtypes.BITS[dtype] == 32 else default_c0(dtype)


def _is_free_to_change(node: Node) -> bool:
    ports = (*node.operands, *node.outputs)
    is_sized = all(value.type.is_static and value.type.size and not value.type.origin for value in ports)
    return is_sized and len(node.outputs) == 1 and not uses_layouts(node) and not node.marks.get(NO_TASK)


def _weight_choice(graph: Graph, node: Node) -> _Choice | None:
    format = _WEIGHT_FORMATS.get(node.op)
    if not format or not _is_free_to_change(node) or not (weight := node.operands[1]).is_constant:
        return None
    fits = (weight.rank or 0) >= 2 if format == "FRACTAL_NZ" else weight.rank == 4 and node.attrs["group"] == 1
    # A table that is also read as it is, like tied embeddings, would be held twice.
    readers = graph.consumers[weight.name]
    is_only_weight = all(_WEIGHT_FORMATS.get(each.op) == format and each.operands[1] is weight for each in readers)
    return _Choice({1: format}) if fits and is_only_weight else None


def _chains(graph: Graph, c0: Callable[[DType], int], *, matmuls: bool) -> list[_Choices]:
    """Connected nodes that can all work in one blocked format. Each chain starts at a node that runs on the cube."""
    chains: dict[str, _Choices] = {}  # by the name of each member
    formats: dict[str, str] = {}
    for node in filter(_is_free_to_change, graph.nodes):
        inherited = next((formats[value.name] for value in node.operands if value.name in formats), None)
        choice = _start(node, graph, matmuls) or (inherited and _follow(node, inherited, c0))
        if not choice or not choice.output:
            continue
        chain: _Choices = {}
        for index, value in enumerate(node.inputs):
            if value and value.name in formats and formats[value.name] == choice.inputs.get(index):
                chain = _merged(chain, chains[graph.producers[value.name].name], chains)
        chain[node.name], chains[node.name], formats[node.output.name] = choice, chain, choice.output
    distinct: dict[int, _Choices] = {}
    for name, chain in chains.items():
        distinct.setdefault(id(chain), {})[name] = chain[name]
    return list(distinct.values())


def _merged(a: _Choices, b: _Choices, chains: dict[str, _Choices]) -> _Choices:
    small, large = sorted((a, b), key=len)
    if small is not large:
        large.update(small)
        chains.update(dict.fromkeys(small, large))
    return large


def _start(node: Node, graph: Graph, matmuls: bool) -> _Choice | None:
    if node.op in QUANTIZERS:  # those before a convolution are part of it, so nothing may come between
        readers = (each for each in graph.consumers[node.output.name] if each.inputs[0] is node.output)
        return next(filter(None, (_start(each, graph, matmuls=False) for each in readers)), None)
    if node.op in ("Conv", "ConvTranspose") and node.output.rank == 4 and _is_channels_first(node):
        return _Choice({0: "NC1HWC0"}, "NC1HWC0")
    if matmuls and node.op in ("MatMul", "Gemm") and all((value.rank or 0) >= 2 for value in node.operands[:2]):
        return _Choice({0: "FRACTAL_NZ", 1: "FRACTAL_NZ"}, "FRACTAL_NZ")
    return None


def _is_channels_first(node: Node) -> bool:
    return all(value.type.format != "NHWC" for value in (*node.operands, *node.outputs))


def _follow(node: Node, format: str, c0: Callable[[DType], int]) -> _Choice | None:
    """How a node works in the format that one of its operands arrives in, if it can."""
    shape = node.output.type.static_shape
    if not _is_channels_first(node):
        return None
    if format == "NC1HWC0" and len(shape) == 4 and (has_trait(node, Trait.POOLING) or node.op in PER_CHANNEL):
        return _Choice({0: format}, format)
    if node.op != "Concat" and not has_trait(node, Trait.ELEMENTWISE):
        return None
    blocked_axes = (1,) if format == "NC1HWC0" else (-2, -1)
    block = c0(node.output.dtype)
    tensors = {i: v for i, v in enumerate(node.inputs) if v and (v.type.size > 1 or node.op == "Concat")}
    if not tensors or (format == "NC1HWC0" and len(shape) != 4):
        return None
    for value in tensors.values():
        sizes = value.type.static_shape
        if len(sizes) != len(shape) or c0(value.dtype) != block:
            return None
        # Nothing is stretched or joined across the padding of a block.
        joins_blocks = node.op == "Concat" and format == "NC1HWC0" and sizes[1] % block == 0
        if not joins_blocks and any(sizes[axis] != shape[axis] for axis in blocked_axes):
            return None
    return _Choice(dict.fromkeys(tensors, format), format)


def _part(graph: Graph, names: Sequence[str]) -> Graph:
    """Some nodes as a graph of their own."""
    inside = set(names)
    nodes = [replace(graph.node(name), after=()) for name in names]
    made = {value.name: value for node in nodes for value in node.outputs}
    inputs = {v.name: v for node in nodes for v in node.operands if v.name not in made and not v.is_constant}
    ends = {value.name for value in graph.outputs}
    outputs = [
        value
        for name, value in made.items()
        if name in ends or not graph.consumers[name] or any(each.name not in inside for each in graph.consumers[name])
    ]
    return Graph(graph.name, tuple(inputs.values()), tuple(nodes), tuple(outputs), "device")


class _Converter:
    """Carries out choices. A tensor is converted once for each format that it is read in, so no pair arises."""

    def __init__(self, c0: Callable[[DType], int]) -> None:
        self.c0 = c0
        self.weights: dict[tuple[str, str | None], Value] = {}  # kept from one trial to the next

    def apply(self, graph: Graph, choices: _Choices) -> Graph:
        emitter = Emitter(graph.values, [node.name for node in graph.nodes])
        versions: dict[tuple[str, str | None], Value] = {}
        written: dict[str, Value] = {}

        def stored(value: Value, format: str) -> Value:
            return Value(
                emitter.value_names.fresh(f"{value.name}:{format}"), stored_as(value.type, format, self.c0(value.dtype))
            )

        def version(value: Value, format: str | None) -> Value:
            source, key = written.get(value.name, value), (value.name, format)
            if format == (source.type.format if source is not value else None):
                return source
            if key not in versions:
                wanted = value if format is None else stored(value, format)
                if value.is_constant and key in self.weights:
                    versions[key] = replace(self.weights[key], name=wanted.name)
                else:
                    versions[key] = converted(emitter, source, wanted)
                if value.is_constant:
                    self.weights[key] = versions[key]
            return versions[key]

        for node in graph.nodes:
            choice = choices.get(node.name, _Choice({}))
            inputs = tuple(value and version(value, choice.inputs.get(i)) for i, value in enumerate(node.inputs))
            outputs = node.outputs
            if choice.output:
                written[node.output.name] = stored(node.output, choice.output)
                outputs = (written[node.output.name],)
            is_same = inputs == node.inputs and outputs == node.outputs
            emitter.append(node if is_same else replace(node, inputs=inputs, outputs=outputs))
        outputs = tuple(version(value, None) for value in graph.outputs)
        return replace(graph, nodes=tuple(emitter.nodes), outputs=outputs)
