"""Chooses sizes for symbolic dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from npulab.equiv import tuning
from npulab.ir import Value, dims

Sizes: TypeAlias = Mapping[str, int]


def symbols_of(inputs: Sequence[Value]) -> list[str]:
    """The names to bind. An unknown dimension goes by its place, and an unknown rank has a name too."""
    return list(dict.fromkeys(name for value in inputs for name in _symbols(value)))


def _symbols(value: Value) -> Iterator[str]:
    if value.shape is None:
        yield f"rank of {value.name}"
    for axis, size in enumerate(value.shape or ()):
        if not isinstance(size, int):
            yield from sorted(size.symbols) if size else [f"{value.name}[{axis}]"]


def shape_at(value: Value, sizes: Sizes) -> tuple[int, ...] | None:
    if value.shape is None:
        rank = sizes.get(f"rank of {value.name}")
        return None if rank is None else tuple(sizes.get(f"{value.name}[{i}]", 5 - i) for i in range(rank))
    shape = [
        sizes.get(f"{value.name}[{axis}]") if size is None else dims.substitute(size, sizes)
        for axis, size in enumerate(value.shape)
    ]
    fixed = tuple(size for size in shape if isinstance(size, int) and size >= 0)
    return fixed if len(fixed) == len(shape) else None


def sizes_from(inputs: Sequence[Value], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    sizes = {}
    for value in inputs:
        shape = shapes.get(value.name)
        if shape is not None and value.shape is None:
            sizes[f"rank of {value.name}"] = len(shape)
        for axis, size in enumerate(shape or ()):
            declared = None if value.shape is None else value.shape[axis]
            if not isinstance(declared, int):
                sizes[f"{value.name}[{axis}]" if declared is None else declared.text] = int(size)
    return sizes


def first_choices(inputs: Sequence[Value], given: Sizes, bounds: Sequence[int]) -> Iterator[Sizes]:
    """Sizes to try until the original accepts one: small and unequal at first, then ever more usual ones."""
    free = [name for name in symbols_of(inputs) if name not in given]
    ranks = [name for name in free if name.startswith("rank of ")]
    names = [name for name in free if name not in ranks]
    axes = {name: axis for value in inputs for axis in range(value.rank or 0) for name in [f"{value.name}[{axis}]"]}
    choices = [
        dict(zip(names, itertools.cycle(tuning.UNEQUAL_SIZES))),
        {
            name: tuning.UNEQUAL_SIZES[axes.get(name, index) % len(tuning.UNEQUAL_SIZES)]
            for index, name in enumerate(names)
        },
    ]
    for size in (*tuning.COMMON_SIZES, *(bound for bound in bounds if bound <= tuning.LARGEST_COUNT)):
        choices += [{name: size if index else 2 for index, name in enumerate(names)}, dict.fromkeys(names, size)]
    return distinct({**given, **choice, **dict.fromkeys(ranks, rank)} for choice in choices for rank in tuning.RANKS)


def other_choices(names: Sequence[str], base: Sizes, bounds: Sequence[int]) -> Iterator[Sizes]:
    """Sizes of 1, equal and unequal ones, those past each bound, and at last 0, which fewer runtimes accept."""
    names = [name for name in names if not name.startswith("rank of ")]
    choices = [
        dict.fromkeys(names, 1),
        dict(zip(names, itertools.cycle((3, 2, 4)))),
        *({name: size} for size in (17, 1) for name in reversed(names)),
        dict.fromkeys(names, 4),
        *({name: base[name] * factor} for factor in (2, 3) for name in names),
        *({name: bound + 1} for bound in reversed(bounds) for name in names),
        *(dict.fromkeys(names, bound + 1) for bound in reversed(bounds)),
        *({name: size} for size in (*bounds[:8], 2, 3, 33) for name in names),
        *({name: 2 * bound + 1} for bound in reversed(bounds) for name in names),  # the third tile
        *({name: bound + 2} for bound in bounds[:4] for name in names),
        dict.fromkeys(names, 2),
        *({name: 0} for name in names),
        dict.fromkeys(names, 0),
    ]
    return (sizes for sizes in distinct({**base, **choice} for choice in choices) if sizes != base)


def distinct(choices: Iterable[Sizes]) -> Iterator[Sizes]:
    seen = set()
    for sizes in choices:
        if (key := tuple(sorted(sizes.items()))) not in seen:
            seen.add(key)
            yield sizes


def spell_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
