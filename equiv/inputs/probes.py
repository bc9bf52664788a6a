"""The kinds of input that the checker tries, most telling first."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from npulab.equiv import tuning
from npulab.equiv.inputs.aims import Number, edges
from npulab.ir import Array, DType
from npulab.ir.core import dtypes

_INTEGER_EDGES = sorted(
    {
        int(edge) + step
        for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
        for edge in edges(np.dtype(name))
        for step in (-1, 0, 1)
    }
    | {int(edge) for dtype in dtypes.REALS for edge in edges(dtype)[:2]}
)


@dataclass(frozen=True)
class Domain:
    """The values that a tensor can take."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    only: tuple[float, ...] = ()  # where it takes just a few

    def __and__(self, other: Domain) -> Domain:
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Domain(low, high, self.whole or other.whole, self.only or other.only) if low <= high else other


@dataclass(frozen=True)
class Slot:
    """One tensor to fill."""

    dtype: DType
    shape: tuple[int, ...]
    points: tuple[Number, ...] = ()
    domain: Domain = Domain()
    # The sizes of the axes that it indexes: one, or one for each coordinate along its last axis.
    extents: tuple[int, ...] = ()
    nonzero: bool = False
    small: bool = False
    # INT_MIN / -1 stops most runtimes with a signal, and so shows nothing.
    avoids_minimum: bool = False


Pattern: TypeAlias = Callable[[Generator, Slot], Array]


@dataclass(frozen=True)
class Probe:
    label: str
    floats: Pattern
    integers: Pattern
    # Nothing in it is aimed at the graph, so it gives a fair measure of accuracy.
    generic: bool = False
    special: bool = False
    same_for_all: bool = False
    # It lies at an end of the ordinary range, so ops may take it out of that.
    extreme: bool = False

    def fill(self, slots: Sequence[Slot], seed: int) -> list[Array]:
        streams = [[seed, zlib.crc32(self.label.encode()), 0 if self.same_for_all else i] for i in range(len(slots))]
        return [self._fill(np.random.default_rng(stream), slot) for stream, slot in zip(streams, slots)]

    def _fill(self, rng: Generator, slot: Slot) -> Array:
        if slot.dtype in dtypes.FLOATS:
            return _as_floats(rng, np.asarray(self.floats(rng, slot), np.float64), slot)
        array = np.asarray(self.integers(rng, slot))
        if slot.dtype != dtypes.BOOL:
            return _as_integers(rng, array, slot, self)
        if isinstance(self.integers, partial) and self.integers.func in (_spike, _ramp):
            bits = array > 1 if array.max(initial=0) > 1 else array >= -1  # one alone differs, or a prefix does
        else:
            bits = array if self.integers in (_mask, _zeros, _ones) else _bits(rng, slot)
        return np.asarray(np.clip(bits, np.ceil(max(slot.domain.low, 0)), min(slot.domain.high, 1) // 1), bool)


def _as_floats(rng: Generator, array: Array, slot: Slot) -> Array:
    largest, domain = float(dtypes.info(slot.dtype).max), slot.domain
    if slot.extents or slot.small:
        domain &= Domain(0, min(slot.extents, default=5) - 1)
    special = ~np.isfinite(array) if domain == Domain() else False
    fitted = _within(rng, array, domain & Domain(-largest, largest))
    return np.where(special, array, fitted).astype(slot.dtype)


def _within(rng: Generator, array: Array, domain: Domain) -> Array:
    if domain.only:
        return np.asarray(rng.choice(domain.only, array.shape))
    outside = ~((array >= domain.low) & (array <= domain.high))
    if outside.any():
        low = (
            max(domain.low, min(-10, domain.high - 10))
            if domain.high - domain.low > 2 * tuning.LARGEST_VALUE
            else domain.low
        )
        high = (
            min(domain.high, max(10, low + 10)) if domain.high - domain.low > 2 * tuning.LARGEST_VALUE else domain.high
        )
        at_ends = np.clip(np.nan_to_num(array), domain.low, domain.high)
        redrawn = np.where(rng.random(array.shape) < 0.25, at_ends, rng.uniform(low, high, array.shape))
        array = np.where(outside, redrawn, array)
    return np.clip(np.rint(array), np.ceil(domain.low), np.floor(domain.high)) if domain.whole else array


def _as_integers(rng: Generator, array: Array, slot: Slot, probe: Probe) -> Array:
    limits = dtypes.info(slot.dtype)
    low = math.ceil(max(slot.domain.low, int(limits.min) + (slot.avoids_minimum and limits.min < 0)))
    high = math.floor(min(slot.domain.high, int(limits.max)))
    if slot.domain.only:
        return np.asarray(rng.choice(np.array(slot.domain.only, object), slot.shape)).astype(slot.dtype)
    if slot.extents and probe.integers is not _zeros and probe.integers is not _bits:
        extents = np.maximum(slot.extents, 1) if len(slot.extents) > 1 else max(slot.extents[0], 1)
        indices = _indices(rng, slot.shape, extents, negative=probe.integers is not _mask and low < 0)
        aimed = _is_near(array, slot.points) & (array >= -extents) & (array < extents)
        array = np.where(aimed, array, indices)
    elif slot.small:
        bounds = [
            point for point in (*slot.points, slot.domain.low, slot.domain.high) if abs(point) <= tuning.LARGEST_COUNT
        ]
        least, most = (int(min([-1, *bounds])) - 2, int(max([5, *bounds])) + 2) if probe is not ORDINARY else (-3, 7)
        low, high = max(low, min(least, high)), min(high, max(most, low))
    if array.size and (array.min() < low or array.max() > high):
        array = (array.astype(object) - low) % (high - low + 1) + low
    if slot.nonzero:
        array = np.where(array == 0, min(3, high) or -1, array)
    return np.asarray(array).astype(slot.dtype)


def _is_near(array: Array, points: Sequence[Number]) -> Array:
    numbers = [round(point) + step for point in points if abs(point) < 2**31 for step in (-1, 0, 1)]
    return np.isin(array.astype(np.float64), numbers)


def _indices(rng: Generator, shape: tuple[int, ...], extents: Array | int, negative: bool) -> Array:
    inside = rng.integers(0, extents, shape)
    ends = np.where(rng.random(shape) < 0.5, 0, extents - 1)
    chosen = np.where(rng.random(shape) < 0.2, ends, inside)
    return np.where(rng.random(shape) < 0.4, chosen - extents, chosen) if negative else chosen


def _normal(rng: Generator, slot: Slot, scale: float = 1, offset: float = 0) -> Array:
    noise = rng.standard_normal(slot.shape) * scale + offset
    return np.clip(noise, -tuning.LARGEST_VALUE, tuning.LARGEST_VALUE) if scale <= tuning.LARGEST_VALUE else noise


def _uniform(rng: Generator, slot: Slot, low: float, high: float) -> Array:
    return rng.uniform(low, high, slot.shape)


def _spread(rng: Generator, slot: Slot, low: float, high: float, signs: Sequence[int] = (1, -1)) -> Array:
    return np.asarray(10 ** rng.uniform(low, high, slot.shape) * rng.choice(signs, slot.shape))


def _among(rng: Generator, slot: Slot, numbers: Sequence[Number]) -> Array:
    places = np.ravel(rng.integers(0, len(numbers), slot.shape))
    return np.array(numbers, object if slot.dtype in dtypes.INTEGERS else float)[places].reshape(slot.shape)


def _rows(rng: Generator, slot: Slot) -> Array:
    """Each row has a magnitude of its own, and some have no spread at all."""
    rows = (*slot.shape[:-1], 1) if slot.shape else ()
    noise = np.where(rng.random(rows) < 0.1, 1, rng.standard_normal(slot.shape))
    return np.asarray(noise * 10 ** rng.uniform(-5, 4, rows))


def _neighbours(slot: Slot, point: Number) -> list[Number]:
    if slot.dtype not in dtypes.REALS:
        return [round(point), round(point) - 1, round(point) + 1] if slot.dtype in dtypes.INTEGERS else [point]
    stored = np.array(float(point)).astype(slot.dtype)
    beside = [float(np.nextafter(stored, np.array(side, slot.dtype))) for side in (-np.inf, np.inf)] if point else []
    near = [float(stored), *beside, point * 1.001, point * 0.999, point * 1.5]
    return [number for number in near if math.isfinite(number)] or [0]


def _at_points(rng: Generator, slot: Slot, share: float = 1, exactly: bool = False) -> Array:
    points = [0, 1, -1, *slot.points]
    if slot.dtype in dtypes.FLOATS:
        points = [point for point in points if abs(point) <= 1.5 * tuning.LARGEST_VALUE]
    numbers = [_neighbours(slot, point)[0] for point in points] * 3
    numbers += [] if exactly else [each for point in points for each in _neighbours(slot, point)]
    rest = _normal(rng, slot) if slot.dtype in dtypes.FLOATS else _small(rng, slot)
    return np.where(rng.random(slot.shape) < share, _among(rng, slot, numbers), rest)


def _at_point(rng: Generator, slot: Slot, number: int, exactly: bool) -> Array:
    point = slot.points[number % len(slot.points)] if slot.points else 1
    return _among(rng, slot, _neighbours(slot, point)[: 1 if exactly else None])


def _spike(rng: Generator, slot: Slot, turn: int, height: int, diagonal: bool) -> Array:
    """One position stands out: of the whole tensor, counting from both ends, or of every row and column."""
    base = (
        rng.uniform(-1, 1, slot.shape) if slot.dtype in dtypes.FLOATS else np.asarray(rng.integers(-1, 2, slot.shape))
    )
    if base.size and diagonal:
        places = sum(np.indices(slot.shape, sparse=True), np.zeros((), int))
        base[(places + 1 + turn) % max(slot.shape, default=1) == 0] = height
    elif base.size:
        base.flat[(turn // 2 if turn % 2 else -1 - turn // 2) % base.size] = height
    return base


def _ramp(rng: Generator, slot: Slot, sign: int) -> Array:
    count = math.prod(slot.shape)
    rising = np.linspace(-3, 3, count) if slot.dtype in dtypes.FLOATS else np.arange(count) - count // 2
    return (sign * rising).reshape(slot.shape)


def _sprinkled(rng: Generator, slot: Slot, numbers: Sequence[float], share: float) -> Array:
    array = np.where(rng.random(slot.shape) < share, _among(rng, slot, numbers), _normal(rng, slot))
    if array.size:
        array.flat[rng.integers(array.size)] = numbers[0]
    return array


def _mask(rng: Generator, slot: Slot) -> Array:
    """Mostly ones, with holes; each row keeps its first element, and the tensor has at least one hole."""
    mask = np.array(rng.random(slot.shape) < 0.7, np.int64)
    if mask.size > 1:
        mask[..., 0], mask.flat[-1] = 1, 0
    return mask


def _whole(rng: Generator, slot: Slot, low: int, high: int) -> Array:
    return np.asarray(rng.integers(low, high + 1, slot.shape))


def _huge(rng: Generator, slot: Slot, least: int, most: int) -> Array:
    return np.asarray(rng.integers(-(2**most), 2**most - 1, slot.shape) >> rng.integers(0, most - least, slot.shape))


def _limits(rng: Generator, slot: Slot) -> Array:
    limits = dtypes.info(slot.dtype if slot.dtype in dtypes.INTEGERS else dtypes.INT32)
    return _among(rng, slot, [int(limits.max), int(limits.min), int(limits.max) - 1, int(limits.min) + 1])


def _across(rng: Generator, slot: Slot, low: float, high: float) -> Array:
    """Evenly over a part of the dtype's range, whose ends are 0 and 1."""
    limits = dtypes.info(slot.dtype if slot.dtype in dtypes.INTEGERS and slot.dtype.itemsize < 8 else dtypes.INT32)
    first, last = (round(limits.min + share * (int(limits.max) - int(limits.min))) for share in (low, high))
    return _whole(rng, slot, first, last)


def _any_of(rng: Generator, slot: Slot, patterns: Sequence[Pattern]) -> Array:
    return patterns[int(rng.integers(len(patterns)))](rng, slot)


_small = partial(_whole, low=-9, high=9)
_positive = partial(_whole, low=1, high=6)
_bits = partial(_whole, low=0, high=1)
_zeros = partial(_whole, low=0, high=0)
_ones = partial(_whole, low=1, high=1)
_ties = partial(_whole, low=-2, high=2)
_edges = partial(_among, numbers=_INTEGER_EDGES)

ORDINARY = Probe("ordinary values", _normal, _mask, generic=True)
# Where the original rejects a probe's integers, these take their place in turn.
TAME_INTEGERS: tuple[Pattern, ...] = (_positive, _bits, _ones, _zeros)

_FIRST = (
    Probe("thresholds and their neighbours", partial(_at_points, share=0.5), partial(_at_points, share=0.5)),
    Probe("rows of very different magnitudes", _rows, _small),
    Probe("values near 100", partial(_normal, scale=100), partial(_whole, low=-300, high=300), generic=True),
    Probe("values near 0.001", partial(_normal, scale=1e-3), _ones, generic=True),
    Probe("small whole numbers, with ties", _ties, _ties),
    Probe("values up to 1e5, and integers at the edges of dtypes", partial(_normal, scale=5e4), _edges, extreme=True),
    Probe("values between 0 and 1", partial(_uniform, low=0, high=1), _positive, generic=True),
    Probe("all zeros", _zeros, _zeros, extreme=True),
    Probe(
        "values near 1e-6, and huge integers",
        partial(_normal, scale=1e-6),
        partial(_huge, least=8, most=63),
        extreme=True,
    ),
    Probe("values close to 100", partial(_normal, offset=100), partial(_whole, low=0, high=1000), generic=True),
    Probe("values close to -1000", partial(_normal, offset=-1000), partial(_whole, low=-1000, high=-1), generic=True),
    Probe("values near 10", partial(_normal, scale=10), _mask, generic=True),
)
ONE_SIGN = (
    Probe("negative values", partial(_uniform, low=-4, high=0), partial(_whole, low=-9, high=-1)),
    Probe("values between 1 and 4", partial(_uniform, low=1, high=4), _bits),
)
_FURTHER = (
    ONE_SIGN[0],
    Probe("positive values of many magnitudes", partial(_spread, low=-4, high=4, signs=[1]), _positive),
    ONE_SIGN[1],
    Probe("values close to -50,000", partial(_normal, scale=100, offset=-5e4), _mask),
    Probe("values close to 50,000", partial(_normal, scale=100, offset=5e4), _mask),
    Probe("all ones", _ones, _ones),
    Probe("halves", lambda rng, slot: _small(rng, slot) / 2, partial(_huge, least=20, most=31)),
    Probe("values of many magnitudes", partial(_spread, low=-6, high=5), partial(_huge, least=52, most=63)),
    Probe("values near 0.1", partial(_normal, scale=0.1), partial(_huge, least=6, most=17), generic=True),
    Probe("values near 1000", partial(_normal, scale=1e3), partial(_huge, least=28, most=40), generic=True),
    Probe("values near 3", partial(_normal, scale=3), _small, generic=True),
    Probe("values near 1e-10", partial(_normal, scale=1e-10), _edges),
    Probe("values near 1e9", partial(_normal, scale=1e9), _edges),
    Probe("values near 30, and the largest and smallest integers", partial(_normal, scale=30), _limits),
    Probe("the thresholds themselves", partial(_at_points, exactly=True), partial(_at_points, exactly=True)),
    Probe(
        "values close to 5, and integers near their largest",
        partial(_normal, offset=5),
        partial(_across, low=0.95, high=1),
    ),
    Probe(
        "values close to -5, and integers near their least",
        partial(_normal, offset=-5),
        partial(_across, low=0, high=0.05),
    ),
    Probe("equal values, and the largest integers", partial(_among, numbers=[0.7]), partial(_across, low=1, high=1)),
    Probe(
        "equal negative values, and the least integers",
        partial(_among, numbers=[-300.3]),
        partial(_across, low=0, high=0),
    ),
    Probe("mostly zeros", partial(_sprinkled, numbers=[0], share=0.8), _bits),
    Probe("equal inputs", _normal, _small, same_for_all=True),
    Probe("rising values", partial(_ramp, sign=1), partial(_ramp, sign=1)),
    Probe("falling values", partial(_ramp, sign=-1), partial(_ramp, sign=-1)),
)
SPECIAL = tuple(
    Probe(f"{label} among ordinary values", partial(_sprinkled, numbers=numbers, share=share), _small, special=True)
    for label, numbers, share in (
        ("NaN, infinities and signed zeros", [np.nan, np.inf, -np.inf, -0.0, 0.0], 0.3),
        ("negative zeros", [-0.0, 0.0], 0.6),
        ("one NaN", [np.nan], 0),
        ("one infinity", [np.inf], 0),
        ("one minus infinity", [-np.inf], 0),
        ("infinities and zeros", [-np.inf, np.inf, 0.0], 0.6),
        ("nothing but negative zeros", [-0.0], 1),
        ("nothing but minus infinity", [-np.inf], 1),
    )
)


def aimed_probes(slots: Sequence[Slot]) -> Iterator[Probe]:
    """Every probe but the ordinary and the special ones."""
    yield from _FIRST
    for height in (8, -8):
        yield _spike_probe(0, height, diagonal=True)
    yield from _FURTHER
    for number in range(min(max((len(slot.points) for slot in slots), default=0), 16)):
        for exactly in (True, False):
            pattern = partial(_at_point, number=number, exactly=exactly)
            yield Probe(f"values {'at' if exactly else 'beside'} threshold {number + 1}", pattern, pattern)
    for turn in range(min(max((math.prod(slot.shape) for slot in slots), default=0), 6)):
        for height in (8, -8):
            yield _spike_probe(turn, height, diagonal=False)
    # A diagonal covers `reach` places of the longest axis, so moving it on by that much covers them all.
    widest = max((slot.shape for slot in slots), key=lambda shape: max(shape, default=0), default=())
    reach = max(sum(widest) - max(widest, default=0) - len(widest) + 2, 1)
    for turn in range(reach, max(widest, default=0), reach)[:24]:
        yield _spike_probe(turn, 8 if turn // reach % 2 else -8, diagonal=True)
    # A draw of a few numbers sees little, so tiny inputs get more draws.
    for turn in range(1, min(16 // max((math.prod(slot.shape) or 1 for slot in slots), default=16), 4)):
        yield from (_redrawn(probe, turn) for probe in _FIRST + _FURTHER)
    if len(slots) > 1:
        floats, integers = ([getattr(each, kind) for each in _FIRST + _FURTHER] for kind in ("floats", "integers"))
        for turn in range(16):
            label = f"another kind of value in each input, draw {turn + 1}"
            yield Probe(
                label, partial(_any_of, patterns=[*floats, *[_normal] * 8]), partial(_any_of, patterns=integers)
            )


def repeated_draws(count: int) -> Iterator[Probe]:
    """For what rounds: a wrong tie may show in one element of a hundred, whatever its magnitude."""
    for turn in range(count):
        floats = partial(_eighths, most=4 ** (1 + turn % 4))
        yield Probe(
            f"eighths, and integers of the whole range, draw {turn + 1}", floats, partial(_across, low=0, high=1)
        )


def _eighths(rng: Generator, slot: Slot, most: int) -> Array:
    return _whole(rng, slot, -most, most) / 8


def _redrawn(probe: Probe, turn: int) -> Probe:
    label = f"{probe.label}, draw {turn + 1}"
    return replace(probe, label=label, floats=partial(probe.floats), integers=partial(probe.integers))


def _spike_probe(turn: int, height: int, diagonal: bool) -> Probe:
    pattern = partial(_spike, turn=turn, height=height, diagonal=diagonal)
    where = "in each row" if diagonal else "in all"
    return Probe(f"one {'largest' if height > 0 else 'smallest'} value {where}, place {turn + 1}", pattern, pattern)
