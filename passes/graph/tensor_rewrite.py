"""The base of the built-in rules. It holds each to what `npulab opt` promises of the model that it saves."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from npulab.ir import Graph, Node, Trait, has_trait
from npulab.ir.analysis.discontinuity import fragile_values, has_fragile_results
from npulab.ir.analysis.labels import retied, untied
from npulab.ir.core.dtypes import REALS
from npulab.ir.core.marks import GUESSED
from npulab.passes.allowance import Allowance
from npulab.passes.base import Context
from npulab.passes.graph.matching import HALF_FLOATS, is_dequantizer
from npulab.passes.rewrite import Effect, Replacement, RewritePass, Rewriter, map_subgraphs, sweep_until_done


@dataclass(frozen=True)
class TensorRewrite(RewritePass):
    """A rule's result is taken only if it flips no discontinuous op, parts no quantizer from its reader, fits the
    opset, and makes nothing larger. In 16 bits the checker decides on each site that rounds another way.
    """

    # Further down, shapes describe storage and a copy may be there on purpose.
    runs_below_graph_level: ClassVar[bool] = False
    # It makes one op of many pieces, which is a loss if a piece stays for another reader.
    fuses: ClassVar[bool] = False

    def moves_last_bits(self, node: Node) -> bool:
        """Whether rewriting the node may round its result another way."""
        return not self.exact

    def pays_for(self, node: Node, effect: Effect, rw: Rewriter, allowance: Allowance) -> bool:
        return allowance.spend(effect.growth)

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.level != "graph" and not self.runs_below_graph_level:
            return graph
        context = replace(context, allowance=context.allowance or Allowance(graph))
        return retied(self._rewritten(untied(graph), context, False), graph)

    def _rewritten(self, graph: Graph, context: Context, has_fragile_outputs: bool) -> Graph:
        fragile = fragile_values(graph, has_fragile_outputs)
        holders = (
            node for node in graph.nodes if has_trait(node, Trait.CONTROL) and has_fragile_results(node, graph, fragile)
        )
        bodies = {body for node in holders for body in node.subgraphs.values()}
        graph = map_subgraphs(graph, lambda body: self._rewritten(body, context, body in bodies))
        return sweep_until_done(graph, partial(self._guarded, fragile), context, self.repeats)

    def _guarded(self, fragile: set[str], node: Node, rw: Rewriter) -> Replacement:
        if GUESSED in node.marks or (result := self.rewrite(node, rw)) is None:
            return None
        effect, allowance = rw.effect(node, result), rw.context.allowance
        assert allowance is not None
        if (
            any(value.name in fragile for value in node.outputs)
            and self.moves_last_bits(node)
            and not allowance.may_regroup(self.name)
        ):
            return None
        if (self.fuses and leaves_pieces(effect, rw)) or _parts_quantizers(effect, rw):
            return None
        if not allowance.admits(node, effect.added, len(effect.dropped)):
            return None
        regroups_halves = not self.exact and self.moves_last_bits(node) and node.output.dtype in HALF_FLOATS
        if regroups_halves and not allowance.may_round_halves(self.name, node):
            return None
        if not self.pays_for(node, effect, rw, allowance):
            return None
        if regroups_halves:
            allowance.note_half_site(node, effect.dropped)
        return result


def _parts_quantizers(effect: Effect, rw: Rewriter) -> bool:
    """Whether a DequantizeLinear would get a second reader, as when a rule reads past a node that others still need."""
    for value in {value for node in effect.added for value in node.operands}:
        if (maker := rw.producer(value)) and is_dequantizer(maker):
            gained, lost = (sum(value in node.operands for node in nodes) for nodes in (effect.added, effect.dropped))
            if gained > lost:
                return True
    return False


def leaves_pieces(effect: Effect, rw: Rewriter) -> bool:
    """Whether arithmetic that the fused op does again is still read by another node."""
    kept = {value for node in effect.added for value in node.operands}
    pending = [value for node in effect.dropped for value in node.operands]
    while pending:
        value = pending.pop()
        maker = rw.producer(value) if value not in kept and value.dtype in REALS else None
        if maker and maker not in effect.dropped:
            if not has_trait(maker, Trait.VIEW):
                return True
            pending.append(maker.operands[0])
    return False
