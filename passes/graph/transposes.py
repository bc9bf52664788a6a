"""Joins and cancels transposes, across elementwise ops too."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from npulab.ir import Graph, Node, TensorType, Trait, Value, has_trait
from npulab.passes.graph.matching import AFFINE, commuted, is_dequantizer, is_quantizer, with_attrs
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter

_AFFINE_STEPS = 6


@dataclass(frozen=True)
class Transposes(TensorRewrite):
    """Join transposes, and move one behind elementwise ops where it meets another or parts a Conv from its bias."""

    name = "transposes"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if has_trait(node, Trait.ELEMENTWISE):
            return _sunk(node, rw)
        inner = rw.producer(node.operands[0], "Transpose") if node.op == "Transpose" else None
        first, second = inner and permutation(inner), inner and permutation(node)
        if not inner or not first or not second:
            return None
        perm = [first[axis] for axis in second]
        return inner.operands[0] if perm == sorted(perm) else rw.op("Transpose", inner.operands[0], perm=perm)


def permutation(transpose: Node) -> tuple[int, ...] | None:
    perm: tuple[int, ...] | None = transpose.attrs["perm"]
    rank = transpose.operands[0].rank
    return tuple(reversed(range(rank))) if perm is None and rank is not None else perm


def _sunk(node: Node, rw: Rewriter) -> Replacement:
    makers = {value: rw.producer(value, "Transpose") for value in node.operands if not value.is_constant}
    perms = {maker and permutation(maker) for maker in makers.values()}
    perm = perms.pop() if len(perms) == 1 else None
    if not perm or node.output.rank != len(perm):
        return None
    sources = {value: maker.operands[0] for value, maker in makers.items() if maker}
    if _touches_quantizer(node, sources, rw):
        return None
    # One transpose of the full size must go for the one that comes.
    if not any(rw.uses(value) == node.inputs.count(value) and _has_full_size(value, node) for value in sources):
        return None
    if node.name not in rw.once(_leading_to_transposes) and not _scales_convolution(node, sources, rw):
        return None
    inputs = [value and (sources.get(value) or _turned_back(value, perm, rw)) for value in node.inputs]
    return rw.add("Transpose", with_attrs(rw, node, inputs).outputs, {"perm": perm}).output


def _touches_quantizer(node: Node, sources: dict[Value, Value], rw: Rewriter) -> bool:
    """Then the order of the two says which of them runs on integers."""
    makers, readers = map(rw.producer, sources.values()), rw.graph.consumers.get(node.output.name, ())
    return any(maker and is_dequantizer(maker) for maker in makers) or any(map(is_quantizer, readers))


def _has_full_size(value: Value, node: Node) -> bool:
    return all(size != 1 or full == 1 for size, full in zip(value.shape or (), node.output.shape or ()))


def _scales_convolution(node: Node, sources: dict[Value, Value], rw: Rewriter) -> bool:
    """Whether the node is one of a few affine steps behind a convolution, into which they can then be folded."""
    value = next(iter(sources.values()))
    for _ in range(_AFFINE_STEPS):
        step = node.op in AFFINE and any(other.is_constant and not x.is_constant for x, other in commuted(node))
        maker = rw.producer(value)
        if not step or not maker or not maker.operands:
            break
        if maker.op in ("Conv", "ConvTranspose"):
            return True
        node, value = maker, next((each for each in maker.operands if not each.is_constant), value)
    return False


def _turned_back(constant: Value, perm: tuple[int, ...], rw: Rewriter) -> Value:
    if constant.type.size == 1:
        return constant
    shape, back = (1,) * (len(perm) - (constant.rank or 0)) + constant.type.static_shape, np.argsort(perm)
    if constant.data is None:
        return rw.constant(TensorType(constant.dtype, [shape[axis] for axis in back]), name=constant.name)
    return rw.constant(constant.data.reshape(shape).transpose(back).copy(), name=constant.name)


def _leading_to_transposes(graph: Graph) -> set[str]:
    """The elementwise nodes from which a Transpose is reached through elementwise nodes alone."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        readers = graph.consumers[node.output.name] if has_trait(node, Trait.ELEMENTWISE) else ()
        if any(reader.op == "Transpose" or reader.name in found for reader in readers):
            found.add(node.name)
    return found
