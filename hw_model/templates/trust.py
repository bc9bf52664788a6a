"""How far an estimate can be trusted, by chip, kind of kernel and dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from npulab.hw_model.target.chip import Accuracy, Chip
from npulab.hw_model.templates.template import template_of
from npulab.hw_model.templates.work import Work
from npulab.ir.core.dtypes import CODES, FLOAT64
from npulab.support.text import spell_bytes

WHOLE_MODEL = "model"  # the kind of an error that was measured on whole models
_GUESS_ERROR = 1.0
NEAR = 1.25  # a kernel within this factor of the measured sizes counts as one of them
_NAMES = {dtype: dtype.name for dtype in CODES}  # NumPy is slow to spell them


@dataclass(frozen=True)
class Trust:
    level: str  # "measured", "extrapolated" or "guessed"
    reason: str
    # The cross-validated absolute error in percent, where such kernels were measured on this chip.
    median_error: float | None = None
    p90_error: float | None = None
    # The error in log time that four in five such kernels stay within.
    error: float = _GUESS_ERROR

    def __str__(self) -> str:
        return f"{self.level}: {self.reason}"


def main_dtype(work: Work) -> str:
    return _NAMES[work.dtype]


def tensor_bytes(work: Work) -> int:
    return round(sum(work.read_bytes) + work.written_bytes)


def is_batched(work: Work) -> bool:
    return template_of(work).is_batched(work)


@lru_cache(maxsize=4096)
def trust(chip: Chip, kind: str, work: Work, caveat: str = "", is_tiled_by_hand: bool = False) -> Trust:
    """Sizes are compared, not times: an overhead that was fitted on large kernels makes a tiny one look long."""
    if caveat:
        return Trust("guessed", caveat)
    if not chip.fitted_on:
        return Trust("guessed", f"{chip.name} has not been calibrated")
    same_kind = [entry for entry in chip.accuracy if entry.kind == kind]
    alike = [entry for entry in same_kind if main_dtype(work) in entry.dtypes]
    if work.dtype == FLOAT64 and not alike:  # a vendor runs it on the AI CPU, so no other dtype's error carries over
        return Trust("guessed", "no cube or vector unit computes in float64")
    entry = min(alike, key=lambda entry: _distance(tensor_bytes(work), entry), default=None)
    if (reason := _beyond(chip, kind, work, same_kind, entry, is_tiled_by_hand)) or not entry:
        known = map(spread_of, [entry] if entry else same_kind)
        return Trust("extrapolated", reason, error=max(template_of(work).transfer_error, *known, 0))
    reason = f"median error {entry.median:.0f}%, 90th percentile {entry.p90:.0f}%, on {entry.rows} kernels"
    return Trust("measured", reason, entry.median, entry.p90, spread_of(entry))


def _distance(nbytes: int, entry: Accuracy) -> float:
    return max(entry.least_bytes / max(nbytes, 1), nbytes / max(entry.most_bytes, 1), 1)


def _beyond(
    chip: Chip, kind: str, work: Work, same_kind: list[Accuracy], entry: Accuracy | None, is_tiled_by_hand: bool
) -> str:
    """How the kernel lies outside what was measured, if it does."""
    if not same_kind and any(each.kind == WHOLE_MODEL for each in chip.accuracy):
        return f"on {chip.fitted_on}, {kind} kernels were timed only within whole models"
    if not same_kind:
        return f"no {kind} kernel was measured on {chip.fitted_on}"
    measured_on = same_kind[0].measured_on or chip.fitted_on
    if entry is None:
        dtypes = dict.fromkeys(name for each in same_kind for name in each.dtypes)
        return f"measured on {measured_on} only in {', '.join(dtypes)}"
    if measured_on != chip.name:
        return f"the coefficients were fitted on {measured_on}"
    if tensor_bytes(work) < entry.least_bytes / NEAR:
        return f"no {kind} kernel under {spell_bytes(entry.least_bytes)} was measured"
    if tensor_bytes(work) > entry.most_bytes * NEAR:
        return f"no {kind} kernel over {spell_bytes(entry.most_bytes)} was measured"
    if is_batched(work) and not entry.batched:
        return f"too few {kind} kernels with a batch were measured"
    return "only the tilings that the vendor's kernels choose were measured" if is_tiled_by_hand else ""


def spread_of(entry: Accuracy) -> float:
    """A file may give only the median and the 90th percentile, and the 80th lies between them."""
    return entry.spread or math.log1p((0.4 * entry.median + 0.6 * entry.p90) / 100)
