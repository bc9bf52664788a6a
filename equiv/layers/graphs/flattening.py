"""A graph as one straight line of plain ops for one sample, so that whatever it computes has a name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.recompute import Operands, Plan, Recomputation
from npulab.equiv.levels.holders import spelled_out
from npulab.interp import run_node, run_steps
from npulab.interp.step.control import BODY_RUNNER
from npulab.ir import Array, Graph, Node, TensorType, Trait, Value, has_trait
from npulab.ir.build.builder import Emitter
from npulab.ir.build.inlining import splice
from npulab.ir.core import dtypes
from npulab.ir.ops.control import BRANCHES, listed
from npulab.support.errors import ExecutionError


@dataclass(frozen=True, eq=False)
class Flattened:
    graph: Graph
    # For each node's name, the user's own node that it is, or is a part of.
    holders: Mapping[str, Node]
    # The bodies that each branch and loop ran. Samples that agree in this give the same graph.
    route: tuple[tuple[str, str, int], ...] = ()

    @cached_property
    def fixed(self) -> set[str]:
        """What is not compared: weights in any form, and arithmetic on shapes."""
        constant, fixed = set(self.graph.constants), set(self.graph.constants)
        for node in self.graph.nodes:
            names = {value.name for value in node.operands}
            if names <= constant:
                constant.update(value.name for value in node.outputs)
            if names <= fixed or has_trait(node, Trait.SHAPE_ONLY):
                fixed.update(v.name for v in node.outputs if v.name in constant or v.dtype not in dtypes.REALS)
        return fixed - {value.name for value in self.graph.outputs}

    def place(self, name: str) -> tuple[Node | None, str | None]:
        """The user's node that gives a value, and where in there."""
        if (node := self.graph.producers.get(name)) is None:
            return None, None
        holder = self.holders[node.name]
        return holder, None if node.name == holder.name else node.name.removeprefix(f"{holder.name}/")


def flatten(graph: Graph, feeds: Mapping[str, Array]) -> Flattened:
    """Call it inside `running()`."""
    own = {node.name: node for node in graph.nodes}
    plain = spelled_out(graph)
    holders = {n.name: own.get(n.name) or own.get(n.origin.node if n.origin else "", n) for n in plain.nodes}
    flattened = Flattened(plain, holders)
    while trips := _trips(flattened.graph, feeds):
        flattened = _rewritten(flattened, trips)
    return _rewritten(flattened, None)


def _trips(graph: Graph, feeds: Mapping[str, Array]) -> dict[Node, tuple[str, int]]:
    """For each branch and loop that can be unrolled, the body that runs and how often."""
    trips: dict[Node, tuple[str, int]] = {}

    def step(node: Node, operands: Operands) -> Sequence[Array]:
        if not has_trait(node, Trait.CONTROL):
            return run_node(node, operands)
        rounds = 0

        def counted(body: Graph, inputs: Mapping[str, Array], wide: bool) -> dict[str, Array]:
            nonlocal rounds
            rounds += 1
            token = BODY_RUNNER.set(run_steps)
            try:
                return run_steps(body, inputs)
            finally:
                BODY_RUNNER.reset(token)

        token = BODY_RUNNER.set(counted)
        try:
            results = run_node(node, operands)
        finally:
            BODY_RUNNER.reset(token)
        if node.op == "If":
            trips[node] = BRANCHES[not np.asarray(operands[0]).item()], 1
        elif rounds and len(graph.nodes) + sum(n for _, n in trips.values()) < tuning.MOST_UNROLLED:
            trips.update(
                {node: ("body", rounds)} if rounds * len(node.attrs["body"].nodes) <= tuning.MOST_UNROLLED else {}
            )
        return results

    plan = Plan(graph, {node.output.name for node in graph.nodes if node.op in ("If", "Loop", "Scan")})
    run = Recomputation(plan, feeds, step)
    with suppress(ExecutionError):  # the run that measures will meet it again
        for name in plan.turns:
            run.compute(name)
    return trips


def _rewritten(flattened: Flattened, trips: Mapping[Node, tuple[str, int]] | None) -> Flattened:
    """With the given bodies in their nodes' places; or without `trips`, with quantized values as numbers too."""
    graph, holders = flattened.graph, {}
    emitter = Emitter(graph.values, [node.name for node in graph.nodes])
    for node in graph.nodes:
        start = len(emitter.nodes)
        if trips is None:
            _with_numbers(node, graph, emitter)
        elif node not in trips:
            emitter.append(node)
        elif node.op == "If":
            splice(replace(node, inputs=node.inputs[1:]), node.attrs[trips[node][0]], emitter)
        else:
            _unroll(node, trips[node][1], emitter)
        holders.update({each.name: flattened.holders[node.name] for each in emitter.nodes[start:]})
    route = (*flattened.route, *((node.name, *trip) for node, trip in (trips or {}).items()))
    return Flattened(replace(graph, nodes=tuple(emitter.nodes)), holders, route)


def _unroll(node: Node, rounds: int, emitter: Emitter) -> None:
    body, is_loop = node.attrs["body"], node.op == "Loop"
    operands = [value for value in node.inputs[2 * is_loop :] if value]
    end, count = len(operands) - node.attrs["num_captures"], node.attrs.get("num_scan_inputs", 0)
    carried, sequences, captures = operands[: end - count], operands[end - count : end], operands[end:]
    stacks: list[list[Value]] = [[] for _ in node.outputs[len(carried) :]]

    def ways(side: str, count: int) -> list[tuple[int, int]]:
        return list(zip(*(listed(node.attrs.get(f"scan_{side}_{kind}"), count) for kind in ("axes", "directions"))))

    for number in range(rounds):
        name = f"{node.name}/round {number}"
        counters = [
            emitter.constant(np.full((1,) * (value.rank or 0), content, value.dtype))
            for value, content in zip(body.inputs, (number, True) if is_loop else ())
        ]
        slices = [
            emitter.op("Gather", each, np.array(-1 - number if backward else number), axis=axis, name=f"{name}/slice")
            for each, (axis, backward) in zip(sequences, ways("input", count))
        ]
        results = [Value(emitter.value_names.fresh(f"{name}/{value.name}"), value.type) for value in body.outputs]
        given = (*counters, *carried, *slices, *captures)
        splice(Node(emitter.node_names.fresh(name), node.op, given, tuple(results)), body, emitter)
        carried, made = results[is_loop : is_loop + len(carried)], results[is_loop + len(carried) :]
        for stack, value, (axis, _) in zip(stacks, made, ways("output", len(stacks))):
            stack.append(emitter.op("Unsqueeze", value, np.array([axis]), name=f"{name}/stacked"))
    for value, result in zip(carried, node.outputs):
        emitter.append(Node(emitter.node_names.fresh(f"{node.name}/result"), "Identity", (value,), (result,)))
    for stack, result, (axis, backward) in zip(stacks, node.outputs[len(carried) :], ways("output", len(stacks))):
        name, parts = emitter.node_names.fresh(f"{node.name}/stack"), stack[:: -1 if backward else 1]
        emitter.append(Node(name, "Concat", tuple(parts), (result,), {"axis": axis}))


def _with_numbers(node: Node, graph: Graph, emitter: Emitter) -> None:
    """Integer codes say nothing by themselves, so where no node dequantizes them, one is added."""
    if (
        node.op in ("QLinearConv", "QLinearMatMul")
        and node.operands[6].type.is_static
        and node.operands[6].type.size == 1
    ):
        # The next product reads these codes, so they are made anew from the numbers, which can then be replaced.
        codes = Value(emitter.value_names.fresh(f"{node.output.name}/codes"), node.output.type)
        emitter.append(replace(node, name=emitter.node_names.fresh(f"{node.name}/codes"), outputs=(codes,)))
        numbers = _dequantized(node.name, codes, node.inputs[6:8], {}, emitter)
        again = emitter.add("QuantizeLinear", [numbers, *node.inputs[6:8]], {}, name=f"{node.name}/quantized")
        emitter.nodes[-1] = replace(again, outputs=node.outputs)
        return
    emitter.append(node)
    is_read = (
        any(reader.op == "DequantizeLinear" for reader in graph.consumers[node.output.name]) if node.outputs else True
    )
    if node.op in ("QuantizeLinear", "DynamicQuantizeLinear") and not is_read:
        grain = {key: node.attrs[key] for key in ("axis", "block_size") if key in node.attrs}
        name = emitter.node_names.fresh(f"{node.name}/dequantized")
        _dequantized(name, node.output, node.outputs[1:] or node.inputs[1:], grain, emitter)


def _dequantized(
    name: str, codes: Value, parameters: Sequence[Value | None], grain: Mapping[str, int], emitter: Emitter
) -> Value:
    numbers = Value(emitter.value_names.fresh(name), TensorType(dtypes.FLOAT32, codes.shape))
    attrs = {"axis": 1, "block_size": 0, "output_dtype": dtypes.FLOAT32, **grain}
    return emitter.append(Node(name, "DequantizeLinear", (codes, *parameters), (numbers,), attrs)).output
