"""Writes the program of one device from a plan. A collective goes wherever a reader needs more than the device has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.ir import Array, Emitter, Graph, Node, TensorType, Trait, Value, has_trait
from npulab.ir.analysis.weights import is_weight
from npulab.ir.contrib.experts import EXPERTS
from npulab.ir.core.dtypes import BITS, INT32, REALS
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.ops.rules import int_list, size_list
from npulab.ir.sharding import Cut, Sharding
from npulab.passes.parallel.factors import RESULT, result, size_at
from npulab.passes.parallel.opening import Opened, closed
from npulab.passes.parallel.plan import Plan


def write_program(graph: Graph, opened: Opened, plan: Plan) -> Sharding:
    writer = _Writer(opened.graph, plan)
    for node in graph.nodes:
        writer.holder(node, opened.members[node]) if node in opened.members else writer.node(node)
    cuts = tuple(plan.never_whole.get(value.name) for value in graph.outputs)
    outputs = tuple(map(writer.read, graph.outputs, cuts))
    wholes, operand_cuts = zip(*writer.formal) if writer.formal else ((), ())
    program = Graph(graph.name, tuple(writer.formal.values()), tuple(writer.nodes), outputs, after=graph.after)
    return Sharding(plan.devices, program, wholes, operand_cuts, cuts, replace(graph, nodes=()))


class _Writer(Emitter):
    """A value that is whole keeps its name, and so does one that is never whole."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        super().__init__(graph.values, [node.name for node in graph.nodes])
        self.graph, self.plan, self.devices = graph, plan, plan.devices
        self.formal: dict[tuple[Value, Cut | None], Value] = {}
        # The forms in which the device has each value so far. None is the whole.
        self._held: dict[str, dict[Cut | None, Value]] = {}
        self._partial: dict[str, tuple[Value, str]] = {}
        self._outputs = {value.name for value in graph.outputs}
        for value in graph.inputs:
            self._hand_in(value, plan.never_whole.get(value.name), value.name)

    def read(self, value: Value, cut: Cut | None = None) -> Value:
        held = self._held.setdefault(value.name, {})
        if cut in held:
            return held[cut]
        if value.is_constant:
            if cut is None and value.data is not None and not is_weight(value.type):
                return value
            return self._hand_in(value, cut, self.value_names.fresh(f"{value.name}/shard") if cut else value.name)
        if cut:
            every_place = np.arange(size := value.shape[cut.axis], dtype=np.int64)  # type: ignore[index, arg-type]
            places = self.read(self.constant(every_place, name=f"places of {size}"), cut._replace(axis=0))
            held[cut] = self.op("Gather", self.read(value), places, axis=cut.axis, name=f"{value.name}/shard")
        elif value.name in self._partial:
            partial, reduction = self._partial.pop(value.name)
            attrs = {"devices": self.devices, "reduction": reduction}
            held[cut] = self._as(value, self.add("AllReduce", [partial], attrs, name=f"{value.name}/all_reduce"))
        else:
            held[cut] = self._gathered(value, *next(iter(held.items())))  # type: ignore[arg-type]
        return held[cut]

    def _hand_in(self, value: Value, cut: Cut | None, name: str) -> Value:
        formal = Value(name, cut.shard_type(value.type) if cut else replace(value.type, elements=None))
        formal = formal if cut or value.is_constant else value
        self.formal[value, cut] = self._held.setdefault(value.name, {})[cut] = formal
        return formal

    def _as(self, value: Value, last: Node) -> Value:
        """Let the node that was just added give this very value."""
        self.nodes[-1] = replace(last, outputs=(value,))
        return value

    def _gathered(self, value: Value, cut: Cut, shard: Value) -> Value:
        attrs = {"devices": self.devices, "axis": cut.axis}
        node = self.add("AllGather", [shard], attrs, name=f"{value.name}/all_gather")
        spans = [span for own in cut.spans for span in own]
        if spans != sorted(set(spans)):
            order = np.unique(np.concatenate([cut.places(each) for each in range(self.devices)]), return_index=True)[1]
            node = self.add("Gather", [node.output, order], {"axis": cut.axis}, name=f"{value.name}/in_order")
        return self._as(value, node)

    def _own(self, entries: Array, name: str) -> Value:
        """A list of one number: the device's own entry."""
        one_each = Cut(0, tuple(((device, device + 1),) for device in range(self.devices)))
        return self.read(self.constant(entries, name=name), one_each)

    def holder(self, holder: Node, members: Sequence[Node]) -> None:
        for value in holder.operands:
            if value.name in self._partial:
                self.read(value)
        is_cut = any(
            None not in self._held.get(value.name, (None,)) for value in holder.operands if not value.is_constant
        )
        if not is_cut and self.plan.nodes.keys().isdisjoint(members):
            return self._whole(holder)
        start = len(self.nodes)
        for member in members:
            self.node(member)
        nodes = self.nodes[start:]
        used = {value.name for node in nodes for value in node.operands}
        forms = [[each for each in self._held.get(v.name, {}).values() if each.name in used] for v in holder.operands]
        made = {value.name for node in nodes for value in node.outputs}
        if any(each.name in made for form in forms for each in form):
            return None
        operands = [form[0] if form else self._any_form(value) for form, value in zip(forms, holder.operands)]
        if node := closed(holder, nodes, operands, list(map(self._any_form, holder.outputs))):
            self.nodes[start:] = [node]
        return None

    def _any_form(self, value: Value) -> Value:
        if value.name in self._partial:
            return self._partial[value.name][0]
        return next(iter(self._held.get(value.name, {}).values()), None) or self.read(value)

    def node(self, node: Node) -> None:
        if node in self.plan.nodes:
            self._sharded(node)
        elif node.op == "Shape" and None not in self._held.get(node.operands[0].name, (None,)):
            self._whole_shape(node)
        elif not (self._partial and self._sums_later(node)):
            self._whole(node)

    def _whole(self, node: Node) -> None:
        inputs = tuple(value and self.read(value) for value in node.inputs)
        self.append(node if inputs == node.inputs else replace(node, inputs=inputs))
        self._held.update((value.name, {None: value}) for value in node.outputs)

    def _whole_shape(self, node: Node) -> None:
        """Whatever reads a shape goes on seeing the whole tensor's."""
        whole, shard = node.operands[0], self._any_form(node.operands[0])
        lacking = [0 if a == b else a - b for a, b in zip(whole.shape or (), shard.shape or ())]  # type: ignore[operator]
        last = self.add("Shape", [shard], node.attrs, name=f"{node.name}/shard")
        if any(lacking := lacking[node.attrs["start"] : node.attrs["end"]]):
            last = self.add("Add", [last.output, lacking])
        self._held[node.output.name] = {None: self._as(node.output, replace(last, name=node.name, after=node.after))}

    def _sums_later(self, node: Node) -> bool:
        """Put off an all-reduce past a linear op that adds no bytes, such as the rescaling of an int8 product."""
        sums = [value for value in node.operands if self._partial.get(value.name, (None, ""))[1] == "sum"]
        if not sums or any(len(self.graph.consumers[v.name]) > 1 or v.name in self._outputs for v in sums):
            return False
        x, y = sums[0], node.output
        if node.op == "Cast":
            is_linear = y.dtype in REALS and (x.dtype in REALS or x.dtype == INT32) and BITS[y.dtype] <= BITS[x.dtype]
        elif node.op in ("Mul", "Add"):
            is_linear = len(sums) == (1 if node.op == "Mul" else 2) and all(each.shape == y.shape for each in sums)
        else:
            is_linear = has_trait(node, Trait.VIEW) and x is node.operands[0]
        if is_linear:
            inputs = [
                value and (self._partial.pop(value.name)[0] if value in sums else self.read(value))
                for value in node.inputs
            ]
            partial = Value(self.value_names.fresh(f"{y.name}/partial"), y.type)
            self.append(replace(node, inputs=tuple(inputs), outputs=(partial,)))
            self._partial[y.name] = partial, "sum"
        return is_linear

    def _sharded(self, node: Node) -> None:
        cuts, reduction = self.plan.cuts[node], self.plan.nodes[node].reduction
        inputs: list[Any] = [value and self.read(value, cuts.get(port)) for port, value in enumerate(node.inputs)]
        if reduction and node.op == "Gather":
            return self._lookup(node, *inputs)
        attrs = {name: item for name, item in node.attrs.items() if name != DECOMPOSITION}
        bias = inputs.pop() if reduction and node.op == "Gemm" and len(inputs) == 3 else None
        self._resize(node, inputs, attrs)
        outputs = []
        for index, value in enumerate(node.outputs):
            cut = cuts.get(result(index))
            is_renamed = reduction or (cut and value.name not in self.plan.never_whole)
            name = (
                self.value_names.fresh(f"{value.name}/{'partial' if reduction else 'shard'}")
                if is_renamed
                else value.name
            )
            outputs.append(Value(name, cut.shard_type(value.type) if cut else TensorType(value.dtype, value.shape)))
            if reduction:
                self._partial[value.name] = outputs[-1], reduction
            else:
                self._held[value.name] = {cut: outputs[-1]}
        if node.decomposition:  # its body is made anew, for the shards
            self.add(node.op, inputs, attrs)
            attrs = dict(self.nodes.pop().attrs)
        self.append(replace(node, inputs=tuple(inputs), outputs=tuple(outputs), attrs=attrs))
        if bias:
            self._add_once(node, bias)
        return None

    def _resize(self, node: Node, inputs: list[Any], attrs: dict[str, Any]) -> None:
        """Change the operands and attributes that spell a size."""
        cuts, factor = self.plan.cuts[node], self.plan.nodes[node]
        if node.op in ("Reshape", "Expand"):
            inputs[1] = self._target(node, self._without_copied_size(node, inputs[1]), cuts[RESULT])
        elif node.op == "Split" and factor.parts:
            inputs[1:] = [self.constant([cuts[result(index)].size for index in range(len(node.outputs))], "int64")]
            attrs["num_outputs"] = None
        elif node.op == EXPERTS and cuts[3].axis == 0:
            attrs["total"] = size_at(node, 3, 0)
            firsts = np.array([spans[0][0] for spans in cuts[3].spans], np.int64)
            inputs += [*[None] * (9 - len(inputs)), self._own(firsts, f"{node.name}/first")]
        for name in ("q_num_heads", "kv_num_heads", "num_heads") if factor.heads else ():
            if attrs.get(name):
                attrs[name] = max(attrs[name] // self.devices, 1)

    def _without_copied_size(self, node: Node, target: Value) -> Value:
        """A 0 in a Reshape's target copies the operand's size, and another axis must not get the shard's that way."""
        cuts = self.plan.cuts[node]
        if node.op != "Reshape" or node.attrs["allowzero"] or (axis := cuts[0].axis) == cuts[RESULT].axis:
            return target
        sizes = size_list(target) or ()
        if axis >= len(sizes) or (isinstance(sizes[axis], int) and sizes[axis]):
            return target
        copies = self.op("And", self.op("Equal", target, 0), np.arange(len(sizes)) == axis)
        return self.add("Where", [copies, size_at(node, 0, axis), target]).output

    def _target(self, node: Node, target: Value, cut: Cut) -> Value:
        count = size_at(node, 1, 0) if target.rank else 1
        if (entry := cut.axis - (node.output.rank or 0) + count) < 0:
            return target
        if (sizes := int_list(target)) is not None and target.is_constant:
            return self.constant([*sizes[:entry], cut.size, *sizes[entry + 1 :]], target.dtype)
        size = self.constant(cut.size, target.dtype)
        return self.add("Where", [np.arange(count) == entry, size, target], name=f"{node.name}/shape").output

    def _add_once(self, gemm: Node, bias: Value) -> None:
        """A bias comes after the sum over the devices."""
        y, beta = gemm.output, gemm.attrs["beta"]
        partial, _ = self._partial.pop(y.name)
        total = self.op("AllReduce", partial, devices=self.devices, name=f"{y.name}/all_reduce")
        bias = bias if beta == 1 else self.op("Mul", bias, self.constant(beta, bias.dtype))
        self._held[y.name] = {None: self._as(y, self.add("Add", [total, bias], name=f"{gemm.name}/bias"))}

    def _lookup(self, node: Node, table: Value, indices: Value) -> None:
        """Division by a device's count of rows finds the owner of a row. Indices may be negative."""
        rows, name = self.plan.cuts[node][0].size, node.name
        place = self.op("Mod", indices, rows, name=f"{name}/row")
        start = self.op(
            "Mod", self.op("Sub", indices, place, name=f"{name}/offset"), rows * self.devices, name=f"{name}/start"
        )
        own = self._own(rows * np.arange(self.devices, dtype=indices.dtype), f"{name}/first")
        is_here = self.op("Equal", self.op("Unsqueeze", start, [-1]), own, name=f"{name}/is_here")
        found = Value(self.value_names.fresh(f"{node.output.name}/found"), TensorType(table.dtype, node.output.shape))
        self.append(replace(node, inputs=(table, place), outputs=(found,)))
        zero = self.constant(0, table.dtype)
        self._partial[node.output.name] = self.op("Where", is_here, found, zero, name=f"{name}/partial"), "sum"
