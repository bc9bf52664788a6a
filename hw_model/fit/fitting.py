"""Fits a chip's coefficients to measured kernels."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import EFFECTS, Coefficients
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.search import UNITS, search, select
from npulab.hw_model.templates.work import Matmul, Work
from npulab.ir import Array

FOLDS = 5
_ROUNDS = 3
_KEPT = 8  # tilings that each round adds for each kernel
# For each unit: the error in log time beyond which a kernel counts as an outlier, and the pull towards the priors.
_NOISE = {"cube": 0.06, "vector": 0.15}
_PULL = {"cube": 0.05, "vector": 0.1}


@dataclass(frozen=True)
class Sample:
    kind: str
    work: Work
    warm: tuple[float, ...]
    duration_us: float

    @property
    def unit(self) -> str:
        return "cube" if isinstance(self.work, Matmul) else "vector"

    @property
    def group(self) -> tuple[int, ...]:
        """Kernels of one group are held out together: matmuls by their weight's shape, and others by their own."""
        return (self.work.n, self.work.k) if isinstance(self.work, Matmul) else self.work.shape


def predict(sample: Sample, chip: Chip) -> float:
    return float(search(sample.work, chip, sample.warm).times["latency"].min())


def fit(samples: Sequence[Sample], prior: Chip, refine: bool) -> tuple[Chip, list[float]]:
    """The chip fitted to samples of one unit, and each sample's latency under a fit that never saw its group.

    The best tiling moves with the coefficients, so searching and fitting take turns. The fit starts from neutral
    coefficients, or with `refine` from the chip's. One that no sample bears on keeps the chip's value either way.
    """
    unit, timing = samples[0].unit, UNITS[type(samples[0].work)][1]
    names = [name for name, effect in EFFECTS.items() if effect["unit"] == unit]
    measured = np.log([sample.duration_us for sample in samples])
    origin = np.log([getattr(prior.coefficients if refine else Coefficients(), name) for name in names])
    low, high = (np.log([EFFECTS[name][end] for name in names]) for end in ("low", "high"))

    def chip_at(point: Array) -> Chip:
        return replace(prior, coefficients=replace(prior.coefficients, **dict(zip(names, np.exp(point).tolist()))))

    def solve(pool: Columns, rows: Array, start: Array) -> Array:
        from scipy.optimize import least_squares  # slow to import, and no cost query needs it

        chosen, noise = select(pool, rows), _NOISE[unit]

        def residuals(point: Array) -> Array:
            error = np.log(timing.times(chosen, chip_at(point))["latency"].min(axis=1)) - measured[rows]
            softened = error * np.sqrt(2 / (1 + np.sqrt(1 + (error / noise) ** 2)))  # grows as a root far out
            return np.concatenate([softened, _PULL[unit] * (point - origin)])

        inside = np.clip(start, low + 1e-6, high - 1e-6)
        return np.array(least_squares(residuals, inside, bounds=(low, high), ftol=1e-4, max_nfev=40).x)

    everything, point = np.arange(len(samples)), origin
    pool: Columns = {}
    for _ in range(_ROUNDS):
        fresh = _good_tilings(samples, chip_at(point))
        pool = {name: np.hstack([pool[name], column]) for name, column in fresh.items()} if pool else fresh
        point = solve(pool, everything, point)

    held_out = [np.nan] * len(samples)
    folds = _folds(samples)
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)
        chip = chip_at(solve(pool, others, origin)) if len(others) else chip_at(origin)
        for row in np.flatnonzero(folds == fold).tolist():
            held_out[row] = predict(samples[row], chip)
    moved = np.abs(point - origin) > 1e-5
    rounded = {name: float(f"{value:.4g}") for name, value, did in zip(names, np.exp(point), moved) if did}
    return replace(prior, coefficients=replace(prior.coefficients, **rounded)), held_out


def _good_tilings(samples: Sequence[Sample], chip: Chip) -> Columns:
    """For each sample a row of the counts of its best tilings, no two with the same number of tiles."""
    rows = []
    for sample in samples:
        found = search(sample.work, chip, sample.warm)
        order = np.argsort(found.times["latency"], kind="stable")
        firsts = np.sort(np.unique(found.tilings["tiles"][order], return_index=True)[1])
        rows.append(select(found.counts, np.resize(order[firsts[:_KEPT]], _KEPT)))
    return {name: np.array([np.broadcast_to(row[name], _KEPT) for row in rows], float) for name in rows[0]}


def _folds(samples: Sequence[Sample]) -> Array:
    groups = sorted({sample.group for sample in samples}, key=lambda group: (zlib.crc32(repr(group).encode()), group))
    numbers = {group: number % FOLDS for number, group in enumerate(groups)}
    return np.array([numbers[sample.group] for sample in samples])
