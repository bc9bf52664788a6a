"""The interface of the means that decide regions."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from npulab.equiv.align.regions import Region
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.task import Trial
from npulab.equiv.witness.suspect import Suspect

T = TypeVar("T")
# Work that gives out each trial as it is made, so that whoever reads them can stop it, and in the end a result.
Trying: TypeAlias = Generator[Trial, None, T]


@dataclass(frozen=True)
class Proved:
    """Equal for all inputs. Unless that is `exact`, it holds over the reals, and trials must look for overflow."""

    exact: bool


# A region that a means leaves out is one of which it does not know.
Decisions: TypeAlias = dict[Region, Proved | Suspect]
# A means takes all open regions at once, so that they can share graph inputs, and like ones an answer.
Means: TypeAlias = Callable[[Plan, Sequence[Region]], Trying[Decisions]]


def is_settled(decision: Proved | Suspect | None) -> bool:
    return decision is not None and (decision.exact if isinstance(decision, Proved) else decision.stands)
