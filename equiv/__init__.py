"""Decides whether two graphs compute the same, and reduces a pair that does not."""

from npulab.equiv.checker import AccuracyWarning, check
from npulab.equiv.verdict import Difference, Location, Verdict

__all__ = ["AccuracyWarning", "Difference", "Location", "Verdict", "check"]
