"""How far an estimate can be trusted, by chip, kind of kernel and dtype."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.work import Matmul, Work
from npulab.ir.core.dtypes import CODES
from npulab.support.text import spell_bytes

_NEAR = 1.25  # a kernel within this factor of the measured sizes counts as one of them
_NAMES = {dtype: dtype.name for dtype in CODES}  # NumPy is slow to spell them


@dataclass(frozen=True)
class Trust:
    level: str  # "measured", "extrapolated" or "guessed"
    reason: str
    # The cross-validated absolute error in percent, where such kernels were measured on this chip.
    median_error: float | None = None
    p90_error: float | None = None

    def __str__(self) -> str:
        return f"{self.level}: {self.reason}"


def main_dtype(work: Work) -> str:
    return _NAMES[(work if isinstance(work, Matmul) else (*work.reads, *work.writes)[0]).dtype]


def tensor_bytes(work: Work) -> int:
    return round(sum(work.read_bytes) + work.written_bytes)


def is_batched(work: Work) -> bool:
    return isinstance(work, Matmul) and work.batch > 1


@lru_cache(maxsize=4096)
def trust(chip: Chip, kind: str, work: Work, caveat: str = "", is_tiled_by_hand: bool = False) -> Trust:
    """Sizes are compared, not times: an overhead that was fitted on large kernels makes a tiny one look long."""
    if caveat:
        return Trust("guessed", caveat)
    if not chip.fitted_on:
        return Trust("guessed", f"{chip.name} has not been calibrated")
    same_kind = [entry for entry in chip.accuracy if entry.kind == kind]
    entry = next((entry for entry in same_kind if main_dtype(work) in entry.dtypes), None)
    if not same_kind:
        return Trust("extrapolated", f"no {kind} kernel was measured on {chip.fitted_on}")
    if entry is None:
        dtypes = ", ".join(name for entry in same_kind for name in entry.dtypes)
        return Trust("extrapolated", f"measured on {chip.fitted_on} only in {dtypes}")
    if chip.fitted_on != chip.name:
        return Trust("extrapolated", f"the coefficients were fitted on {chip.fitted_on}")
    if tensor_bytes(work) < entry.least_bytes / _NEAR:
        return Trust("extrapolated", f"no {kind} kernel under {spell_bytes(entry.least_bytes)} was measured")
    if tensor_bytes(work) > entry.most_bytes * _NEAR:
        return Trust("extrapolated", f"no {kind} kernel over {spell_bytes(entry.most_bytes)} was measured")
    if is_batched(work) and not entry.batched:
        return Trust("extrapolated", f"too few {kind} kernels with a batch were measured")
    if is_tiled_by_hand:
        return Trust("extrapolated", "only the tilings that the vendor's kernels choose were measured")
    reason = f"median error {entry.median:.0f}%, 90th percentile {entry.p90:.0f}%, on {entry.rows} kernels"
    return Trust("measured", reason, entry.median, entry.p90)
