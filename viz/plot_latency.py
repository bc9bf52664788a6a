"""Plots of time: the roofline, the pipes, and predictions against measurements."""

from __future__ import annotations

from collections import defaultdict
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from npulab.hw_model import Calibration, Estimate, Kernel
from npulab.hw_model.templates.template import template_of
from npulab.support.errors import InputError
from npulab.viz.figure import (
    COLOURS,
    GREY,
    MANY,
    Plot,
    label,
    legend,
    log_axes,
    name_inside,
    new_plot,
    rectangles,
    say_empty,
)
from npulab.viz.svg import clip
from npulab.viz.timeline import TRACKS, require_estimate, spans

_OTHERS = "other ops"
_NO_KERNELS = "the graph launches no kernel"


def plot_roofline(cost: Estimate) -> Plot:
    """A dot for each kernel: its operations a byte against its estimated speed. A larger dot takes more of the time."""
    require_estimate(cost, "plot_roofline")
    plot, (axes,) = new_plot(f"Roofline of {_subject(cost)}", height=4.8)
    axes.set(xlabel="operations for each byte of operands and results", ylabel="estimated GOP/s")
    if not cost.kernels:
        say_empty(axes, _NO_KERNELS)
        return plot
    log_axes(axes)
    colours, times = _colours(cost), np.array([kernel.latency_us for kernel in cost.kernels])
    x, y = np.array([_roofline_point(kernel) for kernel in cost.kernels]).T
    faces = [colours.get(kernel.op, COLOURS[-1]) for kernel in cost.kernels]
    sizes = 14 + 130 * times / times.max()
    axes.scatter(x, y, sizes, faces, alpha=0.75, edgecolors="white", linewidths=0.5, zorder=3, rasterized=len(x) > MANY)
    roofs = _roofs(axes, cost, x, y)
    slowest = int(times.argmax())
    name = label(cost.kernels[slowest].name, 32, True)
    axes.annotate(
        f"slowest: {name}", (x[slowest], y[slowest]), (8, -12), textcoords="offset points", fontsize=8, in_layout=False
    )
    legend(plot, {op: Line2D([], [], color=colour, marker="o", ls="") for op, colour in colours.items()} | roofs)
    return plot


def _roofline_point(kernel: Kernel) -> tuple[float, float]:
    """A kernel counts at least one operation for each element that it writes, so that a copy has a dot too."""
    work = kernel.cost.work
    operations = max(work.flops, work.written_bytes / work.dtype.itemsize, 1)
    return operations / max(sum(work.read_bytes) + work.written_bytes, 1), operations / kernel.cost.latency_us / 1e3


def _roofs(axes: Axes, cost: Estimate, x: Any, y: Any) -> dict[str, Line2D]:
    chip, works = cost.chip, [kernel.cost.work for kernel in cost.kernels]
    peaks = dict(template_of(work).roof(work, chip) for work in works)
    rates = {"global memory": chip.gm_gb_per_s, "L2": chip.l2_read_rate * chip.cube_cores * chip.clock_mhz / 1e3}
    top = max(peaks.values())
    left, right = min(x.min(), min(peaks.values()) / rates["L2"]) / 3, max(x.max(), top / chip.gm_gb_per_s) * 8
    lines = {}
    for (name, rate), dashes in zip(rates.items(), ("-", ":")):
        (lines[f"{name}, {rate:,.0f} GB/s"],) = axes.plot(
            [left, top / rate], [left * rate, top], dashes, c=GREY, lw=1.2
        )
    for name, peak in peaks.items():
        axes.plot([peak / max(rates.values()), right], [peak, peak], color=GREY, linewidth=1.2)
        axes.annotate(name, (right, peak), (-2, 3), textcoords="offset points", ha="right", fontsize=8, color=GREY)
    axes.set(xlim=(left, right), ylim=(min(y.min(), left * chip.gm_gb_per_s) / 4, max(top, y.max()) * 3))
    return lines


def plot_timeline(cost: Estimate) -> Plot:
    """The kernels in order, and how long each keeps the pipes of its busiest core at work."""
    require_estimate(cost, "plot_timeline")
    plot, (axes,) = new_plot(f"Pipes of {_subject(cost)}", height=3.4)
    axes.set_xlabel("estimated time (µs)")
    if not cost.kernels:
        say_empty(axes, _NO_KERNELS)
        return plot
    found, colours = list(spans(cost)), _colours(cost)
    used = {span.track for span in found}
    rows = {track: row for row, track in enumerate(track for track in TRACKS if track in used)}
    corners = [(span.start_us, span.end_us, rows[span.track] - 0.38, rows[span.track] + 0.38) for span in found]
    faces = [to_rgba(colours.get(s.kernel.op, COLOURS[-1]), 0.45 if s.track in TRACKS[:2] else 1) for s in found]
    rectangles(axes, corners, faces)
    axes.set(xlim=(0, cost.latency_us), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), list(rows))
    for span, place in zip(found, corners):
        if span.track == "kernel":
            name_inside(axes, place, span.kernel.name)
            if len(cost.kernels) <= 60:
                axes.axvline(span.end_us, color="white", linewidth=0.8, ymin=1 - 2 / len(rows))
    legend(plot, {op: Patch(color=colour) for op, colour in colours.items()})
    return plot


def plot_calibration(calibration: Calibration) -> Plot:
    """Predicted against measured latency. No prediction comes from a fit that saw its kernel."""
    if not isinstance(calibration, Calibration):
        raise InputError(f"plot_calibration takes what calibrate gives, not {type(calibration).__name__}")
    plot, (axes,) = new_plot(f"Calibration of {calibration.chip.name}: {len(calibration.points):,} kernels", height=4.8)
    log_axes(axes)
    groups = defaultdict(list)
    for point in calibration.points:
        groups[point["test"], point["kind"]].append((point["measured_us"], point["predicted_us"]))
    colours = dict(zip(dict.fromkeys(kind for _, kind in sorted(groups)), cycle(COLOURS)))
    entries: dict[str, Any] = {}
    for (test, kind), pairs in sorted(groups.items()):
        measured, predicted = np.array(pairs).T
        error, is_transfer = np.median(abs(predicted / measured - 1)), test == "transfer"
        name = f"{kind}{', transfer' * is_transfer}: median error {error:.0%}"
        entries[name] = axes.scatter(
            measured, predicted, 18, colours[kind], marker="x" if is_transfer else "o", alpha=0.7, linewidths=0.8
        )
    times = np.concatenate(list(groups.values()))
    ends = np.array([times.min() / 1.6, times.max() * 1.6])
    (entries["exact"],) = axes.plot(ends, ends, color=GREY, linewidth=1, zorder=1)
    entries["within 25%"] = axes.fill_between(ends, ends * 0.75, ends * 1.25, color=GREY, alpha=0.12, linewidth=0)
    axes.set(xlim=ends, ylim=ends, xlabel="measured (µs)", ylabel="predicted (µs)")
    legend(plot, entries)
    return plot


def _subject(cost: Estimate) -> str:
    return f"{clip(cost.graph.name, 32)} on {clip(cost.chip.name, 32)}: {cost.latency_us:,.1f} µs"


def _colours(cost: Estimate) -> dict[str, str]:
    """The ops that take longest have a colour each."""
    times: dict[str, float] = defaultdict(float)
    for kernel in cost.kernels:
        times[kernel.op] += kernel.latency_us
    colours = dict(zip(sorted(times, key=lambda op: -times[op]), COLOURS[:6]))
    return colours | ({_OTHERS: COLOURS[-1]} if len(times) > len(colours) else {})
