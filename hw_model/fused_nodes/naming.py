"""Names a fused kernel by what it does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from npulab.ir import Node, Trait, has_trait
from npulab.ir.build.outlining import FUSED_DOMAIN
from npulab.ir.core.dtypes import BITS, INTEGERS
from npulab.ir.loop_nest.nest import BROADCAST, ELEMENTWISE, FUSED, REDUCTIONS, LoopNest

_SPELLINGS = {
    "kernel.Maximum": "Max",
    "kernel.Minimum": "Min",
    "kernel.Ln": "Log",
    "kernel.Select": "Where",
    "QuantizeLinear": "Quantize",
    "DynamicQuantizeLinear": "Quantize",
    "DequantizeLinear": "Dequantize",
    "LayerNormalization": "LayerNorm",
    "RMSNormalization": "RMSNorm",
    "BatchNormalization": "BatchNorm",
    BROADCAST: "Expand",
    **{op: "Reduce" + op.removeprefix("kernel.") for op in REDUCTIONS},
}
# These only bring the operands to the work, or the result away from it.
_ERRANDS = frozenset({"Cast", "Transpose", "Expand", "Slice", "Split"})
# What the known formulas are made of.
_PIECES = _ERRANDS | {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Round", "Clip", "Concat"),
    *("Max", "Min", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean"),
}
_MOST_WORDS = 4


def kernel_op(node: Node) -> str:
    """The op under which an estimate lists a node's kernel."""
    if node.op != FUSED:
        return node.op.removeprefix(FUSED_DOMAIN)
    body = LoopNest.of(node).body.nodes
    return what_it_does([each for each in body if each.op in (*ELEMENTWISE, *REDUCTIONS, BROADCAST)]) or "Copy"


def what_it_does(nodes: Sequence[Node]) -> str:
    """Such as Conv+Relu, Add+RMSNorm or Quantize, for tensor ops or a loop nest's ops in running order."""
    working = [node for node in nodes if not has_trait(node, Trait.VIEW)]
    swishes = [node for node in working if _is_swish(node, working)]
    gates = {value for node in swishes for value in node.operands}
    words = [
        "Swish" if node in swishes else _word(node)
        for node in working
        if not (node.output in gates and _word(node) == "Sigmoid")
    ]
    if formulas := _formulas(Counter(words), working):
        first = next(word for word in words if word not in _ERRANDS)
        words = ["Add"] * (first == "Add") + [word for word in words if word not in _PIECES] + formulas
    words = list(dict.fromkeys([word for word in words if word not in _ERRANDS] or words))
    return "+".join(words if len(words) <= _MOST_WORDS else [*words[: _MOST_WORDS - 1], "more"])


def _word(node: Node) -> str:
    return _SPELLINGS.get(node.op) or node.op.rpartition(".")[2]


def _is_swish(node: Node, nodes: Sequence[Node]) -> bool:
    return _word(node) == "Mul" and any(
        _word(each) == "Sigmoid" and {each.output, *each.operands} == set(node.operands) for each in nodes
    )


def _formulas(count: Counter[str], nodes: Sequence[Node]) -> list[str]:
    """The well-known functions that these pieces add up to."""
    found = []
    sums = count["ReduceSum"] + count["ReduceMean"]
    if count["ReduceMax"] and count["Exp"] and sums:
        found.append("LogSoftmax" if count["Log"] else "Softmax")
    elif sums and count["Sqrt"] and count["Add"] and count["Div"] + count["Reciprocal"]:
        found.append("LayerNorm" if sums > 1 and count["Sub"] else "RMSNorm")
    if count["Concat"] and count["Slice"] + count["Split"] and count["Neg"] + count["Sub"] and count["Mul"] > 1:
        found.append("RotaryEmbedding")
    makes_bytes = any(node.output.dtype in INTEGERS and BITS[node.output.dtype] <= 8 for node in nodes)
    return found + ["Quantize"] * bool(count["Round"] and makes_bytes)
