"""The rewrite driver: sweeps over a graph in order, and offers each node to a rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from npulab.ir import Emitter, Graph, Node, TensorType, Trait, Value, has_trait
from npulab.ir.analysis.inference import with_inputs
from npulab.ir.build.builder import name_outputs
from npulab.ir.core.definition import is_opaque
from npulab.ir.ops.control import fits_attributes
from npulab.passes.base import Context, Pass
from npulab.support.errors import GraphError

Replacement: TypeAlias = Value | Sequence[Value] | Node | None
Rule: TypeAlias = Callable[[Node, "Rewriter"], Replacement]
Finding = TypeVar("Finding")
_MAX_SWEEPS = 64
_MAX_GROWTH = 64
_BYTES_OF_A_NODE = 64


class Effect(NamedTuple):
    """What taking a rule's result would do to the graph."""

    added: list[Node]
    dropped: set[Node]  # the replaced node, and all that only it needs
    growth: int  # in bytes of constants, other than the tiny ones that weigh no more than a node


class Rewriter(Emitter):
    """A rule's view of the graph. What it adds with `op` and `constant` is dropped unless the rule gives a result.

    All that comes before the offered node has already been rewritten.
    """

    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph.values, [node.name for node in graph.nodes])
        self.graph = graph  # as it was when this sweep began
        self.context = context
        self._kept: dict[str, Node] = {}
        self._makers: dict[str, Node] = {}
        self._current: dict[str, Value] = {}
        self._findings: dict[object, Any] = {}
        self._pinned = set(graph.pinned)
        self._inputs = {value.name for value in graph.inputs}
        self._outputs = {value.name for value in graph.outputs}
        self._uses = Counter(value.name for node in graph.nodes for value in node.operands)
        self._uses.update(value.name for value in graph.outputs)

    def producer(self, value: Value | None, *ops: str, sole_use: bool = False) -> Node | None:
        """The node that makes a value, if it is one of `ops` (or any, without them) and has no control edge."""
        node = self._makers.get(value.name) if value else None
        if not value or not node or (ops and node.op not in ops) or node.name in self._pinned:
            return None
        return None if sole_use and self.uses(value) > 1 else node

    def uses(self, value: Value) -> int:
        """How many times a value is read, as an output of the graph too."""
        return self._uses[value.name]

    def is_live(self, value: Value) -> bool:
        """Whether a value that a rule remembered from earlier in the sweep is still there."""
        return value.name in self._makers or value.is_constant or value.name in self._inputs

    def once(self, analysis: Callable[[Graph], Finding]) -> Finding:
        """`analysis(graph)`, worked out once a sweep. A table that it gives is the place for a rule's memory."""
        if analysis not in self._findings:
            self._findings[analysis] = analysis(self.graph)
        return self._findings[analysis]  # type: ignore[no-any-return]

    def effect(self, node: Node, result: Value | Sequence[Value] | Node) -> Effect:
        """For a rule to weigh its result before it gives it."""
        values = self._values_of(node, result)
        needed, added = {value.name for value in values}, []
        for new in reversed(self.nodes):
            if any(value.name in needed for value in new.outputs):
                needed.update(value.name for value in new.operands)
                added.append(new)
        read = [*values, *(value for new in added for value in new.operands)]
        change, dropped, pending = Counter(value.name for value in read), {node}, [node]
        while pending:
            gone = pending.pop()
            change.subtract(value.name for value in gone.operands)
            read += gone.operands
            for maker in self._makers_of(gone):
                is_read = any(self.uses(value) + change[value.name] for value in maker.outputs)
                if maker not in dropped and not is_read and not self._must_stay(maker):
                    dropped.add(maker)
                    pending.append(maker)
        constants = {value.name: value for value in read if value.is_constant}
        growth = sum(
            _weight(value) * ((self.uses(value) + change[name] > 0) - (self.uses(value) > 0))
            for name, value in constants.items()
        )
        return Effect(added[::-1], dropped, growth + sum(map(_held_weights, added)) - sum(map(_held_weights, dropped)))

    def sweep(self, rule: Rule) -> Graph:
        """Offer every node once. Gives the same graph object if the rule took none."""
        changed = False
        for original in self.graph.nodes:
            node = with_inputs(original, [value and self._now(value) for value in original.inputs])
            self.nodes.clear()
            result = None if is_opaque(node) else rule(node, self)
            if result is not None and result is not node and self._take(node, result):
                changed = True
            else:
                self._keep(node)
        if not changed:
            return self.graph
        outputs = tuple(map(self._now, self.graph.outputs))
        result_graph = replace(self.graph, nodes=tuple(self._kept.values()), outputs=outputs)
        return name_outputs(result_graph, [value.name for value in self.graph.outputs])

    def _now(self, value: Value) -> Value:
        return self._current.get(value.name, value)

    def _keep(self, node: Node) -> None:
        self._kept[node.name] = node
        for value in node.outputs:
            self._makers[value.name], self._current[value.name] = node, value

    def _take(self, node: Node, result: Value | Sequence[Value] | Node) -> bool:
        values = self._values_of(node, result)
        made = {value.name for new in self.nodes for value in new.outputs}
        own = {value.name for value in node.outputs} - made
        if tuple(values) == node.outputs and len(own) == len(values) and not isinstance(result, Node):
            return False
        if any(value.name in own for value in (*values, *(value for new in self.nodes for value in new.operands))):
            self.nodes.insert(0, node)  # the rule builds on the node's own results
        if not self.nodes and (node.name in self._pinned or self._only_names_output(node, values)):
            return False  # the control edges, or the output's name, would have no node to stay with
        for old, new in zip(node.outputs, self._commit(node, values)):
            if new.name != old.name:
                self._uses[new.name] += self._uses.pop(old.name, 0)
                if old.name in self._outputs:
                    self._outputs.add(new.name)
            self._current[old.name] = new
        self._release(node)
        return True

    def _values_of(self, node: Node, result: Value | Sequence[Value] | Node) -> list[Value]:
        if isinstance(result, Node) and result.decomposition and not fits_attributes(result.attrs):
            result = self.add(result.op, result.inputs, result.attrs)  # a copy with other attributes needs another body
        if isinstance(result, Node):
            self.nodes += [] if result in self.nodes else [result]
            result = result.outputs
        values = list(result) if isinstance(result, Sequence) else [result]
        if not all(isinstance(value, Value) for value in values):
            raise GraphError(f"the rule for {node!r} must give values, a node or None, not {type(result).__name__}")
        if any(self.uses(value) for value in node.outputs[len(values) :]) or len(values) > len(node.outputs):
            raise GraphError(f"the rule for {node!r} gave {len(values)} values for {len(node.outputs)} outputs")
        return values

    def _only_names_output(self, node: Node, values: Sequence[Value]) -> bool:
        """Whether dropping the node would only bring another Identity, to give an output its name."""
        if node.op != "Identity" or node.output.name not in self._outputs:
            return False
        return values[0].name in self._inputs or values[0].name in self._outputs

    def _commit(self, node: Node, values: list[Value]) -> list[Value]:
        """Keep the rule's new nodes. They take over the old names and control edges, so that reports make sense."""
        made = {value.name: value for new in self.nodes for value in new.outputs}
        renamed: dict[str, Value] = {}
        for old, value in zip(node.outputs, values):
            if value.name in made:
                renamed.setdefault(value.name, replace(value, name=old.name, type=_carried_over(old, value)))
            elif value.is_constant and value.name not in self._uses:
                renamed.setdefault(value.name, replace(value, name=old.name))
        for old in node.outputs:
            if old.name in made and old.name not in renamed:  # now only a step on the way to the result
                renamed[old.name] = replace(made[old.name], name=self.value_names.fresh(old.name))
        heir = next((new for new in self.nodes if new.name == node.name), self.nodes[-1] if self.nodes else None)
        for index, new in enumerate(self.nodes):
            waits = tuple(node.name if heir and name == heir.name else name for name in new.after)
            self.nodes[index] = new = replace(
                new,
                name=node.name if new is heir else new.name,
                inputs=tuple(value and renamed.get(value.name, value) for value in new.inputs),
                outputs=tuple(renamed.get(value.name, value) for value in new.outputs),
                after=tuple(dict.fromkeys(waits + node.after)),
            )
            if new.after:
                self._pinned.update((new.name, *new.after))
            self._keep(new)
            self._uses.update(value.name for value in new.operands)
        return [renamed.get(value.name, value) for value in values]

    def _release(self, replaced: Node) -> None:
        """Forget the replaced node's reads, and drop every node that only it kept alive."""
        self._uses.subtract(value.name for value in replaced.operands)
        suspects = [*self.nodes, *self._makers_of(replaced)]
        while suspects:
            node = suspects.pop()
            if (
                self._kept.get(node.name) is node
                and not self._must_stay(node)
                and not any(map(self.uses, node.outputs))
            ):
                del self._kept[node.name]
                for value in node.outputs:
                    del self._makers[value.name]
                self._uses.subtract(value.name for value in node.operands)
                suspects += self._makers_of(node)

    def _must_stay(self, node: Node) -> bool:
        return node.name in self._pinned or is_opaque(node)

    def _makers_of(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(self._makers[value.name] for value in node.operands if value.name in self._makers))


def _weight(constant: Value) -> int:
    return constant.type.nbytes if constant.type.nbytes > _BYTES_OF_A_NODE else 0


def _held_weights(node: Node) -> int:
    inner = (each for body in node.subgraphs.values() for each in body.walk())
    return sum(map(_weight, {value for each in inner for value in each.operands if value.is_constant}))


def _carried_over(old: Value, new: Value) -> TensorType:
    """The new type, with what only the old one knew, where both describe the same tensor."""
    is_plain = new.type.format == "ND" and not new.type.origin and not old.type.origin
    return old.type.refined(new.type) if is_plain and old.type.agrees_with(new.type) else new.type


def rewrite(graph: Graph, rule: Rule, context: Context | None = None, *, repeat: bool = True) -> Graph:
    """Apply a rule until it takes no more nodes, or in one sweep. Bodies of If, Loop and Scan are rewritten too."""
    context = context or Context()
    graph = map_subgraphs(graph, lambda body: rewrite(body, rule, context, repeat=repeat))
    return sweep_until_done(graph, rule, context, repeat)


def sweep_until_done(graph: Graph, rule: Rule, context: Context, repeat: bool) -> Graph:
    """Like `rewrite`, for the graph's own nodes alone."""
    most_nodes = _MAX_GROWTH * (len(graph.nodes) + 16)
    for sweeps in count(1):
        before, graph = graph, Rewriter(graph, context).sweep(rule)
        if graph is before or not repeat:
            break
        if sweeps == _MAX_SWEEPS or len(graph.nodes) > most_nodes:
            raise GraphError(
                f"the rule still changes the graph after {sweeps} sweeps: "
                "it must not match its own result, unless its pass sets repeats = False"
            )
    return graph


def map_subgraphs(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply a change to the graphs that control-flow nodes hold."""
    nodes = list(graph.nodes)
    for index, node in enumerate(nodes):
        if has_trait(node, Trait.CONTROL):
            bodies = {name: change(body) for name, body in node.subgraphs.items()}
            if bodies != node.subgraphs:
                nodes[index] = replace(node, attrs={**node.attrs, **bodies})
    return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))


@dataclass(frozen=True)
class RewritePass(Pass):
    """A pass that is one rule."""

    # Whether to sweep again until nothing changes.
    repeats: ClassVar[bool] = True

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        """What takes the node's place: a value for each output, a changed copy of the node, or None to leave it."""
        raise NotImplementedError(f"{type(self).__name__} must define rewrite")

    def run(self, graph: Graph, context: Context) -> Graph:
        return rewrite(graph, self.rewrite, context, repeat=self.repeats)
