"""The plot of a language model's sweep."""

from __future__ import annotations

from collections import defaultdict
from itertools import cycle, product
from typing import Any

from matplotlib.lines import Line2D

from npulab.deploy.llm import Sweep
from npulab.support.errors import InputError
from npulab.viz.figure import COLOURS, GREY, Plot, label, legend, new_plot

# What a panel shows, and by what that divides the column.
_PANELS = {
    "prefill_us": ("first token (ms)", 1e3),
    "decode_us": ("each later token (ms)", 1e3),
    "tokens_per_s": ("tokens/s", 1),
}
_WIDE_RANGE = 10  # past this ratio of its ends, an axis of sizes is logarithmic


def plot_sweep(sweep: Sweep, x: str | None = None) -> Plot:
    """Time and throughput against the setting `x`, by default the one with the most values.

    The other settings make a line each. A hollow dot does not fit in memory.
    """
    if not isinstance(sweep, Sweep) or not sweep.settings:
        raise InputError("plot_sweep takes what sweep_llm gives, with a list for at least one setting")
    values = {name: list(dict.fromkeys(row[name] for row in sweep)) for name in sweep.settings}
    if (x := x or max(values, key=lambda name: len(values[name]))) not in values:
        raise InputError(f"x must be one of the varied settings, {', '.join(values)}, not {x!r}")
    is_size = all(isinstance(value, int | float) for value in values[x])
    places = {value: value if is_size else place for place, value in enumerate(values[x])}
    lines: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in sorted((row for row in sweep if "error" not in row), key=lambda row: places[row[x]]):
        lines[", ".join(_spell(name, row[name]) for name in values if name != x)].append(row)
    plot, panels = new_plot(f"Estimated generation, by {x}", len(_PANELS), height=6.4)
    entries: dict[str, Any] = {}
    for axes, (column, (title, unit)) in zip(panels, _PANELS.items()):
        for (name, rows), (dashes, colour) in zip(lines.items(), cycle(product(("-", "--", ":"), COLOURS))):
            points = [places[row[x]] for row in rows], [row[column] / unit for row in rows]
            (entries[name],) = axes.plot(*points, dashes, color=colour)
            axes.scatter(*points, 24, [colour if row["fits"] else "white" for row in rows], edgecolors=colour, zorder=3)
        axes.set(ylabel=title, ylim=(0, None))
        axes.grid(color="#e6e9ed", linewidth=0.6)
    if is_size and 0 < _WIDE_RANGE * min(values[x]) < max(values[x]):
        panels[-1].set_xscale("log")
        panels[-1].minorticks_off()
    panels[-1].set_xticks(list(places.values()), [label(_spell("", value)) for value in places])
    panels[-1].set_xlabel(x)
    if not all(row.get("fits", True) for row in sweep):
        entries["does not fit"] = Line2D([], [], color=GREY, marker="o", markerfacecolor="white", ls="")
    legend(plot, {name: entry for name, entry in entries.items() if name})
    return plot


def _spell(setting: str, value: Any) -> str:
    return f"{setting} {value:,.12g}".strip() if isinstance(value, int | float) else str(value)
