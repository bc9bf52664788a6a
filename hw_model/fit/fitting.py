"""Fits a chip's coefficients to measured durations, each of one kernel or of several in turn."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.coefficients import EFFECTS
from npulab.hw_model.templates.kernel_cost import Columns
from npulab.hw_model.templates.search import price, search
from npulab.hw_model.templates.template import Template, select, template_of
from npulab.hw_model.templates.work import Work
from npulab.ir import Array

FOLDS = 5
_ROUNDS = 3
_KEPT = 8  # tilings that each round adds for each kernel
_PULL = 0.7  # towards the priors, in units of the template's noise
_STEP = 1e-5  # of a coefficient's logarithm, for the slopes


class Part(NamedTuple):
    kind: str
    work: Work
    warm: tuple[float, ...]
    runs: int = 1


@dataclass(frozen=True)
class Sample:
    parts: tuple[Part, ...]  # the main one first
    duration_us: float
    group: Hashable = None  # held out together; by default, as the template of its main part says
    fixed_us: float = 0.0  # of kernels that no template prices

    @property
    def template(self) -> Template[Any, Any]:
        return template_of(self.parts[0].work)

    @property
    def group_name(self) -> str:
        return str(self.group or self.template.group(self.parts[0].work))


def predict(sample: Sample, chip: Chip) -> float:
    return sample.fixed_us + sum(price(work, chip, warm=warm).latency_us * runs for _, work, warm, runs in sample.parts)


def fit(samples: Sequence[Sample], prior: Chip, refine: bool) -> tuple[Chip, list[float]]:
    """The fitted chip, and each sample's latency under a fit that never saw its group.

    The best tiling moves with the coefficients, so searching and fitting take turns. The fit starts from neutral
    coefficients, or with `refine` from the chip's. One that no sample bears on keeps the chip's value either way.
    """
    problem, everything = _Problem(samples, prior, refine), np.arange(len(samples))
    point = problem.origin
    for _ in range(_ROUNDS):
        problem.add_tilings(point)
        point = problem.solve(everything, point)

    held_out = [np.nan] * len(samples)
    folds = _folds(samples)
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)
        chip = problem.chip_at(problem.solve(others, problem.origin) if len(others) else problem.origin)
        for row in np.flatnonzero(folds == fold).tolist():
            held_out[row] = predict(samples[row], chip)
    moved = np.abs(point - problem.origin) > 1e-5
    rounded = {name: float(f"{value:.4g}") for name, value, did in zip(problem.names, np.exp(point), moved) if did}
    return replace(prior, coefficients=prior.coefficients | rounded), held_out


class _Problem:
    """A point holds the logarithms of the coefficients of every template that the samples use."""

    def __init__(self, samples: Sequence[Sample], prior: Chip, refine: bool) -> None:
        from scipy.sparse import csr_array  # slow to import, and no cost query needs it

        # For each template its distinct kernels, and how often each sample runs each of them.
        self.kernels: dict[Template[Any, Any], dict[tuple[Work, tuple[float, ...]], int]] = defaultdict(dict)
        entries = defaultdict(list)
        for row, sample in enumerate(samples):
            for _, work, warm, runs in sample.parts:
                known = self.kernels[template_of(work)]
                entries[template_of(work)].append((runs, row, known.setdefault((work, warm), len(known))))
        self.runs = {}
        for template, found in entries.items():
            counts, rows, columns = zip(*found)
            self.runs[template] = csr_array((counts, (rows, columns)), (len(samples), len(self.kernels[template])))
        self.pools: dict[Template[Any, Any], Columns] = {}
        self.prior = prior
        self.names = [name for template in self.kernels for name in template.coefficients]
        self.pull = np.array([_PULL * template.noise for template in self.kernels for _ in template.coefficients])
        self.origin = np.log([prior.coefficients[name] if refine else EFFECTS[name].prior for name in self.names])
        self.bounds = np.log([[EFFECTS[name].low, EFFECTS[name].high] for name in self.names]).reshape(-1, 2).T
        self.measured = np.log([sample.duration_us for sample in samples])
        self.fixed = np.array([sample.fixed_us for sample in samples])
        self.noise = np.array([sample.template.noise for sample in samples])

    def chip_at(self, point: Array) -> Chip:
        return replace(self.prior, coefficients=self.prior.coefficients | dict(zip(self.names, np.exp(point).tolist())))

    def add_tilings(self, point: Array) -> None:
        """For each kernel the counts of its best tilings, no two with the same number of tiles."""
        chip = self.chip_at(point)
        for template, kernels in self.kernels.items():
            rows = []
            for work, warm in kernels:
                found = search(work, chip, warm)
                order = np.argsort(found.times["latency"], kind="stable")
                firsts = np.sort(np.unique(found.tilings["tiles"][order], return_index=True)[1])
                rows.append(select(found.counts, np.resize(order[firsts[:_KEPT]], _KEPT)))
            pool = self.pools.setdefault(template, {})
            for name in rows[0]:
                fresh = np.array([np.broadcast_to(row[name], _KEPT) for row in rows], float)
                pool[name] = np.hstack([pool[name], fresh]) if name in pool else fresh

    def _errors(self, point: Array, pools: dict[Template[Any, Any], Columns]) -> Array:
        chip = self.chip_at(point)
        times = (self.runs[each] @ each.times(pool, chip)["latency"].min(axis=1) for each, pool in pools.items())
        error = np.log(self.fixed + sum(times)) - self.measured
        return np.array(error * np.sqrt(2 / (1 + np.sqrt(1 + (error / self.noise) ** 2))))  # grows as a root far out

    def _slopes(self, point: Array) -> Array:
        """A small step leaves each kernel's best tiling as it is, so only that one is priced."""
        chip, best = self.chip_at(point), {}
        for template, pool in self.pools.items():
            chosen = template.times(pool, chip)["latency"].argmin(axis=1, keepdims=True)
            best[template] = {name: np.take_along_axis(column, chosen, 1) for name, column in pool.items()}
        here = self._errors(point, best)
        return np.column_stack([(self._errors(point + s, best) - here) / _STEP for s in _STEP * np.eye(len(point))])

    def solve(self, rows: Array, start: Array) -> Array:
        from scipy.optimize import least_squares

        if not self.names:
            return start
        found = least_squares(
            lambda point: np.concatenate([self._errors(point, self.pools)[rows], self.pull * (point - self.origin)]),
            np.clip(start, self.bounds[0] + 1e-6, self.bounds[1] - 1e-6),
            lambda point: np.vstack([self._slopes(point)[rows], np.diag(self.pull)]),
            bounds=self.bounds,
            ftol=1e-4,
            max_nfev=40,
        )
        return np.array(found.x)


def _folds(samples: Sequence[Sample]) -> Array:
    """The groups of each template are dealt to the folds in turn, in an order that their names do not bias."""
    keys = [(each.template.name, each.group_name) for each in samples]
    groups = sorted(set(keys), key=lambda key: (key[0], zlib.crc32(key[1].encode()), key[1]))
    numbers = {group: number % FOLDS for number, group in enumerate(groups)}
    return np.array([numbers[key] for key in keys])
