"""Turns probes and sizes into arrays for the leaves of a pair."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from npulab.equiv import tuning
from npulab.equiv.inputs.aims import Aim, find_aims
from npulab.equiv.inputs.cropping import Cut
from npulab.equiv.inputs.probes import ORDINARY, TAME_INTEGERS, Domain, Probe, Slot
from npulab.equiv.inputs.sizes import Sizes, shape_at, spell_sizes
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Arrays, Term
from npulab.ir import Value
from npulab.ir.core import dtypes


@dataclass(frozen=True, eq=False)
class Case:
    """Arrays for the leaves, and how they were made."""

    feeds: Arrays
    label: str
    sizes: Sizes
    generic: bool = False
    special: bool = False
    own: bool = False  # the user gave it, so whatever is in it can really occur

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes.values()

    @property
    def is_ordinary(self) -> bool:
        return self.label == ORDINARY.label

    def __str__(self) -> str:
        return f"{self.label}, with {spell_sizes(self.sizes)}" if self.sizes else self.label


class Feeder:
    def __init__(
        self,
        pair: Pair,
        leaves: Sequence[Term],
        values: Mapping[Term, Value],
        seed: int,
        domains: Mapping[Term, Domain],
        shapes: Mapping[Term, tuple[int, ...]] | None = None,
        defaults: Arrays | None = None,
        cut: Cut | None = None,
    ) -> None:
        """`values` gives each term's symbolic shape; `shapes` overrides it, and `cut` makes it smaller."""
        self.leaves, self.values, self.seed, self.domains, self.shapes = leaves, values, seed, domains, shapes or {}
        self.defaults, self.cut = defaults or {}, cut
        self.aims = find_aims(pair)
        self.has_floats = any(term.value.dtype in dtypes.FLOATS for term in leaves)
        self.has_integers = any(term.value.dtype not in dtypes.FLOATS for term in leaves)
        self._divides = any(step.node.op in ("Div", "Mod") for step in pair.steps)

    def slots(self, sizes: Sizes) -> list[Slot] | None:
        slots = []
        for term in self.leaves:
            shape, aim = self._shape(term, sizes), self.aims.get(term, Aim())
            if shape is None or math.prod(shape) > tuning.MOST_ELEMENTS:
                return None
            domain, extents = self.domains.get(term, Domain()), self._extents(aim, shape, sizes)
            dtype, points = term.value.dtype, tuple(aim.points)
            slots.append(Slot(dtype, shape, points, domain, extents, aim.divides, aim.shapes, self._divides))
        return slots

    def cases(self, probe: Probe, sizes: Sizes, pinned: Arrays | None = None) -> Iterator[Case]:
        """The probe, and then the same with ever tamer integers, for the caller to try until one is accepted."""
        if (slots := self.slots(sizes)) is None:
            return
        # Default values are often a model's weights, so ordinary inputs keep them, and every other probe tries to.
        keeps_defaults = probe is ORDINARY or zlib.crc32(probe.label.encode()) % 2
        shapes = {term: slot.shape for term, slot in zip(self.leaves, slots)}
        solved = {term: array for term, array in (pinned or {}).items() if array.shape == shapes.get(term)}
        for defaults in (self.defaults,) if keeps_defaults or not self.defaults else ({}, self.defaults):
            kept = {**defaults, **solved}
            free = {term: slot for term, slot in zip(self.leaves, slots) if term not in kept}
            for integers in (probe.integers, *(TAME_INTEGERS if self.has_integers else ())):
                arrays = replace(probe, integers=integers).fill(list(free.values()), self.seed)
                yield Case({**kept, **dict(zip(free, arrays))}, probe.label, sizes, probe.generic, probe.special)

    def distinct(self, probes: Iterable[Probe]) -> Iterator[Probe]:
        """Leave out the probes that differ from an earlier one only in a kind of number that no leaf has."""
        seen: set[object] = set()
        for probe in probes if self.leaves else ():
            if (key := (self.has_floats and probe.floats, self.has_integers and probe.integers)) not in seen:
                seen.add(key)
                yield probe

    def _shape(self, term: Term, sizes: Sizes) -> tuple[int, ...] | None:
        shape = self.shapes[term] if term in self.shapes else shape_at(self.values.get(term, term.value), sizes)
        return self.cut(shape) if self.cut and shape else shape

    def _extents(self, aim: Aim, shape: tuple[int, ...], sizes: Sizes) -> tuple[int, ...]:
        limits = []
        for table, axis, skipped in aim.indexes:
            if indexed := self._shape(table, sizes):
                limits.append((indexed[axis],) if axis is not None else indexed[skipped:][: shape[-1] if shape else 1])
        if len(limits) == 1 and (len(limits[0]) == 1 or (len(limits[0]),) == shape[-1:]):
            return limits[0]
        smallest = min((size for limit in limits for size in limit), default=None)
        return () if smallest is None else (smallest,)
