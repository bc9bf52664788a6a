"""Reckons what a run costs at given sizes, loop trips included."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from npulab.equiv import tuning
from npulab.equiv.inputs.sizes import Sizes
from npulab.equiv.numeric.terms import Operation, Term
from npulab.interp.backend.flat import LARGE
from npulab.ir import Dim, Node, Trait, Value, dims, has_trait


class Work:
    """About how many seconds one run of some steps takes, as a function of the sizes."""

    def __init__(self, steps: Sequence[Operation], values: Mapping[Term, Value]) -> None:
        self._weights: dict[tuple[Dim, ...], float] = {}
        self._programs: set[tuple[str, tuple[Dim, ...]]] = set()
        self._shapes: set[tuple[Dim, ...]] = set()
        for step in steps:
            operands = [term and values.get(term, term.value) for term in step.operands]
            self._count(step.node, operands, values.get(step.results[0], step.results[0].value), ())

    def _count(self, node: Node, operands: Sequence[Value | None], result: Value, rounds: tuple[Dim, ...]) -> None:
        shapes = [value.shape or () for value in (result, *filter(None, operands))][:3]
        self._add(rounds, tuning.A_STEP)
        self._shapes.update(shape for shape in shapes if not all(isinstance(size, int) for size in shape))
        if not has_trait(node, Trait.MOVEMENT | Trait.SHAPE_ONLY | Trait.FILL):
            self._programs.add((node.op, shapes[has_trait(node, Trait.REDUCTION)]))
        if has_trait(node, Trait.MATMUL | Trait.CONVOLUTION):
            depth = shapes[1][-1:] if has_trait(node, Trait.MATMUL) else shapes[-1][1:]
            self._add(rounds + shapes[0] + depth, tuning.A_PRODUCT)
            self._add(rounds + shapes[-1], tuning.AN_ELEMENT)
        if not has_trait(node, Trait.VIEW | Trait.SHAPE_ONLY):
            is_kernel = node.subgraphs and not has_trait(node, Trait.CONTROL)
            self._add(rounds + shapes[0], tuning.AN_ELEMENT * (10 if is_kernel else 1))
        if has_trait(node, Trait.REDUCTION | Trait.POOLING):
            self._add(rounds + shapes[1], tuning.AN_ELEMENT)
        for body in node.subgraphs.values():
            for inner in body.nodes:
                if has_trait(node, Trait.CONTROL):
                    self._count(inner, inner.inputs, inner.output, (*rounds, trips_of(node, operands)))
                else:
                    self._add(rounds, tuning.A_STEP)

    def _add(self, shape: tuple[Dim, ...], cost: float) -> None:
        open_dims = tuple(size for size in shape if not isinstance(size, int))
        weight = cost * math.prod(size for size in shape if isinstance(size, int))
        self._weights[open_dims] = self._weights.get(open_dims, 0) + weight

    def __call__(self, sizes: Sizes) -> float:
        return sum(weight * _elements(shape, sizes) for shape, weight in self._weights.items())

    def affordable(self, choices: Iterable[Sizes], base: Sizes, seconds: float) -> Iterator[Sizes]:
        """Every choice that costs about as much as the base, and of the dearer ones what fits into the seconds."""
        usual, usual_compiles = 2 * self.trial(base) + 0.02, self._compiles(base)
        for sizes in choices:
            extra = max(self.trial(sizes) - usual, 0) + max(self._compiles(sizes) - usual_compiles, 0)
            if extra <= seconds:
                seconds -= extra
                yield sizes

    def trial(self, sizes: Sizes) -> float:
        largest = max((_elements(shape, sizes) for shape in self._shapes), default=0)
        return tuning.RUNS_A_TRIAL * self(sizes) + tuning.A_COMPARED_ELEMENT * largest

    def _compiles(self, sizes: Sizes) -> float:
        """Large tensors need programs of their own, for each new size."""
        return tuning.A_COMPILE * sum(_elements(shape, sizes) >= LARGE for _, shape in self._programs)


def trips_of(node: Node, operands: Sequence[Value | None]) -> Dim:
    """How often a node runs a body, or None where the data decide."""
    if node.op == "Loop":
        count = operands[0].elements[0] if operands and operands[0] and operands[0].elements else None
        return None if isinstance(count, int) and count > tuning.LARGEST_BOUND else count
    if node.op == "Scan":
        walked = operands[len(operands) - node.attrs["num_captures"] - node.attrs["num_scan_inputs"]]
        return walked.shape[(node.attrs["scan_input_axes"] or (0,))[0]] if walked and walked.shape else None
    return 1


def _elements(shape: Sequence[Dim], sizes: Sizes) -> int:
    fixed = (dims.substitute(size, sizes) for size in shape)
    return math.prod(abs(size) if isinstance(size, int) else max(sizes.values(), default=8) for size in fixed)
