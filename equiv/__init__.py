"""Decides whether two graphs compute the same, and reduces a pair that does not."""

from npulab.equiv.checker import AccuracyWarning, check
from npulab.equiv.layers.dumps.checking import check_dump
from npulab.equiv.verdict import Coverage, Difference, Location, Verdict

__all__ = ["AccuracyWarning", "Coverage", "Difference", "Location", "Verdict", "check", "check_dump"]
