"""Says which elements of someone else's tensor are wrong."""

from __future__ import annotations

import numpy as np

from npulab.equiv.layers.measures import flat
from npulab.equiv.layers.rows import counted
from npulab.equiv.verdict import Difference
from npulab.ir import Array


def worst_element(
    kind: str, name: str, expected: Array, array: Array, places: Array, bands: Array | None = None
) -> Difference:
    """Of the wrong elements at these flat places, the one furthest outside its band, and the box that holds all."""
    ours, theirs = flat(expected)[places], flat(array)[places]
    gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    worst = int((gaps / bands if bands is not None and bands.all() else gaps).argmax())
    index = tuple(map(int, np.unravel_index(places[worst], array.shape)))
    detail = f"{places.size:,} of {counted(array.size, 'element')} wrong"
    if 1 < places.size < array.size:
        spans = [(int(axis.min()), int(axis.max()) + 1) for axis in np.unravel_index(places, array.shape)]
        box = [":" if end - start == size else f"{start}:{end}" for (start, end), size in zip(spans, array.shape)]
        detail += f", all in [{', '.join(box)}]" if set(box) != {":"} else ""
    kind = "overflow" if np.isinf(theirs[worst]) and np.isfinite(ours[worst]) else kind
    band = None if bands is None else float(bands[worst]) or None
    return Difference(kind, detail, name, index, expected[index].item(), array[index].item(), band)


def spell_wrong(difference: Difference) -> str:
    if difference.index is None:
        return str(difference)
    given, expected = (f"{x:.9g}" if isinstance(x, float) else str(x) for x in (difference.after, difference.before))
    band = f" (noise band {difference.band:.2g})" if difference.band else ""
    element = f"{difference.name}{list(difference.index) or ''}"
    return f"{element} is {given} and should be {expected}{band}; {difference.detail}"
