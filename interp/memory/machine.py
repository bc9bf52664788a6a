"""Memory mode: values live at their planned offsets in one poisoned byte array, and aliases copy nothing.

Faults are found from addresses and from who wrote each byte, so lucky inputs cannot hide them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from npulab.interp.memory.array import ByteArray, Span
from npulab.interp.memory.offsets import (
    data_operands,
    find_offsets,
    is_no_task,
    needs_memory_mode,
    weight_offsets,
)
from npulab.interp.step.control import BODY_RUNNER
from npulab.interp.step.nodes import read_constant, run_node, run_steps, running, widen
from npulab.ir import Array, Graph, Node, Trait, Value, dims, has_trait
from npulab.ir.analysis.inference import with_input_types
from npulab.ir.core import dtypes
from npulab.ir.core.layout import to_origin
from npulab.ir.ops.cann import CONCATS, SPLITS, joint_axis
from npulab.support.errors import ExecutionError, ShapeError

__all__ = ["MemoryFault", "check_plan", "needs_memory_mode", "run_memory"]

Compute = Callable[[Node, Sequence[Array | None], bool], Sequence[Array]]
Observer = Callable[[Node, Sequence[Array | None], Sequence[Array]], None]


class MemoryFault(ExecutionError):
    """A plan or an alias is wrong. `node` met the fault (None at the graph's end); `buffers` names the values."""

    def __init__(self, reason: str, node: Node | None = None, buffers: Sequence[str] = ()) -> None:
        super().__init__(reason)
        self.node = node
        self.buffers = tuple(dict.fromkeys(buffers))


def run_memory(
    graph: Graph,
    inputs: Mapping[str, Array],
    *,
    wide: bool = False,
    observe: Observer | None = None,
    offsets: Mapping[str, int] | None = None,
    strict: bool = True,
) -> dict[str, Array]:
    """The outputs, as they lie in memory at the end. `observe(node, operands, results)` sees the stored arrays.

    A graph without a whole plan is refused, unless `offsets` is given for the values that record none. It may be
    empty: then each no-task group gets a block of its own. Without `strict` a fault just gives its wrong numbers.
    """
    if offsets is not None and any(map(is_no_task, graph.nodes)):
        graph = _fixed_to(graph, inputs)
    machine = _Machine(graph, find_offsets(graph, offsets), _computed, wide, strict)

    def run_body(body: Graph, inputs: Mapping[str, Array], *, wide: bool = False) -> dict[str, Array]:
        if not needs_memory_mode(body):
            return run_steps(body, inputs, wide=wide)
        return run_memory(body, inputs, wide=wide, offsets={}, strict=strict)

    token = BODY_RUNNER.set(run_body)
    try:
        with running():
            for value in graph.inputs:
                machine.write(value, widen(inputs[value.name]) if wide else inputs[value.name])
            for node in graph.nodes:
                operands, results = machine.run(node)
                if observe:
                    observe(node, operands, results)
            return {value.name: machine.read(value, None) for value in graph.outputs}
    finally:
        BODY_RUNNER.reset(token)


def _computed(node: Node, operands: Sequence[Array | None], wide: bool) -> Sequence[Array]:
    try:
        return run_node(node, operands, wide)
    except ExecutionError as error:
        # A fault in a body comes back as a plain error of the node that holds it.
        if isinstance(error.__context__, MemoryFault):
            raise MemoryFault(str(error), node, error.__context__.buffers) from None
        raise


def check_plan(graph: Graph) -> None:
    """Raise MemoryFault for what addresses show. No kernel runs: it needs no weights, and reaches every branch."""
    if not needs_memory_mode(graph):
        return
    machine = _Machine(graph, find_offsets(graph, {}), _stand_ins, wide=False, strict=True)
    for value in graph.inputs:
        machine.write(value, _varied(value))
    for node in graph.nodes:
        machine.run(node)
    for value in graph.outputs:
        machine.read(value, None)


def _stand_ins(node: Node, operands: Sequence[Array | None], wide: bool) -> Sequence[Array]:
    for body in node.subgraphs.values() if has_trait(node, Trait.CONTROL) else ():
        try:
            check_plan(body)
        except MemoryFault as fault:
            raise MemoryFault(f"{node!r}: {fault}", node, fault.buffers) from None
    is_sized = all(value.type.is_static for value in (*node.operands, *node.outputs))
    if is_sized and is_no_task(node) and _only_moves(node):  # only numbers show whether it may copy nothing
        with suppress(ExecutionError):
            return run_node(node, operands)
    if is_sized and has_trait(node, Trait.VIEW) and operands[0] is not None:
        return [operands[0].reshape(node.output.type.static_shape)]
    return list(map(_varied, node.outputs))


def _varied(value: Value) -> Array:
    """Numbers that tell one place from the next. A prime period keeps them from lining up with an axis."""
    if not value.type.is_static:
        return np.zeros(0, value.dtype)
    is_known = value.elements and all(isinstance(each, int | float) for each in value.elements)
    numbers = np.array(value.elements) if is_known else np.arange(1021) ** 2 % 1021 % (2 if value.dtype == bool else 16)
    period, shape = numbers.astype(value.dtype), value.type.static_shape
    return np.tile(period, value.type.size // period.size + 1)[: value.type.size].reshape(shape)


def _fixed_to(graph: Graph, inputs: Mapping[str, Array]) -> Graph:
    if all(value.type.is_static for value in graph.inputs):
        return graph
    try:
        return with_input_types(graph, [replace(value.type, shape=inputs[value.name].shape) for value in graph.inputs])
    except ShapeError as error:
        raise ExecutionError(str(error)) from None


class _Machine:
    def __init__(self, graph: Graph, offsets: Mapping[str, int], compute: Compute, wide: bool, strict: bool) -> None:
        self.compute, self.wide, self.strict = compute, wide, strict
        self.spans = {name: Span(start, start + graph.values[name].type.nbytes) for name, start in offsets.items()}
        self.array = ByteArray(self.spans.values(), {graph.values[name].dtype for name in offsets}, wide)
        # When each value was complete: a later write to its bytes destroys it.
        self.born: dict[str, int] = {}
        # For an alias, the values whose bytes it stands for.
        self.sources: dict[str, tuple[Value, ...]] = {}
        self.outside: dict[str, Array] = {}
        self.last_readers: dict[str, Node | None] = {v.name: node for node in graph.nodes for v in node.operands}
        self.last_readers.update((value.name, None) for value in graph.outputs)
        self._check_weights(graph)
        self._check_alignment(graph)

    def _check_alignment(self, graph: Graph) -> None:
        for name, span in self.spans.items():
            if span.start % (width := graph.values[name].dtype.itemsize):
                reason = f"{self._placed(name)} does not start on a multiple of its elements' {width} bytes"
                if self.strict:
                    raise MemoryFault(reason, graph.producers.get(name), (name,))

    def _check_weights(self, graph: Graph) -> None:
        """A weight is live in every run, so nothing may ever share its bytes."""
        weights = {name: Span(at, at + graph.values[name].type.nbytes) for name, at in weight_offsets(graph).items()}
        furthest: dict[bool, tuple[Span, str]] = {}  # of the weights so far, and of the others, the one that ends last
        for span, name in sorted((span, name) for name, span in (self.spans | weights).items()):
            is_weight = name in weights
            for other_is_weight, (other_span, other) in furthest.items():
                if (is_weight or other_is_weight) and span.overlaps(other_span) and self.strict:
                    reason = f"{name!r} at {span} overlaps {other!r} at {other_span}, and a weight is always live"
                    raise MemoryFault(reason, graph.producers.get(other if is_weight else name), (name, other))
            if is_weight not in furthest or span.end > furthest[is_weight][0].end:
                furthest[is_weight] = span, name

    def run(self, node: Node) -> tuple[list[Array | None], Sequence[Array]]:
        needs_bytes = not has_trait(node, Trait.SHAPE_ONLY)
        operands = [None if value is None else self.read(value, node, needs_bytes) for value in node.inputs]
        results = self.compute(node, operands, self.wide)
        if is_no_task(node) or has_trait(node, Trait.VIEW):
            results = self._alias(node, results)
        else:
            if needs_bytes:
                self._check_apart(node)
            for value, result in zip(node.outputs, results):
                self.write(value, result)
        for value in (*node.operands, *node.outputs):
            if self.last_readers.get(value.name, node) is node:
                self.outside.pop(value.name, None)
        return operands, results

    def write(self, value: Value, array: Array) -> None:
        if value.name not in self.spans:
            self.outside[value.name] = array
            return
        if array.shape != value.shape:
            raise ExecutionError(f"{value!r} is planned for that shape, but came out {dims.spell(array.shape)}")
        self.array.write(value, self.spans[value.name].start, array)
        self.born[value.name] = self.array.time

    def read(self, value: Value, reader: Node | None, needs_bytes: bool = True) -> Array:
        if value.data is not None:
            return read_constant(value, self.wide)
        if value.identity:
            return np.broadcast_to(np.zeros((), value.dtype), value.type.static_shape)
        if value.name not in self.spans:
            return self.outside[value.name]
        for part in self.array.history(self.spans[value.name]) if needs_bytes else ():
            if part.writer and part.time > self.born[value.name]:
                owners = self._owners(value, part)
                alias = f", an alias of {_listed(owners)}" if owners else ""
                reason = f"it reads {self._placed(value.name)}{alias}, but {self._placed(part.writer)}"
                reason += f" overwrote {part} while it was live"
                self._fault(reader, reason, value.name, *owners, part.writer)
        return self.array.read(value, self.spans[value.name].start)

    def _owners(self, alias: Value, part: Span) -> list[str]:
        """The values that were written to this part of an alias."""
        pending, owners = list(self.sources.get(alias.name, ())), []
        for value in pending:
            if value.name in self.spans and self.spans[value.name].overlaps(part):
                pending += self.sources.get(value.name, ())
                owners += [] if value.name in self.sources else [value.name]
        return owners

    def _check_apart(self, node: Node) -> None:
        """A kernel writes its results while it still reads, so few can do so over an operand."""
        results = [value for value in node.outputs if value.name in self.spans]
        for index, result in enumerate(results):
            span = self.spans[result.name]
            for other in (*node.operands, *results[:index]):
                if other.name not in self.spans or not span.overlaps(self.spans[other.name]):
                    continue
                is_same = span == self.spans[other.name] and result.type.size == other.type.size
                if not (is_same and other not in results and has_trait(node, Trait.ELEMENTWISE | Trait.NORMALIZATION)):
                    reason = f"it writes {self._placed(result.name)} over {self._placed(other.name)}, which is live"
                    self._fault(node, reason, result.name, other.name, *self._owners(other, span))

    def _alias(self, node: Node, meant: Sequence[Array]) -> list[Array]:
        """The results of a node that copies nothing: whatever lies at their offsets."""
        sources = data_operands(node)
        ports = [value for value in (*sources, *node.outputs) if not value.type.is_static or value.type.size]
        names = [value.name for value in ports]
        if is_no_task(node) and (unfixed := [value for value in ports if not value.type.is_static]):
            raise MemoryFault(f"{node!r}: it has no task, but {unfixed[0]!r} has no fixed shape", node, names)
        if not _only_moves(node):
            self._fault(node, "it has no task, so nothing computes its result", *names)
        results = []
        for value, array in zip(node.outputs, meant):
            # A view of a tensor whose size only the run knows has nothing in the array to stand for.
            if value.name in self.spans and (is_no_task(node) or sources[0].name in self.spans):
                self.born[value.name], self.sources[value.name] = self.array.time, sources
                results.append(self.array.read(value, self.spans[value.name].start))
            else:
                self.write(value, array)
                results.append(array)
        if is_no_task(node) or all(name in self.spans for name in names):
            symptom = self._poison_in(node) or _wrong_numbers(node, results, meant)
            cause = self._misplacement(node, ports)
            if symptom or cause:
                reason = f"it copies nothing, so {symptom}" if symptom else "it copies nothing"
                self._fault(node, f"{reason}: {cause}" if cause else reason, *names)
        return results

    def _poison_in(self, node: Node) -> str | None:
        for value in node.outputs:
            for part in self.array.history(self.spans[value.name]) if value.name in self.spans else ():
                if part.writer is None:
                    return f"{self._placed(value.name)} holds poison in {part}"
        return None

    def _misplacement(self, node: Node, ports: Sequence[Value]) -> str | None:
        """Why the elements of a node's results do not lie where those of its operands do, if so."""
        if outside := [value.name for value in ports if value.name not in self.spans]:
            return f"{outside[0]!r} is a constant, or has no offset, and lies outside the plan"
        if not ports:
            return None
        if node.op not in CONCATS + SPLITS:
            source, result = (self.spans.get(value.name) for value in (*data_operands(node), node.output)[:2])
            places = " and ".join(self._placed(value.name) for value in ports)
            return None if source == result else f"{places} must be the same bytes"
        whole = node.output if node.op in CONCATS else node.operands[0]
        pieces = [value for value in ports if value is not whole]
        axis = joint_axis(node.attrs)
        with suppress(ValueError):
            if np.array_equal(np.concatenate(list(map(self._addresses, pieces)), axis), self._addresses(whole)):
                return None
        start = self.spans[whole.name].start
        listing = f"the pieces of {self._placed(whole.name)} are {', '.join(self._placed(p.name) for p in pieces)}"
        for piece in pieces:
            if self.spans[piece.name].start != start:
                return f"{listing}, but in that order {piece.name!r} must start at byte {start}"
            start = self.spans[piece.name].end
        return f"{listing}; they lie back to back, which is not how they join along axis {axis}"

    def _addresses(self, value: Value) -> Array:
        """The address in bits of each element of the model's view."""
        bits = 8 * self.spans[value.name].start + dtypes.BITS[value.dtype] * np.arange(value.type.size)
        return to_origin(bits.reshape(value.type.static_shape), value.type)

    def _placed(self, name: str) -> str:
        return f"{name!r} at {self.spans[name]}"

    def _fault(self, node: Node | None, reason: str, *buffers: str) -> None:
        if self.strict:
            raise MemoryFault(f"{node or 'the output of the graph'}: {reason}", node, buffers)


def _only_moves(node: Node) -> bool:
    is_idle_cast = node.op == "Cast" and node.operands[0].dtype == node.output.dtype
    return is_idle_cast or has_trait(node, Trait.VIEW | Trait.MOVEMENT)


def _wrong_numbers(node: Node, results: Sequence[Array], meant: Sequence[Array]) -> str | None:
    for value, found, wanted in zip(node.outputs, results, meant):
        as_bits = f"u{found.itemsize}"
        if count := np.count_nonzero(found.view(as_bits) != wanted.view(as_bits)):
            return f"{count} of the {found.size} numbers of {value.name!r} are wrong"
    return None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
