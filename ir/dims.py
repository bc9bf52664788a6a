"""Dimensions: an int, a symbolic expression, or None where nothing is known."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeAlias

# No axis is taken to be longer. Exporters write this number, or a larger one, for "to the end".
LARGEST_SIZE = 2**31 - 1
# A longer expression helps nobody, and nested ones can double in length at each node.
_LONGEST_TEXT = 200


class Atom(NamedTuple):
    """A factor that a polynomial cannot open: a symbol, or a function of two dimensions."""

    text: str
    function: str = ""
    arguments: tuple[Known, ...] = ()

    @staticmethod
    def applied(function: str, a: Known, b: Known) -> Atom:
        return Atom(f"{function}({a},{b})", function, (a, b))


Monomial: TypeAlias = tuple[Atom, ...]


class SymDim:
    """A polynomial over non-negative sizes, in a normal form. It equals its own text: `symbol("n") == "n"`."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [atom.text for atom in term[0]])))
        self.text = self._spell()

    def _spell(self) -> str:
        if atom := self.atom:
            return atom.text
        text = ""
        for atoms, coefficient in self.terms.items():
            factors = [atom.text if atom.function or atom.text.isidentifier() else f"({atom.text})" for atom in atoms]
            if abs(coefficient) != 1 or not atoms:
                factors.insert(0, str(abs(coefficient)))
            text += ("-" if coefficient < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")

    @property
    def atom(self) -> Atom | None:
        """The single factor that this is, if it is one."""
        (atoms, coefficient), *others = self.terms.items()
        return atoms[0] if not others and coefficient == 1 and len(atoms) == 1 else None

    @property
    def is_symbol(self) -> bool:
        return self.atom is not None and not self.atom.function

    @cached_property
    def symbols(self) -> frozenset[str]:
        atoms = [atom for monomial in self.terms for atom in monomial]
        inner = [argument.symbols for atom in atoms for argument in atom.arguments if isinstance(argument, SymDim)]
        return frozenset(atom.text for atom in atoms if not atom.function).union(*inner)

    def __repr__(self) -> str:
        return repr(self.text)

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if isinstance(other, SymDim) else other)

    def __add__(self, other: Known) -> Known:
        return polynomial([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Known) -> Known:
        return polynomial(
            (tuple(sorted(left + right, key=lambda atom: atom.text)), a * b)
            for left, a in self.terms.items()
            for right, b in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Known:
        return self * -1

    def __sub__(self, other: Known) -> Known:
        return self + -other

    def __rsub__(self, other: int) -> Known:
        return -self + other

    def __floordiv__(self, other: Known) -> Known:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Known:
        return _floordiv(other, self)

    def __mod__(self, other: Known) -> Known:
        return self - self // other * other

    def __rmod__(self, other: int) -> Known:
        return other - other // self * self


Known: TypeAlias = int | SymDim
Dim: TypeAlias = int | SymDim | None
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> SymDim:
    return SymDim({(Atom(name),): 1})


def as_dim(size: Any) -> Dim:
    """Read an integer, a symbol's name or None as a dimension."""
    if size is None or type(size) is int:
        return size
    if isinstance(size, SymDim):
        return size if len(size.text) <= _LONGEST_TEXT or size.is_symbol else None
    return symbol(size) if isinstance(size, str) else operator.index(size)


def known(formula: Callable[..., Dim], *dims: Dim) -> Dim:
    """Apply a formula to dimensions, unless one of them is unknown."""
    return None if any(dim is None for dim in dims) else formula(*dims)


def product(dims: Iterable[Dim]) -> Dim:
    factors = tuple(dims)
    return 0 if 0 in factors else known(lambda *sizes: reduce(operator.mul, sizes, 1), *factors)


def total(dims: Iterable[Dim]) -> Dim:
    return known(lambda *sizes: sum(sizes), *dims)


def ceildiv(a: Known, b: Known) -> Known:
    return (a + b - 1) // b


def quotient(a: Known, b: Known) -> Known:
    """Division by a positive number that rounds towards zero, as C's does."""
    if at_least(a, 0):
        return a // b
    return -(-a // b) if at_least(0, a) else _call("quotient", a, b)


def minimum(a: Known, b: Known) -> Known:
    return b if at_least(a, b) else a if at_least(b, a) else _symmetric("min", a, b)


def maximum(a: Known, b: Known) -> Known:
    return a if at_least(a, b) else b if at_least(b, a) else _symmetric("max", a, b)


def stretched(a: Known, b: Known) -> Known:
    """The size that two broadcastable sizes give together."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int) or _absorbs(a, b):
        return a
    return b if _absorbs(b, a) else _symmetric("broadcast", a, b)


def at_least(a: Known, b: Known) -> bool:
    """Whether a >= b for every value of the symbols."""
    if bounds(a - b)[0] >= 0:
        return True
    return any(at_least(a, part) for part in _arguments(b, "min")) or any(
        at_least(part, b) for part in _arguments(a, "max")
    )


def bounds(dim: Known) -> tuple[float, float]:
    """An interval that holds the dimension for every value of its symbols."""
    if isinstance(dim, int):
        return dim, dim
    low = high = 0.0
    for atoms, coefficient in dim.terms.items():
        ends: list[float] = [coefficient]
        for atom in atoms:
            ends = [end * other if end and other else 0 for end in (min(ends), max(ends)) for other in _span(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def substitute(dim: Dim, sizes: Mapping[str, Known]) -> Dim:
    """Put sizes in the place of symbols. A division by a size of 0 gives an unknown."""
    if not isinstance(dim, SymDim) or dim.symbols.isdisjoint(sizes):
        return dim
    if dim.text in dim.symbols:
        return sizes[dim.text]

    def value_of(atom: Atom) -> Dim:
        if not atom.function:
            return sizes.get(atom.text, symbol(atom.text))
        a, b = (substitute(argument, sizes) for argument in atom.arguments)
        return None if atom.function in ("div", "quotient") and b == 0 else known(FUNCTIONS[atom.function], a, b)

    return total(product([coefficient, *map(value_of, atoms)]) for atoms, coefficient in dim.terms.items())


def spell(shape: Iterable[Any] | None) -> str:
    return "[*]" if shape is None else "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def _terms(dim: Known) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, SymDim) else {(): int(dim)}


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Known:
    sums: dict[Monomial, int] = defaultdict(int)
    for atoms, coefficient in terms:
        sums[atoms] += coefficient
    kept = {atoms: coefficient for atoms, coefficient in sums.items() if coefficient}
    return SymDim(kept) if any(kept) else kept.get((), 0)


def _call(function: str, a: Known, b: Known) -> SymDim:
    return SymDim({(Atom.applied(function, a, b),): 1})


def _symmetric(function: str, a: Known, b: Known) -> SymDim:
    return _call(function, *sorted((a, b), key=str))


def _arguments(dim: Known, function: str) -> tuple[Known, ...]:
    atom = dim.atom if isinstance(dim, SymDim) else None
    return atom.arguments if atom and atom.function == function else ()


def _absorbs(a: Known, b: Known) -> bool:
    # min(n, 512) is 1 only where n is, so against n it gives n or an error.
    clamped = _arguments(b, "min")
    return b in _arguments(a, "broadcast") or (a in clamped and all(x == a or at_least(x, 1) for x in clamped))


def _floordiv(a: Known, b: Known) -> Known:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if a == b:
        return 1
    (divisor, scale), *others = _terms(b).items()
    if others:
        return _call("div", a, b)
    whole, rest = [], []
    for atoms, coefficient in _terms(a).items():
        if coefficient % scale == 0 and all(atoms.count(atom) >= divisor.count(atom) for atom in divisor):
            left = list(atoms)
            for atom in divisor:
                left.remove(atom)
            whole.append((tuple(left), coefficient // scale))
        else:
            rest.append((atoms, coefficient))
    remainder = polynomial(rest)
    if remainder == 0 or (isinstance(remainder, int) and not divisor):
        return polynomial(whole) + remainder // scale
    common = math.gcd(scale, *_terms(remainder).values())
    reduced = polynomial((atoms, coefficient // common) for atoms, coefficient in rest)
    return polynomial(whole) + _call("div", reduced, polynomial([(divisor, scale // common)]))


def _span(atom: Atom) -> tuple[float, float]:
    if not atom.function:
        return 0, LARGEST_SIZE
    (a_low, a_high), (b_low, b_high) = map(bounds, atom.arguments)
    if atom.function == "quotient":
        exact = b_low == b_high > 0 and math.isfinite(a_high - a_low)
        return (int(a_low / b_low), int(a_high / b_low)) if exact else (-math.inf, math.inf)
    if atom.function == "div":
        if b_low == b_high > 0 and math.isfinite(a_high - a_low):
            return a_low // b_low, a_high // b_low
        return (0, a_high) if a_low >= 0 and b_low >= 0 else (-math.inf, math.inf)
    low = max(a_low, b_low) if atom.function == "max" else min(a_low, b_low)
    return low, min(a_high, b_high) if atom.function == "min" else max(a_high, b_high)


FUNCTIONS: Mapping[str, Callable[[Known, Known], Known]] = {
    "div": _floordiv,
    "quotient": quotient,
    "min": minimum,
    "max": maximum,
    "broadcast": stretched,
}
