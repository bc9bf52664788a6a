"""A drawing of a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from npulab.support.files import PathLike, write_text
from npulab.support.text import printable
from npulab.viz.page import page, suffix_of


@dataclass(frozen=True, repr=False)
class Picture:
    """It shows itself in a notebook. `svg` and `html` are self-contained."""

    title: str
    svg: str
    _page_parts: Callable[[], list[str]] | None = None

    @property
    def html(self) -> str:
        """A whole page, on which folded layers and the bodies of nodes open."""
        return page(self.title, self._page_parts() if self._page_parts else [self.svg])

    def save(self, path: PathLike) -> None:
        """Write an .svg or .html file."""
        write_text(path, self.svg if suffix_of(path, ".svg", ".html") == ".svg" else self.html)

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Picture of {printable(self.title)}>"
