"""The range in which the measured time of a run of kernels should fall, four times in five."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import KernelCost
from npulab.hw_model.templates.trust import NEAR, WHOLE_MODEL, Trust, main_dtype, spread_of, tensor_bytes


class Priced(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def cost(self) -> KernelCost: ...
    @property
    def trust(self) -> Trust: ...
    @property
    def runs(self) -> int: ...


def interval_us(chip: Chip, kernels: Sequence[Priced]) -> tuple[float, float]:
    """Kernels of one kind are taken to err together, and different kinds independently.

    Where whole models were measured on the chip, a graph that is like them gets their error.
    """
    errors: dict[str, float] = defaultdict(float)
    total = 0.0
    for kernel in kernels:
        total += (time := kernel.cost.latency_us * kernel.runs)
        errors[kernel.kind] += time * kernel.trust.error
    if not total:
        return 0.0, 0.0
    error = _model_error(chip, kernels) or math.hypot(*errors.values()) / total
    return total * math.exp(-error), total * math.exp(error)


def _model_error(chip: Chip, kernels: Sequence[Priced]) -> float | None:
    entry = next((entry for entry in chip.accuracy if entry.kind == WHOLE_MODEL), None)
    if entry is None or chip.fitted_on != chip.name or any(kernel.trust.level == "guessed" for kernel in kernels):
        return None
    longest = max(kernels, key=lambda kernel: kernel.cost.latency_us * kernel.runs)
    is_large = sum(tensor_bytes(kernel.cost.work) * kernel.runs for kernel in kernels) >= entry.least_bytes / NEAR
    is_mixed = len({kernel.kind for kernel in kernels}) > 2
    return spread_of(entry) if is_large and is_mixed and main_dtype(longest.cost.work) in entry.dtypes else None
