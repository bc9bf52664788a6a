"""What a conversion says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from npulab.support.errors import OutputError
from npulab.support.files import PathLike, write_text
from npulab.support.text import html_table, labelled, text_table

KEPT_HEADER = ("kept in float32", "op", "why")
_MOST_ROWS, _ROWS_A_CAUSE = 12, 2


@dataclass(frozen=True)
class Kept:
    """A node that stays float32."""

    name: str
    op: str
    # One of overflow, underflow, accuracy, casts, index, quantizer, unsupported and untested.
    cause: str
    reason: str
    # The nodes of the original model that it stands for.
    original_names: tuple[str, ...]

    @property
    def row(self) -> tuple[str, str, str]:
        return self.name, self.op, self.reason


@dataclass(frozen=True, repr=False)
class Conversion:
    dtype: str
    # The relative L2 error against the original, at the worst output of the worst sample, with every op rounded.
    error: float
    max_error: float
    samples: int
    random_inputs: bool
    kept: tuple[Kept, ...]
    # How many matmuls and convolutions on float32 there were, and how many of them are now narrow.
    products: int
    narrow_products: int
    casts: int
    # The cost model's estimates, at these shapes: the given ones, or else those of the largest sample.
    shapes: Mapping[str, tuple[int, ...]]
    latency_before_us: float | None
    latency_us: float | None
    notes: tuple[str, ...] = ()

    @property
    def keep_list(self) -> tuple[str, ...]:
        """The kept nodes, by their names in the original model."""
        return tuple(dict.fromkeys(name for each in self.kept for name in each.original_names))

    def keep_list_text(self) -> str:
        if broken := [name for name in self.keep_list if name.splitlines() != [name]]:
            raise OutputError(f"a keep list has one name on each line, and cannot hold {broken[0]!r}")
        return "".join(f"{name}\n" for name in self.keep_list)

    def save_keep_list(self, path: PathLike) -> None:
        """Write the names one on each line, as ATC's --keep_dtype reads them."""
        write_text(path, self.keep_list_text())

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "keep_list": list(self.keep_list)}

    @property
    def summary(self) -> str:
        samples = f"{self.samples} {'random ' * self.random_inputs}sample{'s' * (self.samples > 1)}"
        return f"{self.dtype} is {self.error:.1e} off on {samples}, where {self.max_error:g} is allowed"

    def _facts(self) -> list[tuple[str, str]]:
        facts = [("narrowed", f"{self.narrow_products} of {self.products} matmuls and convolutions")] * bool(
            self.products
        )
        kept = f"{len(self.kept) or 'no'} node{'s' * (len(self.kept) != 1)} in float32"
        kept += "; --json and --report list them all" * (len(self._rows()) < len(self.kept))
        facts += [("kept", kept), ("casts", f"{self.casts} added" if self.casts >= 0 else f"{-self.casts} removed")]
        if self.latency_us is not None and self.latency_before_us is not None:
            at = next((f", at {name}={'x'.join(map(str, shape))}" for name, shape in self.shapes.items() if shape), "")
            before, after = self.latency_before_us, self.latency_us
            facts.append(("latency", f"{before:,.1f} us before the conversion and {after:,.1f} us after{at}"))
        return facts + [("note", note) for note in self.notes]

    def _rows(self) -> list[tuple[str, str, str]]:
        """A long list is cut to the first nodes of each cause."""
        if len(self.kept) <= _MOST_ROWS:
            return [each.row for each in self.kept]
        rows = []
        for cause in dict.fromkeys(each.cause for each in self.kept):
            alike = [each.row for each in self.kept if each.cause == cause]
            more = len(alike) - _ROWS_A_CAUSE
            rows += [*alike[:_ROWS_A_CAUSE], (f"and {more:,} more for {cause}", "", "")] if more > 1 else alike
        return rows

    def __str__(self) -> str:
        table = [text_table(KEPT_HEADER, self._rows()), ""] if self.kept else []
        return "\n".join([*table, labelled(self.summary, self._facts())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        kept = html_table(KEPT_HEADER, self._rows()) * bool(self.kept)
        return html_table(("conversion", self.summary), self._facts()) + kept
