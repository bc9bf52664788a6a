"""Lets a built-in pass regroup 16-bit arithmetic at each site where the checker shows that nothing new overflows."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace

from npulab.equiv import Verdict
from npulab.equiv.checker import Checker
from npulab.equiv.numeric.judge import Rules
from npulab.equiv.tuning import LARGE_ACCURACY_LOSS
from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.core.dtypes import FLOAT32
from npulab.passes.allowance import HalfSites
from npulab.passes.graph.matching import HALF_FLOATS
from npulab.passes.rewrite import Replacement, Rewriter, rewrite


@dataclass(frozen=True)
class Attempt:
    """What a pass gave, and the 16-bit sites that it rewrote for that."""

    graph: Graph
    sites: HalfSites


def vetted(
    before: Graph, first: Attempt, attempt: Callable[[Set[str]], Attempt], checker: Checker, rules: Rules
) -> tuple[Set[str], Verdict | None, dict[str, Verdict]]:
    """The sites that pass, the verdict with just those, and why each other one does not.

    `attempt` runs the pass with only the given sites open to it.
    """
    accepted: set[str] = set()
    last, refused, pending = None, {}, [list(first.sites)]
    while pending:
        group = pending.pop()
        tried = first if len(group) == len(first.sites) else attempt(accepted.union(group))
        if tried.sites.keys().isdisjoint(group):
            continue  # they build on a rewrite that was refused
        replaced = {name for names in tried.sites.values() for name in names}
        # This comes first, since the checker would search long for inputs that reach each overflow of the pieces.
        verdict = checker.check(_without_inner_rounding(before, replaced), tried.graph, rules, end_to_end=True)
        if _clears(verdict):
            reason = f"against the replaced steps computed in float32, {verdict.reason}"
            verdict = replace(verdict, reason=reason, error=checker.compare_ends(before, tried.graph).error)
        else:
            verdict = checker.check(before, tried.graph, rules, end_to_end=True)
        if _clears(verdict):
            accepted, last = set(tried.sites), verdict
        elif len(group) == 1:
            refused[group[0]] = verdict
        elif blamed := _blamed(verdict, group, tried.sites):
            refused[blamed] = verdict
            pending.append([site for site in group if site != blamed])
        else:
            pending += [group[len(group) // 2 :], group[: len(group) // 2]]
    return accepted, last, refused


def _clears(verdict: Verdict) -> bool:
    return verdict.status == "equivalent" and verdict.accuracy_loss < LARGE_ACCURACY_LOSS


def _blamed(verdict: Verdict, group: list[str], sites: HalfSites) -> str | None:
    at = verdict.location
    names = {at.node, at.before_node, at.inner} if at else set()
    return next((site for site in group if not names.isdisjoint(sites.get(site, ()))), None)


def _without_inner_rounding(graph: Graph, names: Set[str]) -> Graph:
    """The graph with these 16-bit nodes computed in float32, and rounded only for other readers.

    A fused op differs from its pieces wherever they overflow and it does not, as a norm's squares do from 256 on.
    Against this graph, only an overflow of its own shows.
    """

    def widened(value: Value | None, rw: Rewriter) -> Value | None:
        if value is None or value.dtype not in HALF_FLOATS:
            return value
        rounding = rw.producer(value, "Cast")
        if rounding and rounding.name in rw.once(_roundings):
            return rounding.operands[0]
        return rw.add("Cast", [value], {"to": FLOAT32}).output

    def rule(node: Node, rw: Rewriter) -> Replacement:
        if node.name in names and node.op == "Cast" and node.output.dtype == FLOAT32:
            return widened(node.operands[0], rw) if node.operands[0].dtype in HALF_FLOATS else None
        if node.name not in names or node.op == "Cast" or has_trait(node, Trait.FILL) or node.subgraphs:
            return None
        if len(node.outputs) > 1 or node.output.dtype not in HALF_FLOATS:
            return None
        wide = rw.add(node.op, [widened(value, rw) for value in node.inputs], node.attrs)
        rw.once(_roundings).add(node.name)  # the last new node takes that name
        return rw.add("Cast", wide.outputs, {"to": node.output.dtype})

    return rewrite(graph, rule, repeat=False)


def _roundings(graph: Graph) -> set[str]:
    return set()
