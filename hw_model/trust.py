"""How far an estimate can be trusted, by chip, kind of kernel and dtype."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from npulab.hw_model.chip import Chip
from npulab.hw_model.work import Matmul, Work
from npulab.ir.dtypes import CODES

_NEAR = 0.8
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


@lru_cache(maxsize=4096)
def trust(chip: Chip, kind: str, dtype: str, latency_us: float, caveat: str = "") -> Trust:
    if caveat:
        return Trust("guessed", caveat)
    if not chip.fitted_on:
        return Trust("guessed", f"{chip.name} has not been calibrated")
    same_kind = [entry for entry in chip.accuracy if entry.kind == kind]
    entry = next((entry for entry in same_kind if dtype in entry.dtypes), None)
    if not same_kind:
        return Trust("extrapolated", f"no {kind} kernel was measured on {chip.fitted_on}")
    if entry is None:
        dtypes = ", ".join(name for entry in same_kind for name in entry.dtypes)
        return Trust("extrapolated", f"measured on {chip.fitted_on} only in {dtypes}")
    if chip.fitted_on != chip.name:
        return Trust("extrapolated", f"the coefficients were fitted on {chip.fitted_on}")
    if latency_us < _NEAR * entry.shortest_us:
        return Trust("extrapolated", f"no {kind} kernel under {entry.shortest_us:.0f} us was measured")
    reason = f"median error {entry.median:.0f}%, 90th percentile {entry.p90:.0f}%, on {entry.rows} kernels"
    return Trust("measured", reason, entry.median, entry.p90)
