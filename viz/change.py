"""Draws two graphs side by side, with what changed and where their results first differ."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from npulab.ir import Graph
from npulab.support.errors import InputError
from npulab.viz.boxes import panel
from npulab.viz.difference import Changes, find_changes
from npulab.viz.drawing import count_nodes, require_graph, require_limit
from npulab.viz.folding import Group
from npulab.viz.picture import Picture
from npulab.viz.svg import Box, Panel, clip, render

if TYPE_CHECKING:
    from npulab.equiv import Verdict
    from npulab.passes import PassError, Result, Step

_PARTING = "results first differ here"
# Changes that lie further apart than this many nodes belong to different places in the model.
_NEARBY = 40


def draw_change(
    before: Graph | Step | Result | PassError,
    after: Graph | None = None,
    verdict: Verdict | None = None,
    *,
    limit: int = 24,
) -> Picture:
    """Two graphs and perhaps a verdict on them, or else a step, a pipeline's result or a pass's error.

    Past `limit` nodes a side, only changed nodes are drawn: those nearest to the fault, or the first ones.
    """
    if after is None:
        before, after, verdict = _sides(before)
    require_graph(before, "draw_change")
    require_graph(after, "draw_change")
    require_limit(limit)
    assert isinstance(before, Graph)
    changes, location = find_changes(before, after), None if verdict is None else verdict.location
    old_fault = _place(before, location and (location.before_node or location.node))
    new_fault = _place(after, location and location.node)
    captions = [] if verdict is None else [f"{verdict.status}: {verdict.reason}"]
    captions += [f"first at {location}"] if location else []
    captions.append(_tally(changes))
    if max(len(before.nodes), len(after.nodes)) <= limit:
        old, new = list(range(len(before.nodes))), list(range(len(after.nodes)))
    else:
        old, new = _excerpt(changes, old_fault, new_fault, limit)
        hidden = len(changes.before.keys() - old) + len(changes.after.keys() - new)
        captions.append("Unchanged nodes are left out" + f", and so are {hidden:,} marked ones" * bool(hidden) + ".")
    is_proven = verdict is not None and verdict.status == "different"
    alarm = (_PARTING if is_proven else "in doubt") + (
        f", at {clip(location.inner, 24)}" if location and location.inner else ""
    )
    panels = [
        _side("before", before, old, changes.before, old_fault, ""),
        _side("after", after, new, changes.after, new_fault, alarm),
    ]
    return Picture(f"{before.name}, before and after", render(panels, captions))


def _sides(subject: object) -> tuple[Graph, Graph, Verdict | None]:
    from npulab.passes import PassError, Result, Step

    if isinstance(subject, Step):
        return subject.before, subject.rejected or subject.graph, subject.verdict
    if isinstance(subject, Result):
        return subject.original, subject.graph, subject.verdict
    if not isinstance(subject, PassError):
        raise InputError(
            f"draw_change takes two graphs, a Step, a Result or a PassError, not one {type(subject).__name__}"
        )
    if subject.rejected is None:
        raise InputError(f"there is no second graph to draw: {subject}")
    return subject.graph, subject.rejected, subject.verdict


def _place(graph: Graph, name: object) -> int | None:
    return next((at for at, node in enumerate(graph.nodes) if node.name == name), None)


def _tally(changes: Changes) -> str:
    counts = Counter([*changes.after.values(), *(kind for kind in changes.before.values() if kind == "removed")])
    colours = {"removed": "- red", "added": "+ green", "changed": "~ yellow"}
    listed = ", ".join(f"{counts[kind]:,} {kind} ({colour})" for kind, colour in colours.items() if counts[kind])
    return f"Nodes: {listed}." if listed else "No node changed."


def _excerpt(changes: Changes, old_fault: int | None, new_fault: int | None, limit: int) -> tuple[list[int], list[int]]:
    """The changes of one stretch of the model, the same stretch on both sides."""
    sides = [{*changes.before, old_fault}, {*changes.after, new_fault}]
    marked = [(changes.places[at] if side else at, side, at) for side in (0, 1) for at in sides[side] if at is not None]
    centre = min(marked, default=(0,))[0] if new_fault is None else changes.places[new_fault]
    faults = [(0, old_fault), (1, new_fault)]
    marked.sort(key=lambda each: (each[1:] not in faults, abs(each[0] - centre), each))
    fits = all(len(side - {None}) <= limit for side in sides)
    chosen: tuple[list[int], list[int]] = [], []
    reach = 0
    for place, side, at in marked:
        if (side, at) not in faults:
            if len(chosen[side]) >= limit or (not fits and reach + _NEARBY < abs(place - centre)):
                break
            reach = abs(place - centre)
        chosen[side].append(at)
    return sorted(chosen[0]), sorted(chosen[1])


def _side(name: str, graph: Graph, shown: list[int], kinds: dict[int, str], fault: int | None, alarm: str) -> Panel:
    def mark(group: Group, box: Box) -> Box:
        kind = kinds.get(group.members[0], "plain")
        sign = {"removed": "- ", "added": "+ ", "changed": "~ "}.get(kind, "")
        return replace(box, title=sign + box.title, style=kind, alarm=alarm * (group.members[0] == fault))

    return panel(graph, [Group([at]) for at in shown], f"{name}: {count_nodes(graph.nodes)}", mark)
