"""The reference's values on one sample, and those values as the candidate's nodes take them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.flattening import Flattened
from npulab.equiv.layers.masks import mask_carriers
from npulab.equiv.layers.recompute import LazyArrays, stream
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


class Reference(LazyArrays):
    """One run, in running order. `spill` is a file for the values that memory should not hold."""

    def __init__(self, flattened: Flattened, feeds: Mapping[str, Array], spill: IO[bytes]) -> None:
        self.flattened, self.graph, self._spill = flattened, flattened.graph, spill
        self.masks = mask_carriers(self.graph, feeds, dtypes.FLOAT16)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._held: dict[str, Array] = {}
        self._offsets: dict[str, int] = {}
        room = tuning.BYTES_IN_MEMORY
        for name, array in stream(self.graph, feeds, self.graph.values.keys() - flattened.fixed):
            self.shapes[name] = array.shape
            if array.nbytes <= room:
                self._held[name], room = array, room - array.nbytes
            else:
                self._offsets[name] = spill.tell()
                spill.write(array.tobytes())

    def __getitem__(self, name: str) -> Array:
        if name in self._held:
            return self._held[name]
        array = np.empty(self.shapes[name], self.graph.values[name].dtype)
        self._spill.seek(self._offsets[name])
        self._spill.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return array


class Match(NamedTuple):
    """The reference's value; and where the layouts differ, the order in which it has the candidate's axes."""

    name: str
    axes: tuple[int, ...] | None = None

    def array(self, reference: Reference, shape: tuple[int, ...]) -> Array | None:
        """The reference's numbers in the candidate's shape, if they fit it."""
        array = reference[self.name]
        if self.axes is not None:
            array = array.transpose(np.argsort(self.axes))
            return array if array.shape == shape else None
        return array.reshape(shape) if array.size == np.prod(shape) else None


class Handed(Mapping[str, Array]):
    """The candidate's inputs, and for each matched value the reference's numbers in the candidate's shape and dtype."""

    def __init__(self, reference: Reference, feeds: Mapping[str, Array]) -> None:
        self.reference, self.feeds = reference, feeds
        self._forms: dict[str, tuple[Match, tuple[int, ...], DType, float | None]] = {}

    def hand(self, name: str, match: Match, own: Array, has_mask: bool) -> None:
        """`own` is what the candidate made of it. Its masks stay its own, since its dtype may not hold the others."""
        masked = own[own <= tuning.MASKED] if has_mask else own.reshape(-1)[:0]
        self._forms[name] = match, own.shape, own.dtype, float(masked.min()) if masked.size else None

    def without(self, names: set[str]) -> Handed:
        rest = Handed(self.reference, self.feeds)
        rest._forms = {name: form for name, form in self._forms.items() if name not in names}
        return rest

    def __getitem__(self, name: str) -> Array:
        if name in self.feeds:
            return self.feeds[name]
        match, shape, dtype, mask = self._forms[name]
        array = match.array(self.reference, shape)
        assert array is not None
        if mask is not None:
            array = np.where(array <= tuning.MASKED, np.maximum(array, mask), array)
        return np.asarray(array, dtype, order="C")

    def __contains__(self, name: object) -> bool:
        return name in self._forms or name in self.feeds

    def __iter__(self) -> Iterator[str]:
        return iter((*self.feeds, *self._forms))

    def __len__(self) -> int:
        return len(self.feeds) + len(self._forms)
