"""How fast each pair of features turns with a token's position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.frontends.config.keys import Keys, spell
from npulab.ir import Array
from npulab.support.errors import InputError

_USUAL_THETA = 10_000.0
_OUTSIDE_TOO = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Rope:
    theta: float
    factor: float = 1.0  # by which the pairs are slowed
    # Llama 3 slows only the pairs that turn under the first number of times in the trained context, and in part those
    # that turn under the second.
    turns: tuple[float, float] | None = None
    context: int = 0

    def frequencies(self, head_dim: int) -> Array:
        """In radians a token."""
        plain = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        kept = np.interp(plain * self.context / math.tau, self.turns, (0, 1)) if self.turns else 0
        return np.asarray(plain * (kept + (1 - kept) / self.factor), np.float32)


def read_rope(config: Keys, longest: int, refused: list[str]) -> Rope:
    """Old files have `rope_theta` and `rope_scaling`, and new ones `rope_parameters`."""
    outside = {key: config.get(key) for key in _OUTSIDE_TOO}
    merged: dict[str, Any] = {}
    for place in outside, config.nested("rope_scaling"), config.nested("rope_parameters"):
        for key, item in place.items():
            if item is not None and merged.setdefault(key, item) is not item and merged[key] != item:
                raise InputError(f"{config.source} gives {key} twice, as {spell(merged[key])} and as {spell(item)}")
    keys = Keys(merged, config.source)
    kind, theta = keys.text("rope_type", "type", default="default"), keys.positive("rope_theta", _USUAL_THETA)
    context = keys.count("original_max_position_embeddings", default=longest)
    if (part := keys.positive("partial_rotary_factor", 1)) != 1:
        refused.append(f"partial_rotary_factor {part}")
    if kind not in ("default", "linear", "llama3"):
        holder = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        refused.append(f"{holder} with rope_type {spell(kind)}")
        return Rope(theta)
    turns = (keys.positive("low_freq_factor"), keys.positive("high_freq_factor")) if kind == "llama3" else None
    if turns and turns[0] >= turns[1]:
        raise keys.wrong("high_freq_factor", "above low_freq_factor", turns[1])
    rope = Rope(theta, 1.0 if kind == "default" else keys.positive("factor"), turns, context)
    refused += [f"{key} with rope_type {spell(kind)}" for key in keys.unread]
    return rope
