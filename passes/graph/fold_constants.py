"""Evaluates nodes whose operands are all constants."""

from dataclasses import dataclass

from npulab.interp import run_node, running
from npulab.ir import ExecutionError, Node
from npulab.passes.rewrite import Replacement, RewritePass, Rewriter


@dataclass(frozen=True)
class FoldConstants(RewritePass):
    """Evaluate nodes whose operands are all constants, unless that makes the model larger by `max_growth` bytes."""

    name = "fold-constants"
    exact = True

    max_growth: int = 2**20

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if any(value.data is None for value in node.operands):
            return None
        budget = self.max_growth + sum(value.type.nbytes for value in node.operands)
        if sum(value.type.nbytes for value in node.outputs if value.type.is_static) > budget:
            return None
        try:
            with running():
                results = run_node(node, [value and value.data for value in node.inputs])
        except ExecutionError as error:
            rw.context.note(f"not folded: {error}")
            return None
        return [rw.constant(result.copy(), name=value.name) for value, result in zip(node.outputs, results)]
