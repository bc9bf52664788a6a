"""Cuts large tensors down for the ops that treat every position alike, which then show on a small one what they do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Arrays, Operation, Term
from npulab.ir import Trait, Value, has_trait
from npulab.ir.core.layout import uses_layouts
from npulab.ir.core.rule_table import RuleTable

Shape: TypeAlias = tuple[int, ...]
Cut: TypeAlias = Callable[[Shape], Shape]


class Window(NamedTuple):
    """How many neighbouring positions go into one of the result, and how far apart its positions lie."""

    reach: int = 1
    stride: int = 1
    slides: bool = False


# An op without a rule, or whose rule gives None, may depend on where a position lies, or on how many there are.
WINDOWS: RuleTable[Callable[[Operation], Window | None]] = RuleTable()


def _sliding(step: Operation, kernel: Sequence[int], others: Iterable[Term]) -> Window | None:
    attrs = step.node.attrs
    reaches = [(size - 1) * gap + 1 for size, gap in zip(kernel, attrs["dilations"] or [1] * len(kernel))]
    is_fixed = all(term.data is not None for term in others)
    return Window(max(reaches), math.lcm(*attrs["strides"] or ()), slides=True) if is_fixed else None


@WINDOWS.of("Conv", "ConvInteger", "QLinearConv")
def _convolution(step: Operation) -> Window | None:
    kernel = max((term.data.shape[2:] for term in step.reads[1:] if term.data is not None), key=len, default=())
    return _sliding(step, kernel, step.reads[1:]) if kernel else None


@WINDOWS.of(Trait.POOLING)
def _pool(step: Operation) -> Window | None:
    kernel = step.node.attrs.get("kernel_shape")
    return _sliding(step, kernel, ()) if kernel and len(step.results) == 1 else None


@WINDOWS.of(Trait.ELEMENTWISE)
def _elementwise(step: Operation) -> Window | None:
    spatial = (step.node.output.rank or 0) - 2
    is_uniform = all(term.data is None or set(term.data.shape[-spatial:]) <= {1} for term in step.reads)
    return Window() if spatial > 0 and is_uniform else None


@WINDOWS.of("BatchNormalization")
def _by_channel(step: Operation) -> Window | None:
    is_fixed = all(term.data is not None and term.data.ndim == 1 for term in step.reads[1:])
    return Window() if is_fixed and not step.node.attrs["training_mode"] else None


@WINDOWS.of("Concat")
def _joined_channels(step: Operation) -> Window | None:
    return Window() if step.node.attrs["axis"] == 1 and all(term.data is None for term in step.reads) else None


@WINDOWS.of("Pad")
def _border(step: Operation) -> Window | None:
    if any(term.data is None for term in step.reads[1:]) or (pads := step.reads[1].data) is None:
        return None
    keeps_batch = not any(step.operands[3:]) and not pads.reshape(2, -1)[:, :1].any()
    return Window(2 * int(abs(pads).max(initial=0)) + 1) if keeps_batch else None


class Crop:
    """For the steps that slide over the leaves. It removes whole strides, so each border is met as it was."""

    def __init__(self, steps: Sequence[Operation], leaves: Collection[Term]) -> None:
        # How many of the leaves' positions lie between two of a term's.
        self._jumps = dict.fromkeys(leaves, 1)
        self._least, self._slides = 1, False
        for step in steps:
            images = [term for term in step.reads if term.data is None]
            rule = (
                all(term in self._jumps for term in images) and not uses_layouts(step.node) and WINDOWS.get(step.node)
            )
            if rule and (window := rule(step)):
                jump = math.lcm(*(self._jumps[term] for term in images))
                self._jumps |= dict.fromkeys(step.results, jump * window.stride)
                self._least = max(self._least, jump * max(window.reach, tuning.LEAST_SIDE))
                self._slides |= window.slides
        self._period = math.lcm(*self._jumps.values())
        channels = [size for term in leaves for size in (term.value.shape or ())[1:2] if isinstance(size, int) and size]
        self._positions = tuning.SMALL_TENSOR / min(channels, default=1)

    def covers(self, terms: Iterable[Term]) -> bool:
        return self._slides and all(term in self._jumps or term.data is not None for term in terms)

    def fits(self, feeds: Arrays) -> bool:
        """Whether every tap of every window meets these images."""
        return all(min(array.shape[2:], default=0) >= self._least for array in feeds.values())

    def shape(self, shape: Shape) -> Shape:
        least = max(self._least, math.ceil(self._positions ** (1 / max(len(shape) - 2, 1))))
        return *shape[:2], *(side - max(side - least, 0) // self._period * self._period for side in shape[2:])

    def of(self, feeds: Arrays) -> Arrays:
        return {term: np.array(array[tuple(map(slice, self.shape(array.shape)))]) for term, array in feeds.items()}


def is_one_formula(pair: Pair, values: Mapping[Term, Value]) -> bool:
    """Whether it is the same function of each element, so that its leaves may have any shape that they all share."""
    shapes = {values[term].shape for term in pair.leaves}
    if len(shapes) != 1 or None in (shapes.pop() or [None]):
        return False
    return all(
        has_trait(step.node, Trait.ELEMENTWISE)
        and not uses_layouts(step.node)
        and all(term.data is None or term.data.size == 1 for term in step.reads)
        for step in pair.steps
    )


def with_few_elements(shape: Shape) -> Shape:
    kept: list[int] = []
    for size in reversed(shape):
        kept.insert(0, min(size, max(tuning.SMALL_TENSOR // max(math.prod(kept), 1), 1)))
    return tuple(kept)
