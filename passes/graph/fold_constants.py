"""Evaluates nodes whose operands are all constants."""

from dataclasses import dataclass, replace

from npulab.interp import run_node, running
from npulab.interp.backend.kernel import KERNELS
from npulab.ir import Array, Node, Value
from npulab.ir.core.marks import NO_TASK
from npulab.passes.rewrite import Replacement, RewritePass, Rewriter
from npulab.support.errors import ExecutionError, LimitError

# The first marks a weight as quantized, the second is a copy that a memory plan needs, and the third may never end.
_KEPT = ("DequantizeLinear", "TensorMove", "Loop")


@dataclass(frozen=True)
class FoldConstants(RewritePass):
    """Evaluate nodes whose operands are all constants, unless that makes the model larger by `max_growth` bytes."""

    name = "fold-constants"
    exact = True
    repeats = False

    max_growth: int = 2**20

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if any(value.data is None for value in node.operands) or node.op in _KEPT or node.marks.get(NO_TASK):
            return None
        if node.op == "Identity":
            return node.inputs[0]
        ops = {node.op, *(inner.op for body in node.subgraphs.values() for inner in body.walk())}
        freed = {value.name: value.type.nbytes for value in node.operands if rw.uses(value) == node.inputs.count(value)}
        budget = self.max_growth + sum(freed.values())
        if ops - KERNELS.keys() or sum(value.type.nbytes for value in node.outputs if value.type.is_static) > budget:
            return None
        try:
            with running():
                results = run_node(node, [value and value.data for value in node.inputs])
        except (ExecutionError, LimitError) as error:
            rw.context.note(f"not folded: {error}")
            return None
        if sum(result.nbytes for result in results) > budget and not all(v.type.is_static for v in node.outputs):
            return None
        return [_constant(rw, value, result) for value, result in zip(node.outputs, results)]


def _constant(rw: Rewriter, old: Value, array: Array) -> Value:
    # A view of a constant is shared as it is; a strided one would slow every reader.
    new = rw.constant(array if array.flags.c_contiguous else array.copy())
    return replace(new, type=replace(new.type, format=old.type.format, origin=old.type.origin))
