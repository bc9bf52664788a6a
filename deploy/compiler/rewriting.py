"""Applies the graph passes' own rules, without the guards that only a saved model needs: opsets, growth, last bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from npulab.hw_model.fused_nodes.loading import runs_on_cube, widens
from npulab.ir import Graph, Node, Value
from npulab.ir.core.dtypes import REALS
from npulab.ir.core.marks import GUESSED
from npulab.passes.allowance import Allowance
from npulab.passes.base import Context
from npulab.passes.graph.attention import Attention
from npulab.passes.graph.broadcasts import Broadcasts
from npulab.passes.graph.casts import Casts
from npulab.passes.graph.common_subexpressions import CommonSubexpressions
from npulab.passes.graph.constant_branches import ConstantBranches
from npulab.passes.graph.fold_affine import FoldAffine
from npulab.passes.graph.fold_pad import FoldPad
from npulab.passes.graph.gelu import Gelu
from npulab.passes.graph.identities import Identities
from npulab.passes.graph.matching import VIEWS, with_attrs
from npulab.passes.graph.norms import Norms
from npulab.passes.graph.reshapes import Reshapes
from npulab.passes.graph.softmax import Softmax
from npulab.passes.graph.tensor_rewrite import TensorRewrite, leaves_pieces
from npulab.passes.graph.transposes import Transposes, permutation
from npulab.passes.rewrite import Replacement, Rewriter, sweep_until_done


class _UnitTransposes(TensorRewrite):
    """A transpose that moves only axes of size 1, as that of one token's heads does, is a view."""

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op != "Transpose" or not node.output.type.is_static or not node.output.type.size:
            return None
        x = node.operands[0]
        moved = [axis for axis in permutation(node) or () if x.type.static_shape[axis] > 1]
        return rw.add("Reshape", [x, list(node.output.type.static_shape)]) if moved == sorted(moved) else None


class _IdleWidenings(TensorRewrite):
    """A tensor that is widened, moved about and narrowed again can be moved about as it is."""

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        moves, last = [], node
        while node.op == "Cast" and (move := rw.producer(last.operands[0], "Transpose", *VIEWS, sole_use=True)):
            moves.append(last := move)
        first = rw.producer(last.operands[0], "Cast") if moves else None
        if (
            not first
            or not widens(first)
            or (x := first.operands[0]).dtype != node.output.dtype
            or not {x.dtype, first.output.dtype} <= REALS
        ):
            return None
        for move in reversed(moves):
            x = with_attrs(rw, move, [x, *move.inputs[1:]]).output
        return x


class _OwnDequantizers(TensorRewrite):
    """Each matmul or convolution gets a dequantizer of its own, with which it then makes one integer kernel."""

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        def own(value: Value | None) -> Value | None:
            maker = rw.producer(value, "DequantizeLinear")
            is_shared = maker and rw.uses(maker.output) > node.inputs.count(value)
            return with_attrs(rw, maker, maker.inputs).output if maker and is_shared else value

        inputs = tuple(map(own, node.inputs)) if runs_on_cube(node) else node.inputs
        return None if inputs == node.inputs else with_attrs(rw, node, inputs)


class _OpenConvolutions(TensorRewrite):
    """A QLinearConv as a Conv between its quantizers, which is the form that layouts and fusion know."""

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op != "QLinearConv":
            return None
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = node.operands
        factors = rw.op("DequantizeLinear", x, x_scale, x_zero), rw.op("DequantizeLinear", w, w_scale, w_zero, axis=0)
        bias = [rw.op("Mul", rw.op("DequantizeLinear", each, w_scale, axis=0), x_scale) for each in bias]
        product = rw.add("Conv", [*factors, *bias], node.attrs, name=node.name)
        return rw.add("QuantizeLinear", [product.output, y_scale, y_zero]).output


def taken_branches(graph: Graph) -> Graph:
    return _rewritten(graph, [ConstantBranches()]) if any(node.op == "If" for node in graph.nodes) else graph


def recovered(graph: Graph) -> Graph:
    """The graph without idle nodes, and with the ops that exporters take apart put together again."""
    tidying = Identities(), Casts(), Broadcasts(), CommonSubexpressions()
    graph = _rewritten(graph, [_OpenConvolutions(), *tidying], repeat=False)
    graph = _rewritten(graph, [Norms(), Gelu(), Softmax()], repeat=False)
    return _rewritten(graph, [Attention(narrows_scores=True)], repeat=False)


def shortened(graph: Graph) -> Graph:
    """The graph with chains of moves joined, and with pads, scales and shifts inside the layers beside them."""
    chains = Transposes(), _UnitTransposes(), Reshapes(), Casts(), _IdleWidenings(), Identities()
    return _with_layers_named(_rewritten(graph, [*chains, FoldPad(), FoldAffine(), _OwnDequantizers()]))


def _with_layers_named(graph: Graph) -> Graph:
    """A rewrite names a layer after the last node that it took in. A report should name the layer itself."""
    taken, nodes = {node.name for node in graph.nodes}, list(graph.nodes)
    for at, node in enumerate(nodes):
        is_copy = node.origin and not node.origin.inner and runs_on_cube(node) and node.name not in graph.pinned
        if node.origin and is_copy and node.origin.node not in taken:
            nodes[at] = replace(node, name=node.origin.node)
            taken.add(node.origin.node)
    return replace(graph, nodes=tuple(nodes))


def _rewritten(graph: Graph, rules: Sequence[TensorRewrite], repeat: bool = True) -> Graph:
    """One sweep serves all the rules, since a sweep costs more than a rule does."""
    context = Context(allowance=Allowance(graph, stays_onnx=False))
    return sweep_until_done(graph, partial(_first_that_applies, rules), context, repeat)


def _first_that_applies(rules: Sequence[TensorRewrite], node: Node, rw: Rewriter) -> Replacement:
    for rule in rules if GUESSED not in node.marks else ():
        result = rule.rewrite(node, rw)
        if result is not None and not (rule.fuses and leaves_pieces(rw.effect(node, result), rw)):
            return result
        rw.nodes.clear()
    return None
