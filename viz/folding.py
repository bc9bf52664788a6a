"""Finds a model's layers, and folds its nodes into a few of them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from npulab.ir import Graph
from npulab.ir.analysis.layers import Path, layer_paths, split_path
from npulab.support.errors import InputError

# With fewer boxes than this, a fold says too little.
_FEWEST = 3


@dataclass(frozen=True)
class Group:
    """Nodes that run one after another, so that no edge between groups can lead back."""

    members: Sequence[int]  # places in the graph's nodes
    layer: str = ""

    @property
    def span(self) -> str:
        return f"{self.members[0]}:{self.members[-1] + 1}"


class Layers:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def paths(self) -> list[Path]:
        return layer_paths(self.graph)

    def select(self, layer: str) -> Sequence[int]:
        """The nodes of a layer such as `layers.3/mlp`, or of a span such as `120:180`."""
        count = len(self.graph.nodes)
        if span := re.fullmatch(r"\s*([0-9]{0,9})\s*:\s*([0-9]{0,9})\s*", layer):
            if not (members := range(count)[int(span[1] or 0) : int(span[2] or count)]):
                raise InputError(f"the span {layer!r} holds none of the graph's {count} nodes")
            return members
        wanted = split_path(layer)
        chosen = [
            at
            for at, path in enumerate(self.paths)
            if wanted and any(path[start : start + len(wanted)] == wanted for start in range(len(path)))
        ]
        if not chosen:
            names = list(dict.fromkeys(group.layer for group in self.fold(range(count), 60, True) if group.layer))
            hint = f"one such as {names[len(names) // 2]!r}, or " if names else ""
            raise InputError(f"the graph has no layer {layer!r}; give {hint}a span of nodes such as 0:{min(count, 40)}")
        return chosen

    def fold(self, members: Sequence[int], limit: int, always: bool = False) -> list[Group]:
        """At most `limit` groups: the finest layers that fit or, where those are too few, stretches of finer ones."""
        singles = [Group([at]) for at in members]
        if len(members) <= limit and not always:
            return singles
        best: list[Group] = []
        finer = singles
        for depth in range(1, max((len(self.paths[at]) for at in members), default=0) + 1):
            runs = groupby(members, key=lambda at: self.paths[at][:depth])
            groups = [Group(list(run), "/".join(path)) for path, run in runs]
            # Coarser layers will do once finer ones would hold only a few nodes each.
            if len(groups) > limit or (len(best) >= 2 * _FEWEST and 4 * len(groups) > len(members)):
                finer = groups
                break
            best = groups
        is_lopsided = any(len(group.members) > 0.8 * len(members) for group in best)
        return best if len(best) >= _FEWEST and not is_lopsided else _stretches(finer, limit)


def _stretches(groups: Sequence[Group], limit: int) -> list[Group]:
    size = max(math.ceil(len(groups) / limit), min(math.isqrt(len(groups)) * 2, limit // 2), 1)
    chunks = (groups[start : start + size] for start in range(0, len(groups), size))
    return [Group([at for group in chunk for at in group.members]) for chunk in chunks]
