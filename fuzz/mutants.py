"""Small deliberate changes to a graph, of the kinds that a faulty pass makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from npulab.ir import OPS, Graph, Node, Trait, Value, has_trait, verify
from npulab.ir.core import dtypes
from npulab.passes.rewrite import Replacement, Rewriter, rewrite
from npulab.support.errors import NpulabError

_OTHER_TEXT = {"none": "tanh", "tanh": "none", "constant": "edge", "edge": "reflect", "reflect": "edge"}
_NARROWER = {"float64": "float32", "float32": "float16", "int64": "int32", "int32": "int8"}
_ATTEMPTS = 50


@dataclass(frozen=True)
class Mutant:
    """A valid graph that may or may not compute something else."""

    graph: Graph
    kind: str
    node: str


def mutants(graph: Graph, seed: int = 0) -> Iterator[Mutant]:
    """One change at a time, the kinds by turns, for as long as the graph offers any."""
    rng = np.random.default_rng(seed)
    kinds = list(KINDS) if graph.nodes else []
    while kinds:
        for kind in list(kinds):
            nodes = (graph.nodes[index] for index in rng.permutation(len(graph.nodes))[:_ATTEMPTS].tolist())
            if mutant := next(filter(None, (mutate(graph, node, kind, rng) for node in nodes)), None):
                yield mutant
            else:
                kinds.remove(kind)


def mutate(graph: Graph, node: Node, kind: str, rng: Generator) -> Mutant | None:
    """None where the node offers no change of this kind, or the change breaks the graph."""

    def rule(offered: Node, rw: Rewriter) -> Replacement:
        return KINDS[kind](offered, rw, rng) if offered is node else None

    try:
        changed = rewrite(graph, rule, repeat=False)
        verify(changed, verified=graph)
    except NpulabError:
        return None
    return None if changed is graph else Mutant(changed, kind, node.name)


def _again(node: Node, rw: Rewriter, inputs: Any = None, **attrs: Any) -> Node:
    return rw.add(
        node.op, node.inputs if inputs is None else inputs, {**node.attrs, **attrs}, outputs=len(node.outputs)
    )


def _with_operand(node: Node, rw: Rewriter, place: int, value: Value) -> Node:
    return _again(node, rw, [*node.inputs[:place], value, *node.inputs[place + 1 :]])


def _attribute(node: Node, rw: Rewriter, rng: Generator) -> Replacement:
    choices: dict[str, Any] = {}
    for name, item in node.attrs.items():
        if isinstance(item, float):
            choices[name] = item * float(rng.choice([1.01, 2, 10])) if item else 0.1
        elif isinstance(item, int) and name != "axis":
            choices[name] = int(not item)
        elif isinstance(item, str) and item in _OTHER_TEXT:
            choices[name] = _OTHER_TEXT[item]
        elif isinstance(item, tuple) and len(item) > 1 and name != "perm":
            choices[name] = (item[0] + 1, *item[1:-1], max(item[-1] - 1, 0)) if name == "pads" else item[::-1]
    changed = sorted(name for name, item in choices.items() if item != node.attrs[name])
    return _again(node, rw, **{(name := changed[rng.integers(len(changed))]): choices[name]}) if changed else None


def _operand_order(node: Node, rw: Rewriter, rng: Generator) -> Replacement:
    if len(node.operands) < 2 or None in node.inputs or has_trait(node, Trait.COMMUTATIVE):
        return None
    inputs = list(node.operands)
    first, second = rng.permutation(len(inputs))[:2].tolist()
    inputs[first], inputs[second] = inputs[second], inputs[first]
    return None if inputs[first] is inputs[second] else _again(node, rw, inputs)


def _axis(node: Node, rw: Rewriter, rng: Generator) -> Replacement:
    rank = node.operands[0].rank if node.operands else None
    if not rank or rank < 2:
        return None
    shift = int(rng.integers(1, rank))
    if isinstance(axis := node.attrs.get("axis"), int):
        return _again(node, rw, axis=(axis + shift) % rank)
    if perm := node.attrs.get("perm"):
        return _again(node, rw, perm=(*perm[: shift - 1], perm[shift], perm[shift - 1], *perm[shift + 1 :]))
    for place, (name, value) in enumerate(zip(OPS[node.op].operands if node.op in OPS else (), node.inputs)):
        if name in ("axis", "axes") and value and value.data is not None:
            return _with_operand(node, rw, place, rw.constant((value.data + shift) % rank))
    return None


def _constant(node: Node, rw: Rewriter, rng: Generator) -> Replacement:
    found = [(at, v.data) for at, v in enumerate(node.inputs) if v and v.data is not None and v.data.size]
    if not found:
        return None
    place, data = found[rng.integers(len(found))]
    changed = data.copy()
    if data.dtype not in dtypes.REALS:
        changed.flat[rng.integers(data.size)] += np.ones((), data.dtype)
    elif data.size > 1 and rng.random() < 0.5:
        changed.flat[rng.integers(data.size)] += np.abs(data).max()
    else:
        changed = np.asarray(data * rng.choice([1.001, 1.05, -1]), data.dtype) if data.any() else np.ones_like(data)
    return _with_operand(node, rw, place, rw.constant(changed))


def _dropped_node(node: Node, rw: Rewriter, rng: Generator) -> Replacement:
    alike = [value for value in node.operands if value.type == node.output.type and value.data is None]
    return alike[rng.integers(len(alike))] if alike and len(node.outputs) == 1 else None


def _dtype(node: Node, rw: Rewriter, rng: Generator) -> Replacement:
    """The result takes a detour through a narrower type."""
    if len(node.outputs) > 1 or node.output.dtype.name not in _NARROWER:
        return None
    narrow = rw.op("Cast", _again(node, rw).output, to=_NARROWER[node.output.dtype.name])
    return rw.add("Cast", [narrow], {"to": node.output.dtype})


KINDS: Mapping[str, Callable[[Node, Rewriter, Generator], Replacement]] = {
    "attribute": _attribute,
    "operand order": _operand_order,
    "axis": _axis,
    "constant": _constant,
    "dropped node": _dropped_node,
    "dtype": _dtype,
}
