"""z3, set up so that the same question always gets the same answer, and soon."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import z3

from npulab.equiv import tuning
from npulab.equiv.numeric.deadline import require_time
from npulab.ir import dims

Formula: TypeAlias = Any


class Solver:
    """A context of its own, since z3's search depends on all that a context has seen."""

    def __init__(self) -> None:
        self.context = z3.Context()
        self.symbols: dict[str, Formula] = {}
        self.facts: list[Formula] = []

    def ask(self, *claims: Formula) -> z3.ModelRef | bool | None:
        """A model of the facts and claims; False where there is none; None where the solver gave up."""
        require_time()
        solver = z3.Solver(ctx=self.context)
        solver.set(rlimit=tuning.SOLVER_STEPS, timeout=tuning.SOLVER_MILLISECONDS)
        solver.add(*self.facts, *claims)
        answer = solver.check()
        return solver.model() if answer == z3.sat else False if answer == z3.unsat else None

    def size(self, dim: dims.Known) -> Formula:
        """A dimension as an integer formula in the symbols."""
        if isinstance(dim, int):
            return z3.IntVal(dim, self.context)
        parts = (reduce(lambda a, b: a * b, map(self._atom, atoms), self.size(n)) for atoms, n in dim.terms.items())
        return reduce(lambda a, b: a + b, parts)

    def _atom(self, atom: dims.Atom) -> Formula:
        if not atom.function:
            if atom.text not in self.symbols:
                self.symbols[atom.text] = symbol = z3.Int(atom.text, self.context)
                self.facts += [symbol >= 0, symbol <= dims.LARGEST_SIZE]
            return self.symbols[atom.text]
        a, b = map(self.size, atom.arguments)
        return {
            "div": lambda: a / b,
            "quotient": lambda: z3.If(a >= 0, a / b, -(-a / b)),
            "min": lambda: z3.If(a < b, a, b),
            "max": lambda: z3.If(a > b, a, b),
            "broadcast": lambda: z3.If(a == 1, b, a),
        }[atom.function]()

    def bound(self, limits: Mapping[str, tuple[int, int]]) -> None:
        for name, (low, high) in limits.items():
            symbol = self.size(dims.symbol(name))
            self.facts += [symbol >= low, symbol <= high]

    def nearest(self, wish: Mapping[str, int], *claims: Formula) -> tuple[z3.ModelRef, dict[str, int]] | None:
        """A model whose sizes are those wished for, the first names before the last, or else are small."""
        settled = list(claims)
        if not isinstance(model := self.ask(*settled), z3.ModelRef):
            return None
        names = [name for name in wish if name in self.symbols]
        for name in names:
            if isinstance(found := self.ask(*settled, is_kept := self.symbols[name] == wish[name]), z3.ModelRef):
                model, settled = found, [*settled, is_kept]
        for name in names:
            symbol = self.symbols[name]
            if model.eval(symbol, True).as_long() != wish[name]:
                # A size that was wished to be large passes a bound, so it should rather grow. A 1 hides much.
                for least in (wish[name], 2, 1):
                    if isinstance(found := self.ask(*settled, symbol >= least), z3.ModelRef):
                        model = self._least(symbol, least, found, settled)
                        break
                settled.append(symbol == model.eval(symbol, True))
        return model, {**wish, **{name: model.eval(self.symbols[name], True).as_long() for name in names}}

    def granting(self, wishes: Sequence[Formula], *claims: Formula) -> z3.ModelRef | None:
        """A model of the claims in which many of the wishes hold, the first before the last."""
        model, granted, pending = self.ask(*claims), list(claims), [list(wishes)]
        for _ in range(tuning.QUESTIONS_A_REPAIR):
            if not pending or not isinstance(model, z3.ModelRef):
                break
            if isinstance(found := self.ask(*granted, *(group := pending.pop())), z3.ModelRef):
                model, granted = found, [*granted, *group]
            elif len(group) > 1:
                pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        return model if isinstance(model, z3.ModelRef) else None

    def _least(self, symbol: Formula, low: int, model: z3.ModelRef, claims: list[Formula]) -> z3.ModelRef:
        while low < (high := model.eval(symbol, True).as_long()):
            middle = min((low + high) // 2, 4 * low + 4)
            found = self.ask(*claims, symbol >= low, symbol <= middle)
            model, low = (found, low) if isinstance(found, z3.ModelRef) else (model, middle + 1)
        return model
