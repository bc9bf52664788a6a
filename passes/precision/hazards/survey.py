"""How large each float32 value gets on the samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from npulab.ir import Array, DType, Node, Value
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import FLOAT32
from npulab.passes.precision.dataflow import Dataflow
from npulab.passes.precision.retyping import narrowed_positions
from npulab.passes.precision.tracing import Executed, trace
from npulab.support.errors import ExecutionError


class Survey:
    """Elements from a value's entry in `masked_from` up are masked ones, and do not count. Nor do infinities."""

    def __init__(
        self, flow: Dataflow, samples: Sequence[Mapping[str, Array]], masked_from: Mapping[Value, float]
    ) -> None:
        self._flow, self._masked_from = flow, masked_from
        self.ran: set[Node] = set()
        self.peaks: dict[Value, float] = defaultdict(float)
        # Of a fused op, the largest value that is narrow inside it once it is narrowed.
        self.inner_peaks: dict[Node, float] = defaultdict(float)
        self._graded: set[Value] = set()
        for sample in samples:
            with suppress(ExecutionError):  # it may reject other tokens; the samples themselves have run before
                trace(flow.graph, sample, self._visit)

    def holds_flags(self, value: Value) -> bool:
        """Whether it held nothing but 0, 1 and -1. So does a position at a decoder's first steps."""
        return value in self.peaks and value not in self._graded

    def _visit(self, step: Executed) -> None:
        node, flow = step.node, self._flow
        if node is not step.owner:
            return
        self.ran.add(node)
        for value, array in zip(node.inputs, step.operands):
            if value and array is not None:
                maker = flow.makers.get(value := flow.source(value))
                if value not in self.peaks if value.is_constant else maker is None or value not in maker.outputs:
                    self._see(value, array)
        for value, array in zip(node.outputs, step.results):
            self._see(value, array)
        if node.decomposition and node in flow.narrowed:
            run_narrowed(step, flow, lambda inner: self._see_inside(node, inner))

    def _see(self, value: Value, array: Array) -> None:
        if array.dtype != FLOAT32:
            return
        peak, ceiling = (
            max(float(array.max(initial=0)), -float(array.min(initial=0))),
            self._masked_from.get(value, np.inf),
        )
        if peak not in (0, 1) or (array != np.rint(array)).any():
            self._graded.add(value)
        if not peak < ceiling:
            sizes = np.abs(array)
            peak = float(sizes.max(initial=0, where=sizes < ceiling))
        self.peaks[value] = max(self.peaks[value], peak)

    def _see_inside(self, fused: Node, step: Executed) -> None:
        """Hugely negative values in there are the op's own masks."""
        for array in step.results:
            if array.dtype == self._flow.dtype:
                peak = float(np.fmax.reduce(array.astype(FLOAT32), axis=None, initial=0))
                self.inner_peaks[fused] = max(self.inner_peaks[fused], peak)


def saturated(array: Array, dtype: DType) -> Array:
    largest = float(dtypes.info(dtype).max)
    return np.asarray(np.clip(array, -largest, largest)).astype(dtype)


def run_narrowed(step: Executed, flow: Dataflow, visit: Callable[[Executed], None]) -> list[Array]:
    """What a fused op gives for the same operands once it is narrowed."""
    body, positions = flow.narrowed[step.node].decomposition, narrowed_positions(step.node)
    assert body is not None
    present = ((at, each) for at, each in enumerate(step.operands) if each is not None)
    operands = [saturated(each, flow.dtype) if at in positions else each for at, each in present]
    results = trace(body, {value.name: operand for value, operand in zip(body.inputs, operands)}, visit)
    return [results[value.name] for value in body.outputs]
