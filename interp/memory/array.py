"""The byte array of memory mode. It starts as poison, and remembers who last wrote each byte."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from npulab.ir import Array, DType, Value
from npulab.ir.core import dtypes
from npulab.ir.core.limits import check_tensor_bytes

POISON = 0xFF  # NaN in the usual floats, and -1 in signed integers
_LINE = 64  # the host's copy keeps this alignment


class Span(NamedTuple):
    """The device's bytes from `start` up to `end`. Where nothing wrote them, `writer` is None."""

    start: int
    end: int
    writer: str | None = None
    time: int = 0

    def overlaps(self, other: Span) -> bool:
        return max(self.start, other.start) < min(self.end, other.end)

    def __str__(self) -> str:
        return f"bytes [{self.start}, {self.end})"


class ByteArray:
    """Addresses are the device's. An element may need more room here: a wide float does, and so does an int4.

    So every device byte gets the same number of host bytes, and whatever overlaps there overlaps here.
    """

    def __init__(self, used: Collection[Span], stored: Iterable[DType], wide: bool) -> None:
        size = max((span.end for span in used), default=0)
        self._held = {dtype: dtypes.widened(dtype) if wide else dtype for dtype in stored}
        self._scale = max((self._scale_for(dtype) for dtype in self._held), default=1)
        # Bytes that no value covers, such as the weights', are never read. Only the runs between them are held.
        runs: list[list[int]] = []
        for span in sorted(used):
            if runs and span.start <= runs[-1][1] + _LINE:
                runs[-1][1] = max(runs[-1][1], span.end)
            else:
                runs.append([span.start - span.start % _LINE, span.end])
        self._starts = [start for start, _ in runs]
        self._places = [0, *accumulate(end - start + -end % _LINE for start, end in runs)]
        check_tensor_bytes(self._places[-1] * self._scale, "the memory plan")
        self._bytes = np.full(self._places[-1] * self._scale, POISON, np.uint8)
        self._spans = [Span(0, size)]
        self.time = 0

    def _scale_for(self, dtype: DType) -> int:
        bits, needed = dtypes.BITS[dtype], 8 * self._held[dtype].itemsize
        return next(scale for scale in (1, 2, 4, 8) if scale * bits % 8 == 0 and scale * bits >= needed)

    def read(self, value: Value, offset: int) -> Array:
        array = dtypes.aligned_empty(value.type.static_shape, self._held[value.dtype])
        array[...] = self._window(value, offset)
        return array

    def write(self, value: Value, offset: int, array: Array) -> None:
        self._window(value, offset)[...] = array
        self.time += 1
        new = Span(offset, offset + value.type.nbytes, value.name, self.time)
        first, last = self._indices(new)
        head, tail = self._spans[first]._replace(end=new.start), self._spans[last - 1]._replace(start=new.end)
        self._spans[first:last] = [span for span in (head, new, tail) if span.start < span.end]

    def history(self, within: Span) -> Iterator[Span]:
        """Who last wrote each part of a span."""
        for span in self._spans[slice(*self._indices(within))]:
            yield span._replace(start=max(span.start, within.start), end=min(span.end, within.end))

    def _indices(self, span: Span) -> tuple[int, int]:
        first = bisect_right(self._spans, span.start, key=lambda each: each.end)
        return first, bisect_left(self._spans, span.end, key=lambda each: each.start)

    def _window(self, value: Value, offset: int) -> Array:
        stride = self._scale * dtypes.BITS[value.dtype] // 8
        run = bisect_right(self._starts, offset) - 1
        place = (self._places[run] + offset - self._starts[run]) * self._scale
        flat: Array = np.ndarray(value.type.size, self._held[value.dtype], self._bytes, place, (stride,))
        return flat.reshape(value.type.static_shape)
