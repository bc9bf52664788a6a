"""Decides whether two graphs compute the same."""

from dataclasses import dataclass

import numpy as np

from npulab.interp import run
from npulab.ir import Array, Graph, Shapes, dtypes, input_shapes


@dataclass(frozen=True)
class Verdict:
    status: str
    error: float
    counterexample: dict[str, Array] | None = None


def check(before: Graph, after: Graph, *, shapes: Shapes | None = None, seed: int = 0) -> Verdict:
    """Compare two wide runs on one random input."""
    rng, sizes = np.random.default_rng(seed), input_shapes(before, shapes, default=3)
    feeds = {
        v.name: np.asarray(
            rng.standard_normal(sizes[v.name]) if v.dtype in dtypes.FLOATS else rng.integers(0, 2, sizes[v.name])
        ).astype(v.dtype)
        for v in before.inputs
    }
    error = 0.0
    for a, b in zip(run(before, feeds, wide=True).values(), run(after, feeds, wide=True).values(), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype) or (np.isfinite(a) != np.isfinite(b)).any():
            return Verdict("different", np.inf, feeds)
        a, b = (x[np.isfinite(a)].astype(np.float64) for x in (a, b))
        error = max(error, np.abs(a - b).max(initial=0) / (np.abs(a).max(initial=0) or 1))
    return Verdict("different", error, feeds) if error > 1e-5 else Verdict("equivalent", error)
