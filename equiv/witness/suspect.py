"""A region that differs on some values of its leaves, which graph inputs may or may not be able to give it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from npulab.equiv import tuning
from npulab.equiv.align.regions import Region
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.numeric.judge import Finding


@dataclass(frozen=True, eq=False)
class Suspect:
    region: Region
    trial: Trial
    # False where the values lie outside all that the leaves were seen to take. It is then only a lead to follow.
    stands: bool = True

    @property
    def finding(self) -> Finding:
        assert self.trial.outcome.finding
        return self.trial.outcome.finding


def deepenings(region: Region) -> Iterator[Region]:
    for _ in range(tuning.DEEPENINGS):
        if all(term.step is None for term in region.read_for_values):
            return
        yield (region := region.deepened)


def stems_from_rounded_leaves(task: Task, region: Region, sample: Sample) -> bool:
    """Whether a difference goes once the leaves are computed wide too, as when a centred row's mean is not quite 0."""
    trials = (task.on(deeper.pair, sample) for deeper in deepenings(region))
    return any(trial and trial.outcome.compared and not trial.outcome.finding for trial in trials)
