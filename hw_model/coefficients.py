"""The effects that a data sheet does not give. `npulab calibrate` fits them, each within its stated range."""

from dataclasses import dataclass, field
from typing import Any


def _effect(unit: str, prior: float, low: float, high: float) -> Any:
    return field(default=prior, metadata={"unit": unit, "low": low, "high": high})


@dataclass(frozen=True)
class Coefficients:
    """No efficiency can pass 1 and no overhead can fall below 0, so no fit beats the roofline."""

    cube_launch_us: float = _effect("cube", 3.0, 0.5, 20)
    cube_efficiency: float = _effect("cube", 0.95, 0.3, 1)
    cube_gm_efficiency: float = _effect("cube", 0.75, 0.2, 1)
    vector_launch_us: float = _effect("vector", 1.5, 0.5, 10)
    vector_gm_efficiency: float = _effect("vector", 0.8, 0.2, 1)
