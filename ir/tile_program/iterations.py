"""Evaluates index expressions for many iterations at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from npulab.ir.core.dtypes import Array
from npulab.ir.dims import Atom, Known, SymDim
from npulab.ir.ops.rules import require
from npulab.ir.tile_program.program import Loop
from npulab.support.errors import LimitError, ShapeError

MAX_ITERATIONS = 2**22
_LARGEST_INDEX = 2**48
_FUNCTIONS = {"div": np.floor_divide, "min": np.minimum, "max": np.maximum, "broadcast": np.maximum}


class Iterations:
    """Some iterations of a loop nest: an array for each index, with an entry for each iteration."""

    def __init__(self, indices: Mapping[str, Array], count: int) -> None:
        self.indices = indices
        self.count = count
        self._known: dict[str, Array] = {}

    def __call__(self, expression: Known) -> Array:
        if not isinstance(expression, SymDim):
            return np.full(self.count, _bounded(expression), np.int64)
        if expression.text not in self._known:
            total = np.zeros(self.count, np.int64)
            for atoms, coefficient in expression.terms.items():
                term = np.int64(_bounded(coefficient))
                for atom in atoms:
                    term = term * self._atom(atom)  # type: ignore[assignment]
                total += term
            self._known[expression.text] = total
        return self._known[expression.text]

    def _atom(self, atom: Atom) -> Array:
        if not atom.function:
            require(atom.text in self.indices, f"{atom.text!r} is not the index of a loop round it")
            return self.indices[atom.text]
        if atom.text not in self._known:
            a, b = map(self, atom.arguments)
            if atom.function == "div" and not b.all():
                raise ShapeError(f"{atom.text} divides by zero")
            self._known[atom.text] = _FUNCTIONS[atom.function](a, b)
        return self._known[atom.text]

    def table(self, expressions: Sequence[Known]) -> Array:
        """A row for each iteration, and a column for each expression."""
        table = np.empty((self.count, len(expressions)), np.int64)
        table[:] = [0 if isinstance(each, SymDim) else _bounded(each) for each in expressions]
        for column, expression in enumerate(expressions):
            if isinstance(expression, SymDim):
                table[:, column] = self(expression)
        return table

    def inner(self, rows: Array, index: str, positions: Array) -> Iterations:
        """Iterations of a loop inside: each lies in one of these, and has its own position."""
        return Iterations({name: each[rows] for name, each in self.indices.items()} | {index: positions}, len(rows))

    def spell(self, row: int) -> str:
        """Words that name one iteration, for the end of a message."""
        positions = ", ".join(f"{name} = {each[row]}" for name, each in self.indices.items())
        return f" (at {positions})" if positions else ""


def _bounded(number: int) -> int:
    if abs(number) > _LARGEST_INDEX:
        raise ShapeError(f"the index {number} is past any tensor")
    return number


class Space:
    """Every iteration of each loop of one program."""

    def __init__(self) -> None:
        self._expand = cache(self._expanded)

    def __call__(self, loop: Loop | None) -> Iterations:
        return self._expand(loop)[0]

    def rows_in(self, outer: Loop | None, loop: Loop | None) -> Array:
        """For each iteration of a loop, the iteration of an enclosing one in which it lies."""
        rows = np.arange(self(loop).count)
        while loop is not outer and loop is not None:
            rows, loop = self._expand(loop)[1][rows], loop.loop
        return rows

    def _expanded(self, loop: Loop | None) -> tuple[Iterations, Array]:
        if loop is None:
            return Iterations({}, 1), np.zeros(1, np.int64)
        outer, index = self(loop.loop), loop.node.attrs["index"]
        require(index not in outer.indices, f"{loop.node!r} takes the index {index!r} of a loop round it")
        counts = outer(loop.node.attrs["count"])
        require((counts >= 0).all(), f"{loop.node!r} has a negative count")
        if counts.sum(dtype=float) > MAX_ITERATIONS:
            raise LimitError(f"{loop.node!r} runs over {MAX_ITERATIONS:,} times, which is the limit")
        rows = np.repeat(np.arange(outer.count), counts)
        return outer.inner(rows, index, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]), rows
