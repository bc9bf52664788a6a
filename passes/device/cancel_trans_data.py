"""Removes conversions of layout that need not run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Emitter, Graph, Node, TensorType, Value
from npulab.ir.analysis.weights import folded
from npulab.ir.core.layout import layout_of, to_origin, to_storage
from npulab.ir.core.types import BLOCKED_FORMATS
from npulab.passes.base import Context
from npulab.passes.device.drop_plan import unplanned_if_changed
from npulab.passes.rewrite import Replacement, RewritePass, Rewriter


@dataclass(frozen=True)
class CancelTransData(RewritePass):
    """Cancel pairs of TransData, shorten chains of them to one, and convert constants ahead of time."""

    name = "cancel-trans-data"
    exact = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return unplanned_if_changed(graph, super().run(graph, context))

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op != "TransData":
            return None
        earlier = rw.producer(node.operands[0], "TransData")
        source, wanted = (earlier or node).operands[0], node.output.type
        if (source.type.format, layout_of(source.type)) == (wanted.format, layout_of(wanted)):
            return source
        if not source.is_constant and (not earlier or source.type.origin_format != wanted.origin_format):
            return None
        return converted(rw, source, replace(node.output, name=rw.value_names.fresh(node.output.name)))


def converted(emitter: Emitter, source: Value, result: Value) -> Value:
    """`result`, made from the same tensor in another layout: by a TransData, or at once from a constant."""
    if source.data is not None:
        data = to_storage(to_origin(source.data, source.type), result.type)
        data.flags.writeable = False
        return replace(result, data=data)
    attrs = {"dst_format": result.type.format, "src_format": source.type.format, "c0": _c0(result.type)}
    if source.identity:
        return folded(result, [Node("convert", "TransData", (source,), (result,), attrs)], result)
    name = emitter.node_names.fresh(f"{source.name}:to_{result.type.format}")
    return emitter.append(Node(name, "TransData", (source,), (result,), attrs)).output


def _c0(tensor: TensorType) -> int | None:
    return tensor.static_shape[-1] if tensor.format in BLOCKED_FORMATS else None
