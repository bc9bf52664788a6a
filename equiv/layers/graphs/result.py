"""What a diff says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from npulab.equiv.layers.rows import Layer, Layers, counted, spell_error, summary
from npulab.equiv.verdict import Location
from npulab.support.text import html_table

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Diff:
    # Each output's relative L2 error, on its worst sample.
    outputs: Mapping[str, float]
    # A row for each matched value, over all samples.
    layers: Layers
    # The layer that adds most error, unless none adds any.
    location: Location | None
    samples: int
    # The row at which a small error grows into the outputs' large one, where no layer adds that much.
    leap: Layer | None = None
    random_inputs: bool = False
    notes: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        """The relative L2 error at the worst output."""
        return max(self.outputs.values())

    @property
    def headline(self) -> str:
        worst = max(self.outputs, key=self.outputs.__getitem__)
        samples = counted(self.samples, "random sample" if self.random_inputs else "sample")
        return f"the output {worst!r} is {spell_error(self.error)} off (relative L2, on {samples})"

    @property
    def blamed(self) -> Layer | None:
        """The row of `location`."""
        return next((row for row in self.layers if self.location and row.value == self.location.value), None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "error": self.error,
            "outputs": dict(self.outputs),
            "location": self.location and asdict(self.location),
            "leap": self.leap and self.leap.to_dict(),
            "samples": self.samples,
            "random_inputs": self.random_inputs,
            "notes": list(self.notes),
            "layers": [row.to_dict() for row in self.layers],
        }

    def _facts(self, every_row: bool = False) -> list[tuple[str, str]]:
        facts = []
        if row := self.blamed:
            facts += [
                ("worst", str(self.location)),
                ("it adds", ": ".join(filter(None, (spell_error(row.added), row.note)))),
            ]
        if len(self.outputs) > 1:
            worst = sorted(self.outputs, key=self.outputs.__getitem__, reverse=True)[:4]
            rest = f", and {len(self.outputs) - 4:,} with less" * (len(self.outputs) > 4)
            facts.append(("outputs", ", ".join(f"{name} {spell_error(self.outputs[name])}" for name in worst) + rest))
        facts += [("note", note) for note in self.notes]
        if len(self.layers) > _SHOWN and not every_row:
            which = "whose layers add most" + ", or where the error leaps" * bool(self.leap)
            facts.append(("table", f"the {_SHOWN} of {len(self.layers):,} matched values {which}"))
        return facts

    def _gravest(self) -> Layers:
        return self.layers.foremost(_SHOWN, lambda row: (row == self.leap, row.added or 0))

    def text(self, every_row: bool = False) -> str:
        return summary(self.headline, self._facts(every_row), self.layers if every_row else self._gravest())

    __repr__ = text

    def _repr_html_(self) -> str:
        return html_table(("diff", self.headline), self._facts()) + self._gravest()._repr_html_()
