"""The interface of the means that decide regions."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from npulab.equiv.align.regions import Region
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.task import Trial
from npulab.equiv.verdict import Location
from npulab.equiv.witness.suspect import Suspect

T = TypeVar("T")
# Work that gives out each trial as it is made, so that whoever reads them can stop it, and in the end a result.
Trying: TypeAlias = Generator[Trial, None, T]


@dataclass(frozen=True)
class Proved:
    """Equal for all inputs. Unless that is `exact`, it holds over the reals, and trials must look for overflow."""

    exact: bool


@dataclass(frozen=True)
class Doubtful:
    """A body differs on some inputs, and no way was found to give it those."""

    reason: str
    location: Location
    # False where trials of its holder make it likely that the body never gets them.
    stands: bool = True


Decision: TypeAlias = Proved | Suspect | Doubtful
# A region that a means leaves out is one of which it does not know.
Decisions: TypeAlias = dict[Region, Decision]
# A means takes all open regions at once, so that they can share graph inputs, and like ones an answer.
Means: TypeAlias = Callable[[Plan, Sequence[Region]], Trying[Decisions]]


def is_settled(decision: Decision | None) -> bool:
    return decision == Proved(exact=True) or (isinstance(decision, Suspect) and decision.stands)
