"""The effects that a data sheet does not give. Each template names its own, and `calibrate` fits them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Effect(NamedTuple):
    """A coefficient's value on a chip that was not fitted, and the range that a fit must stay in.

    No efficiency can pass 1 and no overhead can fall below 0, so no fit beats the roofline.
    """

    prior: float
    low: float
    high: float


# Filled as templates are registered.
EFFECTS: dict[str, Effect] = {}


class Coefficients(Mapping[str, float]):
    """A chip's value for every effect, by key or as an attribute. One that was not given has its prior."""

    def __init__(self, **given: float) -> None:
        vars(self).update({name: value for name, value in given.items() if value != EFFECTS[name].prior})

    def __getattr__(self, name: str) -> float:
        if name not in EFFECTS:
            raise AttributeError(name)
        return EFFECTS[name].prior

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"coefficients are frozen; use load_chip(chip, {name}=...)")

    def __getitem__(self, name: str) -> float:
        return float(vars(self).get(name, EFFECTS[name].prior))

    def __iter__(self) -> Iterator[str]:
        return iter(EFFECTS)

    def __len__(self) -> int:
        return len(EFFECTS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Coefficients) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).values()))

    def __or__(self, changes: Mapping[str, float]) -> Coefficients:
        return Coefficients(**{**vars(self), **changes})

    def __repr__(self) -> str:
        return f"Coefficients({', '.join(f'{name}={value}' for name, value in self.items())})"
