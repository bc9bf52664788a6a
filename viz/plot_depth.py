"""The plot of error against depth."""

from __future__ import annotations

import numpy as np

from npulab.equiv.layers.dumps.verdict import DumpVerdict
from npulab.equiv.layers.graphs.result import Diff
from npulab.support.errors import InputError
from npulab.viz.figure import COLOURS, GREY, MANY, Plot, label, legend, new_plot, say_empty


def plot_errors(result: Diff | DumpVerdict) -> Plot:
    """For each compared value in running order, the error so far, and the error that its own layer adds."""
    if not isinstance(result, Diff | DumpVerdict):
        raise InputError(f"plot_errors takes what diff or check_dump gives, not {type(result).__name__}")
    rows = result.layers
    subject = result.headline if isinstance(result, Diff) else f"the dump is {result.status}"
    plot, (axes,) = new_plot(f"Error by depth: {subject}")
    axes.set(xlabel="compared values, in running order", ylabel="relative L2 error")
    so_far, added = np.array([(row.error or 0, row.added or 0) for row in rows], float).reshape(-1, 2).T
    errors, places = np.concatenate([so_far, added]), np.arange(len(rows))
    if not errors.any():
        say_empty(axes, "no value has any error")
        return plot
    finite = errors[np.isfinite(errors) & (errors > 0)]
    low, high = (finite.min() / 3, finite.max()) if finite.size else (0.1, 10)
    high *= (high / low) ** 0.2  # room for the label
    axes.set(yscale="log", ylim=(low, high), xlim=(-0.5 - len(rows) / 100, len(rows) * 1.01 - 0.5))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(axis="y", color="#e6e9ed", linewidth=0.6)
    axes.set_axisbelow(True)
    top, is_many = high * (low / high) ** 0.02, len(rows) > MANY
    shown = np.isfinite(added) & (added > 0)
    axes.vlines(places[shown], low, added[shown], COLOURS[1], linewidth=0.6, alpha=0.5, rasterized=is_many)
    line = np.where(np.isfinite(so_far) & (so_far > 0), so_far, np.nan)
    entries = {
        "so far": axes.plot(places, line, ".-", color=COLOURS[0], linewidth=1, markersize=3, rasterized=is_many)[0],
        "added by the layer": axes.plot(places[shown], added[shown], "o", color=COLOURS[1], ms=3, rasterized=is_many)[
            0
        ],
    }
    for name, where, look in (("so far", so_far, ("|", COLOURS[0])), ("added", added, ("x", COLOURS[5]))):
        if (lost := places[np.isinf(where)]).size:
            entries[f"{name}: infinite"] = axes.plot(lost, np.full(lost.size, top), look[0], color=look[1])[0]
    if blamed := [at for at, row in enumerate(rows) if result.location and row.value == result.location.value]:
        at, is_left = blamed[0], 2 * blamed[0] < len(rows)
        axes.annotate(
            label(rows[at].label, 48, True),
            (at, np.clip(added[at], low, top)),
            (at + len(rows) * (0.02 if is_left else -0.02), 0.9),
            textcoords=("data", "axes fraction"),
            ha="left" if is_left else "right",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "color": GREY, "relpos": (0 if is_left else 1, 0.5)},
            in_layout=False,
        )
    legend(plot, entries)
    return plot
