"""Puts the branch that is taken in the place of an If whose condition is known."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Node, Value
from npulab.ir.analysis.inference import with_inputs
from npulab.passes.graph.matching import scalar
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.rewrite import Replacement, Rewriter


@dataclass(frozen=True)
class ConstantBranches(TensorRewrite):
    """Replace an If on a constant condition with the branch that it takes."""

    name = "constant-branches"
    exact = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        condition = scalar(node.inputs[0]) if node.op == "If" else None
        if condition is None:
            return None
        branch = node.subgraphs["then_branch" if condition else "else_branch"]
        if branch.pinned:
            return None
        outer: dict[str, Value] = {inner.name: value for inner, value in zip(branch.inputs, node.operands[1:])}
        outer |= {name: replace(value, name=rw.value_names.fresh(name)) for name, value in branch.constants.items()}
        for inner in branch.nodes:
            outputs = tuple(replace(value, name=rw.value_names.fresh(value.name)) for value in inner.outputs)
            moved = replace(inner, name=rw.node_names.fresh(inner.name), outputs=outputs)
            moved = rw.append(with_inputs(moved, [value and outer[value.name] for value in inner.inputs]))
            outer |= {old.name: new for old, new in zip(inner.outputs, moved.outputs)}
        return [outer[value.name] for value in branch.outputs]
