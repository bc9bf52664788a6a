"""What the plots share. None of them touches pyplot or its global state."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from npulab.support.files import PathLike, replacing
from npulab.viz.page import suffix_of
from npulab.viz.svg import clip

# Okabe and Ito's palette, which stays distinct with any common colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
GREY = "#59636e"
# Past this many shapes, a layer of an SVG or PDF is stored as pixels.
MANY = 1000
FORMATS = (".png", ".svg", ".pdf")


class Plot(Figure):
    """A matplotlib figure that shows itself in a notebook, with or without pyplot."""

    def save(self, path: PathLike) -> None:
        """Write a .png, .svg or .pdf file."""
        content = self.encoded(suffix_of(path, *FORMATS)[1:], 150)
        with replacing(path) as scratch:
            scratch.write_bytes(content)

    def encoded(self, format: str, dpi: int) -> bytes:
        file = io.BytesIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            if format == "svg":  # its text is drawn by the viewer, with the viewer's fonts
                warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(file, format=format, dpi=dpi, facecolor="white")
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png", 96)


def new_plot(title: str, rows: int = 1, height: float = 4.2, width: float = 8.5) -> tuple[Plot, list[Axes]]:
    plot = Plot(figsize=(width, height), layout="constrained")
    panels = list(plot.subplots(rows, sharex=True, squeeze=False)[:, 0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    plot.suptitle(label(title, 110), x=0.01, ha="left", fontsize=11)
    return plot, panels


def label(name: object, most: int = 28, keep_end: bool = False) -> str:
    """A name as matplotlib must be given it, lest it read `$...$` as a formula."""
    return clip(name, most, keep_end).replace("$", r"\$")


def log_axes(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e6e9ed", linewidth=0.6)
    axes.set_axisbelow(True)


def legend(plot: Plot, entries: dict[str, Any]) -> None:
    if entries:
        plot.legend(
            entries.values(),
            [label(name, 48) for name in entries],
            loc="outside right center",
            frameon=False,
            fontsize=9,
        )


def say_empty(axes: Axes, message: str) -> None:
    axes.text(0.5, 0.5, message, ha="center", color=GREY, transform=axes.transAxes)


def rectangles(axes: Axes, corners: Sequence[tuple[float, float, float, float]], colours: Any, edge: float = 0) -> None:
    """Each is its left, right, bottom and top."""
    shapes = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for x0, x1, y0, y1 in corners]
    look = {
        "facecolors": colours,
        "edgecolors": "white",
        "linewidths": edge,
        "snap": False,
        "rasterized": len(shapes) > MANY,
    }
    axes.add_collection(PolyCollection(shapes, **look))


def name_inside(axes: Axes, corners: tuple[float, float, float, float], name: str) -> None:
    """Write the name in the rectangle, if there is room. The axes must have their limits."""
    (left, right, bottom, top), (x0, x1), (y0, y1) = corners, axes.get_xlim(), axes.get_ylim()
    width, height = (pixels / axes.figure.dpi for pixels in axes.figure.bbox.size)
    letters = int((right - left) / (x1 - x0) * (width - 2.8) * 14)
    if letters >= min(len(name), 8) and abs((top - bottom) / (y1 - y0)) * (height - 1) > 0.13:
        middle = (left + right) / 2, (bottom + top) / 2
        axes.text(*middle, label(name, max(letters, 2), True), ha="center", va="center", fontsize=8, in_layout=False)
