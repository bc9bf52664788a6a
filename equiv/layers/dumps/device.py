"""What a right device would have dumped, given the operands that it did dump: once exactly, and with its noise."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.dumps.rounding import Perturbed, coarsest, is_plain, rounding_nothing
from npulab.equiv.layers.dumps.tensors import Dumped
from npulab.equiv.layers.masks import mask_carriers
from npulab.equiv.layers.recompute import Operands, Plan, Recomputation, wide_step
from npulab.interp.backend.implementation import IMPLEMENTATIONS
from npulab.interp.step.nodes import widen
from npulab.ir import Array, DType, Graph, Node, Trait, has_trait
from npulab.ir.analysis.discontinuity import can_flip
from npulab.ir.analysis.effects import is_repeatable
from npulab.ir.core import dtypes
from npulab.ir.core.types import MAX_CARRIED
from npulab.ir.ops.control import static_operands
from npulab.support.errors import ExecutionError, LimitError


class Device:
    """Values must be asked for in the order of `plan.turns`."""

    def __init__(self, graph: Graph, dumped: Dumped) -> None:
        self.graph, self.dumped = graph, dumped
        wanted = dumped.keys() - dumped.inputs.keys()
        self.plan = Plan(graph, wanted, dumped)
        self.precisions = _precisions(graph, dumped)
        # The values that no device rounds, and the greatest magnitudes of those that their node's dtype cannot hold.
        self.exact = _steering_shapes(graph)
        self.too_large: dict[Node, float] = {}
        kinds = {*self.precisions.values(), *dumped.dtypes.values()} & dtypes.REALS
        self._narrowest = min(kinds, key=lambda dtype: float(dtypes.info(dtype).max), default=dtypes.FLOAT64)
        self.masks = mask_carriers(graph, dumped.inputs, self._narrowest)
        self._still = rounding_nothing(graph, self.precisions)
        self._unreachable = _unreachable(graph, dumped.inputs)
        inferred = {name: dumped.shape_of(graph.values[name]) for name in self._unreachable}
        unseen = {name: shape for name, shape in inferred.items() if shape is not None}
        self._seen: dict[str, tuple[int, ...]] = {}
        self._shapes = ChainMap(self._seen, dumped.shapes, unseen)
        self._exactly = Recomputation(self.plan, dumped, self._exact_step, self._shapes)
        self._from_inputs = Recomputation(Plan(graph, wanted), dumped.inputs, wide_step)
        self._perturbed: list[Recomputation] = []

    def layer(self, name: str) -> list[Node]:
        """The nodes between a value and the nearest dumped ones."""
        return self.plan.layer(name, self._is_at_hand)

    def can_flip(self, name: str) -> bool:
        """Whether rounding can grow into a whole step within the value's layer."""
        return any(map(can_flip, self.layer(name)))

    def masked_in(self, name: str) -> DType | None:
        """The dtype to which the device must fit a mask, if the value may hold one."""
        return self._narrowest if name in self.masks else None

    def overflowing(self, nodes: Iterable[Node]) -> Node | None:
        """The first whose result, which is no mask, was seen not to fit its dtype."""
        return next((node for node in nodes if node in self.too_large and node.output.name not in self.masks), None)

    def lack(self, layer: Sequence[Node]) -> str | None:
        """Why the layer cannot be recomputed, if so."""
        for node in layer:
            if not can_run(node):
                return f"{node!r} cannot run"
            for value in node.operands:
                if value in self.graph.inputs and not self._is_at_hand(value.name, node):
                    return f"the input {value.name!r} is not in the dump"
        return None

    def expected(self, name: str) -> Array:
        for run in self._perturbed:
            run.pass_to(name)
        return widen(self._exactly.compute(name))

    def from_inputs(self, name: str) -> Array | None:
        """The value in a run that takes nothing from the dump but the inputs."""
        if name not in self._unreachable:
            try:
                return self._from_inputs.compute(name)
            except (ExecutionError, LimitError):
                self._unreachable = set(self.graph.values)
        return None

    def perturbed(self, name: str, shape: tuple[int, ...] | None = None) -> Iterator[Array]:
        for number in range(tuning.MOST_RUNS):
            if number == len(self._perturbed):
                step = Perturbed(number, self.precisions.__getitem__, self.exact, self._still)
                given = _Unclipped(self.dumped) if number % 2 else self.dumped
                self._perturbed.append(Recomputation(self.plan, given, step, self._shapes))
            with suppress(ExecutionError, LimitError):  # a flip can push an index out of range
                array = self._perturbed[number].compute(name)
                if shape in (None, array.shape):
                    yield array

    def _is_at_hand(self, name: str, reader: Node) -> bool:
        return name in self.dumped or (has_trait(reader, Trait.SHAPE_ONLY) and name in self._shapes)

    def _exact_step(self, node: Node, operands: Operands) -> Sequence[Array]:
        results, dtype = wide_step(node, operands), self.precisions[node]
        is_exact = True
        for value, array in zip(node.inputs, operands):
            if value and array is not None and value.dtype in dtypes.REALS and not has_trait(node, Trait.SHAPE_ONLY):
                if value.name not in self.graph.producers and is_plain(array, dtype):
                    self.exact.add(value.name)
                is_exact &= value.name in self.exact
        for value, array in zip(node.outputs, results):
            if value.name not in self.dumped:
                self._seen[value.name] = array.shape
            if is_exact and is_plain(array, dtype):
                self.exact.add(value.name)
            if array.dtype in dtypes.REALS:
                size = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
                self.too_large.update({node: size} if size > float(dtypes.info(dtype).max) else {})
        return results


class _Unclipped(Mapping[str, Array]):
    """The dump with a number for each infinity and NaN: a device may go on with one that it cannot store."""

    def __init__(self, dumped: Dumped) -> None:
        self.dumped = dumped

    def __getitem__(self, name: str) -> Array:
        array = self.dumped[name]
        if array.dtype not in dtypes.REALS or np.isfinite(array).all():
            return array
        end = float(dtypes.info(self.dumped.dtypes[name]).max)
        return np.nan_to_num(array.astype(np.float64), nan=0, posinf=end, neginf=-end)

    def __contains__(self, name: object) -> bool:
        return name in self.dumped

    def __iter__(self) -> Iterator[str]:
        return iter(self.dumped)

    def __len__(self) -> int:
        return len(self.dumped)


def can_run(node: Node) -> bool:
    inner = (each for body in node.subgraphs.values() for each in body.walk())
    return is_repeatable(node) and all(IMPLEMENTATIONS.get(each) for each in (node, *inner))


def _precisions(graph: Graph, dumped: Dumped) -> dict[Node, DType]:
    """A node computes in the coarsest of its own dtypes and those of the dumped tensors nearest before and after it.

    A float32 tensor next to an integer one says nothing of what lies beyond, so the search goes on through those.
    """
    stored = {name: dtype for name, dtype in dumped.dtypes.items() if dtype in dtypes.REALS}
    before, after = dict(stored), dict(stored)
    precisions = {}
    for node in graph.nodes:
        operands = () if has_trait(node, Trait.SHAPE_ONLY) else node.operands
        precisions[node] = coarsest(before[value.name] for value in operands if value.name in before)
        before.update((value.name, precisions[node]) for value in node.outputs if value.name not in stored)
    for node in reversed(graph.nodes):
        dtype = coarsest(after[value.name] for value in node.outputs if value.name in after)
        for value in () if has_trait(node, Trait.SHAPE_ONLY) else node.operands:
            if value.name not in stored and not value.is_constant:
                after[value.name] = coarsest([dtype, after.get(value.name, dtype)])
        declared = [value.dtype for value in (*node.operands, *node.outputs)]
        declared += [dtypes.FLOAT32 for item in node.attrs.values() if isinstance(item, float)]  # as ONNX stores those
        precisions[node] = coarsest([precisions[node], dtype, *declared])
    return precisions


def _steering_shapes(graph: Graph) -> set[str]:
    """The few numbers from which shapes are computed, such as the scales of a Resize. A compiler folds those."""
    steering: set[str] = set()
    for node in reversed(graph.nodes):
        hands_on = any(value.name in steering for value in node.outputs) and not has_trait(node, Trait.SHAPE_ONLY)
        values = node.operands if hands_on else [node.inputs[place] for place in static_operands(node)]
        steering.update(v.name for v in values if v and v.type.is_static and v.type.size <= MAX_CARRIED)
    return steering


def _unreachable(graph: Graph, inputs: Mapping[str, Array]) -> set[str]:
    """The values that the inputs do not lead to."""
    lacking = {value.name for value in graph.inputs if value.name not in inputs}
    for node in graph.nodes:
        if not can_run(node) or any(value.name in lacking for value in node.operands):
            lacking.update(value.name for value in node.outputs)
    return lacking
