"""Plots of space: the plan of global memory, and the buffers of a core."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from npulab.hw_model import Estimate
from npulab.hw_model.allocation.plan import Block
from npulab.support.errors import InputError
from npulab.support.text import spell_bytes
from npulab.viz.figure import COLOURS, GREY, Plot, label, legend, name_inside, new_plot, rectangles, say_empty
from npulab.viz.svg import clip
from npulab.viz.timeline import require_estimate

if TYPE_CHECKING:
    from npulab.interp.tile.observation import Observation

_NAMED_TICKS = 16
_TILE_COLOURS = (*COLOURS, "#f0e442", "#882255", "#aadd99", "#332288", "#8c5a2b", "#ffbbbb")
_ROLES = {"input": COLOURS[2], "output": COLOURS[1], "intermediate": COLOURS[4], "workspace": COLOURS[3]}


def plot_memory(cost: Estimate) -> Plot:
    """The memory plan: each block of activations at its offset, for as long as it lives."""
    require_estimate(cost, "plot_memory")
    plan, graph = cost.memory, cost.graph
    sizes = f"{spell_bytes(plan.peak_bytes)} of activations"
    sizes += f"; {spell_bytes(plan.weight_bytes)} of weights are not drawn" * bool(plan.weight_bytes)
    plot, (axes,) = new_plot(f"Memory plan of {clip(graph.name, 32)}: {sizes}", height=3.8)
    blocks = [block for block in plan.blocks if not block.is_weight and block.nbytes]
    if not blocks:
        say_empty(axes, "the graph has no activations")
        return plot
    inputs, outputs = ({value.name for value in values} for values in (graph.inputs, graph.outputs))

    def role(block: Block) -> str:
        held = "output" if outputs.intersection(block.values) else "intermediate" if block.values else "workspace"
        return "input" if inputs.intersection(block.values) else held

    unit, size = _unit(plan.peak_bytes)
    end = max(len(graph.nodes), 1) - 0.5
    corners = [(b.first - 0.5, min(b.last + 0.5, end), b.offset / size, (b.offset + b.nbytes) / size) for b in blocks]
    roles = list(map(role, blocks))
    rectangles(axes, corners, [to_rgba(_ROLES[each], 0.75) for each in roles], 0.8 * (len(graph.nodes) < 200))
    bound = axes.axhline(plan.lower_bound / size, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlim=(-0.5, end), ylim=(0, 1.05 * plan.peak_bytes / size), ylabel=f"offset ({unit})")
    axes.set_xlabel("nodes, in running order")
    _name_ticks(axes, [node.name for node in graph.nodes])
    for block, place in zip(blocks, corners):
        name_inside(axes, place, ", ".join(block.values[:6]) or "workspace")
    entries = {name: Patch(color=colour, alpha=0.75) for name, colour in _ROLES.items() if name in roles}
    legend(plot, {**entries, "lower bound": bound})
    return plot


def plot_buffers(subject: Estimate | Observation, core: int = 0) -> Plot:
    """For an estimate, how much of each buffer each kernel takes. For an observation, the tiles in one core by step."""
    if isinstance(subject, Estimate):
        return _by_kernel(subject)
    from npulab.interp.tile.observation import Observation

    if not isinstance(subject, Observation):
        raise InputError(
            f"plot_buffers takes an estimate or one observation of observe_tiles, not {type(subject).__name__}"
        )
    return _by_step(subject, core)


def _by_kernel(cost: Estimate) -> Plot:
    peaks = [kernel.peak_bytes for kernel in cost.kernels]
    used = [name for name in cost.chip.buffers if any(peak[name] for peak in peaks)]
    title = f"Buffer use in one core, for {clip(cost.graph.name, 32)} on {cost.chip.name}"
    plot, panels = new_plot(title, len(used) or 1, 1.6 + 0.75 * len(used))
    if not used:
        say_empty(panels[0], "the graph uses no buffer")
        return plot
    half = 0.42 if len(peaks) < 150 else 0.5
    for axes, name, colour in zip(panels, used, COLOURS):
        size = cost.chip.buffers[name]
        rectangles(axes, [(at - half, at + half, 0, p[name] / size) for at, p in enumerate(peaks) if p[name]], colour)
        axes.axhline(1, color=GREY, linestyle="--", linewidth=0.8)
        axes.set(xlim=(-0.5, len(peaks) - 0.5), ylim=(0, 1.1))
        axes.set_yticks([0, 1], ["0", spell_bytes(size)])
        axes.set_ylabel(name.upper(), rotation=0, ha="right", va="center")
    panels[-1].set_xlabel("kernels, in running order")
    _name_ticks(panels[-1], [kernel.name for kernel in cost.kernels])
    return plot


def _by_step(seen: Observation, core: int) -> Plot:
    stays = [each for each in seen.placements if core in each.cores]
    if not stays:
        cores = sorted({number for each in seen.placements for number in each.cores})
        raise InputError(f"{seen.name!r} has no tile on core {core!r}; it uses {len(cores)} cores, counted from 0")
    used = [name for name in seen.buffer_bytes if any(each.buffer == name for each in stays)]
    plot, panels = new_plot(f"Tiles of {clip(seen.name, 48, True)} in core {core}", len(used), 2.4 + 0.7 * len(used))
    colours = dict(zip(dict.fromkeys(each.name for each in stays), cycle(_TILE_COLOURS)))
    for axes, name in zip(panels, used):
        here, peak = [each for each in stays if each.buffer == name], seen.peak_bytes[name]
        corners = [(each.first_step, each.last_step + 1, each.start, each.end) for each in here]
        rectangles(axes, corners, [to_rgba(colours[each.name], 0.8) for each in here], 0.6 * (len(seen.steps) < 300))
        axes.set(xlim=(0, len(seen.steps)), ylim=(0, 1.05 * peak))
        axes.set_yticks([0, peak], ["0", spell_bytes(peak)])
        size = seen.buffer_bytes[name]
        axes.set_ylabel(
            f"{name.upper()}\n{peak / size:.0%} of\n{spell_bytes(size)}",
            rotation=0,
            ha="right",
            va="center",
            fontsize=9,
        )
    if len(colours) <= len(_TILE_COLOURS):
        legend(plot, {clip(name, 24, True): Patch(color=colour, alpha=0.8) for name, colour in colours.items()})
    panels[-1].set_xlabel("steps of the tile machine; the height is the address")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return plot


def _unit(count: int) -> tuple[str, int]:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next(((name, size) for name, size in units if count >= 2 * size), ("bytes", 1))


def _name_ticks(axes: Axes, names: list[str]) -> None:
    if len(names) <= _NAMED_TICKS:
        shown = [label(name, 18, True) for name in names]
        is_crowded = len(shown) * max(map(len, shown), default=0) > 80
        axes.set_xticks(range(len(shown)), shown, rotation=30 * is_crowded, ha="right" if is_crowded else "center")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
