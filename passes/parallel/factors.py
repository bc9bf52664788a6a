"""For each op, the ways in which its work divides: which axes of its operands and results must be cut together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from npulab.ir import Node, Trait, Value, dims
from npulab.ir.contrib.experts import EXPERTS
from npulab.ir.core.definition import RESULTS
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.ops.reduce import REDUCTIONS, reduced_axes
from npulab.ir.ops.rules import int_list

# A port is a place among a node's inputs, or `result(index)`. A tie gives the axis that is cut at each of its ports.
Tie: TypeAlias = Mapping[int, int]


def result(index: int = 0) -> int:
    return -1 - index


RESULT = result()


def at(node: Node, port: int) -> Value | None:
    values, index = (node.inputs, port) if port >= 0 else (node.outputs, -1 - port)
    return values[index] if index < len(values) else None


@dataclass(frozen=True, eq=False)
class Factor:
    """One way to divide a node's work, as a letter of an einsum is. The ports that it leaves out are whole."""

    tie: Tie
    # How the devices' results make the whole one, where the axis is not in the result.
    reduction: str = ""
    # The axes that lie end to end in the tie's, as those of a Split's results do in its operand's.
    parts: tuple[Tie, ...] = ()
    # Of attention: the heads of keys and values, which serve the tie's heads in groups.
    shared: Tie = field(default_factory=dict)
    # How many heads lie along the tie's axis, and along the shared one. No cut may go through a head.
    heads: tuple[int, ...] = ()

    @property
    def ties(self) -> tuple[Tie, ...]:
        return tuple(filter(None, (self.tie, self.shared, *self.parts)))


FACTORS: RuleTable[Callable[[Node], Iterable[Factor]]] = RuleTable()
_PARTIAL_AFTER = {"ReduceSum": "sum", "ReduceMax": "max", "ReduceMin": "min"}


def factors(node: Node) -> list[Factor]:
    """Only sizes that are numbers can be cut, so symbols such as the batch and the length never are."""
    rule = FACTORS.get(node)
    if rule is None or any(value.shape is None for value in (*node.operands, *node.outputs)):
        return []
    return [
        each
        for each in rule(node)
        if each.tie and all(size_at(node, port, axis) > 1 for tie in each.ties for port, axis in tie.items())
    ]


def size_at(node: Node, port: int, axis: int) -> int:
    """0 where it is no number."""
    size = _shape(node, port)[axis]
    return size if isinstance(size, int) else 0


def _shape(node: Node, port: int) -> dims.Shape:
    value = at(node, port)
    return (value and value.shape) or ()


def _rank(node: Node, port: int = 0) -> int:
    return len(_shape(node, port))


def _aligned(node: Node, back: int, ports: Iterable[int]) -> dict[int, int]:
    """The axis that is so far from the last, at each port that is not broadcast along it."""
    shapes = {port: _shape(node, port) for port in ports}
    return {port: len(shape) - back for port, shape in shapes.items() if len(shape) >= back and shape[-back] != 1}


def _every_port(node: Node) -> list[int]:
    return [*range(len(node.inputs)), *map(result, range(len(node.outputs)))]


def _but_for(node: Node, needed_whole: Collection[int], ports: Collection[int]) -> Iterator[Factor]:
    rank = _rank(node)
    whole = {axis % rank for axis in needed_whole}
    return (Factor(_aligned(node, rank - axis, ports)) for axis in range(rank) if axis not in whole)


@FACTORS.of(Trait.ELEMENTWISE)
def _elementwise(node: Node) -> Iterator[Factor]:
    return (Factor(_aligned(node, back + 1, _every_port(node))) for back in range(_rank(node, RESULT)))


@FACTORS.of("Expand")
def _expand(node: Node) -> Iterator[Factor]:
    return (Factor(_aligned(node, back + 1, (0, RESULT))) for back in range(_rank(node, RESULT)))


@FACTORS.of(Trait.VIEW)
def _view(node: Node) -> Iterator[Factor]:
    """Two axes start at the same stride, as all features and the heads do, so equal pieces of them are the same."""
    old, new = _shape(node, 0), _shape(node, RESULT)
    for side in (_from_axis, _before_axis):  # either may hold a size that is unknown
        starts = {side(new, axis): axis for axis, size in enumerate(new) if size != 1}
        for axis, size in enumerate(old):
            if size != 1 and (start := side(old, axis)) and start in starts:
                yield Factor({0: axis, RESULT: starts[start]})


def _from_axis(shape: dims.Shape, axis: int) -> dims.Dim:
    return dims.product(shape[axis:])


def _before_axis(shape: dims.Shape, axis: int) -> dims.Dim:
    return dims.product(shape[:axis])


@FACTORS.of("Transpose")
def _transpose(node: Node) -> Iterator[Factor]:
    order = node.attrs["perm"] or range(_rank(node))[::-1]
    return (Factor({0: old, RESULT: new}) for new, old in enumerate(order))


@FACTORS.of("Concat", "Split")
def _joint(node: Node) -> Iterator[Factor]:
    axis = node.attrs["axis"] % _rank(node)
    whole, parts = (
        (RESULT, range(len(node.inputs))) if node.op == "Concat" else (0, _every_port(node)[len(node.inputs) :])
    )
    yield from _but_for(node, [axis], [whole, *parts])
    yield Factor({whole: axis}, parts=tuple({part: axis} for part in parts))


@FACTORS.of("Slice")
def _slice(node: Node) -> Iterable[Factor]:
    axes = int_list(given) if (given := at(node, 3)) else range(size_at(node, 1, 0)) if _rank(node, 1) else None
    return _but_for(node, axes, (0, RESULT)) if axes else ()


@FACTORS.of("TensorScatter")
def _tensor_scatter(node: Node) -> Iterator[Factor]:
    return _but_for(node, (0, node.attrs["axis"]), (0, 1, RESULT))


@FACTORS.of("Gather")
def _gather(node: Node) -> Iterator[Factor]:
    rank, axis = _rank(node), node.attrs["axis"] % _rank(node)
    for other in range(rank):
        if other != axis:
            yield Factor({0: other, RESULT: other if other < axis else other + _rank(node, 1) - 1})
    if (rank, axis) == (2, 0) and not node.operands[1].is_constant and node.output.dtype.kind != "b":
        yield Factor({0: 0}, "sum")  # an embedding: a device gives zeros for the rows that it lacks


@FACTORS.of("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Iterator[Factor]:
    return _but_for(node, [node.attrs["axis"]], (0, RESULT))


@FACTORS.of("LayerNormalization", "RMSNormalization")
def _norm(node: Node) -> Iterator[Factor]:
    return _but_for(node, range(node.attrs["axis"] % _rank(node), _rank(node)), _every_port(node))


@FACTORS.of(*REDUCTIONS)
def _reduction(node: Node) -> Iterator[Factor]:
    if (listed := int_list(given) if (given := at(node, 1)) else ()) is None:
        return
    reduced = reduced_axes(_rank(node), listed, node.attrs["noop_with_empty_axes"])
    for axis in range(_rank(node)):
        if axis not in reduced:
            yield Factor({0: axis, RESULT: axis - (0 if node.attrs["keepdims"] else sum(a < axis for a in reduced))})
        elif node.op in _PARTIAL_AFTER and node.output.dtype.kind != "b":
            yield Factor({0: axis}, _PARTIAL_AFTER[node.op])


@FACTORS.of("QuantizeLinear", "DequantizeLinear")
def _quantizer(node: Node) -> Iterator[Factor]:
    block, rank = node.attrs["block_size"], _rank(node)
    for axis in range(rank):
        tie, is_grain = {0: axis, RESULT: axis}, axis == node.attrs["axis"] % rank
        if block:
            tie |= _aligned(node, rank - axis, (1, 2))
        elif is_grain:
            tie |= _aligned(node, 1, (1, 2))
        if not (block and is_grain and 1 in tie and size_at(node, 0, axis) % block):
            yield Factor(tie)


@FACTORS.of("MatMul", "MatMulInteger")
def _matmul(node: Node) -> Iterator[Factor]:
    """The columns come first: a linear layer is cut by those."""
    if _rank(node, 1) > 1:
        yield Factor(_aligned(node, 1, (1, 3, RESULT)))
    yield Factor({0: _rank(node) - 1, 1: max(_rank(node, 1) - 2, 0)}, "sum")
    if min(_rank(node), _rank(node, 1)) > 1:
        yield from (Factor(_aligned(node, back + 1, _every_port(node))) for back in range(2, _rank(node, RESULT)))


@FACTORS.of("Gemm")
def _gemm(node: Node) -> Iterator[Factor]:
    inner = int(bool(node.attrs["transB"]))
    yield Factor({1: 1 - inner, **_aligned(node, 1, (2, RESULT))})
    yield Factor({0: int(not node.attrs["transA"]), 1: inner}, "sum")


@FACTORS.of(Trait.ATTENTION)
def _attention(node: Node) -> Iterator[Factor]:
    is_packed = _rank(node) == 3
    axis = 2 if is_packed else 1
    heads = (
        [node.attrs["q_num_heads"], node.attrs["kv_num_heads"]] if is_packed else [size_at(node, p, 1) for p in (0, 1)]
    )
    queries = {0: axis, **_aligned(node, 3, [3])}
    shared = {1: axis, 2: axis, **{port: 1 for port in (4, 5) if at(node, port)}}
    for index, which in enumerate(node.attrs[RESULTS][: len(node.outputs)]):
        (shared if which in (1, 2) else queries)[result(index)] = 1 if which else axis
    yield Factor(queries, shared={} if heads[1] == 1 else shared, heads=tuple(heads))


@FACTORS.of("RotaryEmbedding")
def _rotary(node: Node) -> Iterator[Factor]:
    if _rank(node) == 4:
        yield Factor({0: 1, RESULT: 1})
    elif node.attrs["num_heads"] > 1:
        yield Factor({0: 2, RESULT: 2}, heads=(node.attrs["num_heads"],))


@FACTORS.of(EXPERTS)
def _experts(node: Node) -> Iterator[Factor]:
    """Each expert's inner axis, which loads all devices alike. Or whole experts, which suits any quantization."""
    block, scales = node.attrs["block_size"], [port for port in (6, 7, 8) if at(node, port)]
    if not scales or (block and size_at(node, 3, 2) % block == 0):
        yield Factor({3: 2, 4: 2, 5: 1, **{port: 1 if port == 8 else 2 for port in scales}}, "sum")
    if not node.attrs["total"]:
        yield Factor(dict.fromkeys((3, 4, 5, *scales), 0), "sum")
