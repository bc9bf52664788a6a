"""What must agree before any number is compared, and what stands in for nodes that cannot run."""

from __future__ import annotations

from dataclasses import replace

from npulab.equiv.verdict import Difference
from npulab.ir import Graph, Node, Value, specialize
from npulab.ir.analysis.effects import is_repeatable
from npulab.ir.core.graph import fingerprint


def signature_difference(before: Graph, after: Graph) -> Difference | None:
    """Inputs go by name, and outputs by name and place. Output shapes are compared when the graphs run."""
    old, new = ({value.name: value for value in graph.inputs} for graph in (before, after))
    for names, side in ((new.keys() - old.keys(), "second"), (old.keys() - new.keys(), "first")):
        if names:
            return Difference("signature", f"only the {side} graph has the input {min(names)!r}")
    for name, value in old.items():
        if not value.type.agrees_with(new[name].type):
            return Difference("signature", f"the input {name!r} is {value.type} before and {new[name].type} after")
        default, other = before.defaults.get(name), after.defaults.get(name)
        if default is not other and fingerprint(default) != fingerprint(other):
            return Difference("signature", f"the input {name!r} does not keep its default value")
    old_names, new_names = ([value.name for value in graph.outputs] for graph in (before, after))
    if old_names != new_names:
        return Difference("signature", f"the outputs are {old_names} before and {new_names} after")
    for a, b in zip(before.outputs, after.outputs):
        if a.dtype != b.dtype:
            return Difference("signature", f"the output {a.name!r} is {a.dtype.name} before and {b.dtype.name} after")
    return None


def lines_up(before: Graph, after: Graph) -> bool:
    """Whether numbers can be compared in spite of another signature."""
    given = {(value.name, value.dtype) for value in before.inputs}
    return len(before.outputs) == len(after.outputs) and all((v.name, v.dtype) in given for v in after.inputs)


def at_the_same_sizes(before: Graph, after: Graph) -> Graph:
    """A graph below the graph level is fixed to its shapes on purpose, so it is compared at those alone."""
    fixed = {value.name: value.type.static_shape for value in after.inputs if value.type.is_static}
    fits = all(v.name in fixed and v.type.agrees_with(replace(v.type, shape=fixed[v.name])) for v in before.inputs)
    if after.level == "graph" or not fits:
        return before
    return specialize(before, {value.name: fixed[value.name] for value in before.inputs})


def opaque_nodes(graph: Graph) -> list[Node]:
    """The nodes that cannot run, since they or a graph within them have an unknown op or a random one."""
    return [node for node in graph.nodes if not is_repeatable(node)]


def same_opaque_nodes(before: Graph, after: Graph) -> bool:
    def described(graph: Graph) -> dict[str, object]:
        return {
            node.name: (
                node.op,
                fingerprint(node.attrs),
                [v is None for v in node.inputs],
                [v.type for v in node.outputs],
            )
            for node in opaque_nodes(graph)
        }

    return described(before) == described(after)


def opened(graph: Graph, names_from: Graph) -> Graph:
    """The graph without its opaque nodes: what they read becomes an output, and what they give an input."""
    opaque = sorted(opaque_nodes(graph), key=lambda node: node.name)
    if not opaque:
        return graph
    given: dict[str, Value] = {
        value.name: theirs for node in opaque for value, theirs in zip(node.outputs, names_from.node(node.name).outputs)
    }
    bridges = [
        Node(f"{name} from {theirs.name}", "Identity", (theirs,), (graph.values[name],))
        for name, theirs in given.items()
        if name != theirs.name
    ]
    return replace(
        graph,
        inputs=(*graph.inputs, *given.values()),
        nodes=(*bridges, *(node for node in graph.nodes if node not in opaque)),
        outputs=(*graph.outputs, *(value for node in opaque for value in node.operands)),
    )
