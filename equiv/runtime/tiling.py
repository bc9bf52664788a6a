"""Sizes that show how a runtime tiles. Nothing in the graph hints at its tile sizes, so all usual ones are passed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ONE_SIGN, ORDINARY
from npulab.equiv.inputs.sizes import Sizes, distinct, spell_sizes
from npulab.equiv.inputs.task import Task


def across_tiles(task: Task) -> list[Recipe]:
    """Each symbol alone, and then all together for the corner tile; the cheapest first."""
    pool = task.pool
    names = [name for name in pool.small.case.sizes if not name.startswith("rank of ")]
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    rng = np.random.default_rng(task.settings.seed)
    seconds = float(np.clip(tuning.RUNS_FOR_TILES * pool.work(pool.small.case.sizes), *tuning.FOR_TILES))
    choices = (sizes for group in groups for sizes in _growing(task, group, seconds / len(groups), rng))
    recipes = []
    for sizes in sorted(distinct(map(pool.clamped, choices)), key=lambda each: (pool.work(each), spell_sizes(each))):
        # Zeros in a tile's padding do no harm to a maximum, or a minimum, unless all values have one sign.
        most = (
            tuning.HEAVY_RUN if any(map(_has_most_padding, sizes.values())) else tuning.RUNS_A_TRIAL * tuning.CHEAP_RUN
        )
        probes = ONE_SIGN if pool.work.trial(sizes) <= most else ()
        recipes += [Recipe(probe, sizes) for probe in (ORDINARY, *probes)]
    return recipes


def _has_most_padding(size: int) -> bool:
    return size > tuning.LEAST_TILE and (size - 1).bit_count() == 1


def _growing(task: Task, names: Sequence[str], seconds: float, rng: np.random.Generator) -> Iterator[Sizes]:
    """A random size in each octave. Then the last power of two and its neighbours, which leave a tail of none, of
    one, and of all but one in every smaller tile."""
    pool, base, ends = task.pool, task.pool.small.case.sizes, tuning.LEAST_TILE
    cost = pool.work if task.is_dear(task.whole) else pool.work.trial  # a dear graph is only screened

    def around(power: int) -> list[Sizes]:
        return [{**base, **dict.fromkeys(names, power + step)} for step in (-1, 0, 1)]

    most = max(pool.limits.get(name, (0, tuning.LARGEST_COUNT + 1))[1] for name in names)
    while 2 * ends < most and 4 * cost(pool.clamped(around(2 * ends)[1])) <= seconds:
        yield {**base, **{name: int(rng.integers(ends + 2, 2 * ends - 1)) for name in names}}
        ends *= 2
    yield from around(ends)
