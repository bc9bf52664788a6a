"""Groups an estimate's kernels: those that repeat, and those of one layer."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from npulab.hw_model.results.kernel import Kernel
from npulab.ir.analysis.layers import Path
from npulab.support.table import Table

_NUMBERED = re.compile(r"(.*\.)([0-9]+)")


def by_shape(kernels: Sequence[Kernel], paths: Mapping[str, Path]) -> Table:
    """A row for the kernels that do the same on the same shapes, the slowest first. `paths` has each node's layer."""
    groups: dict[Hashable, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        groups[_signature(kernel)].append(kernel)
    total, rows = _time(kernels), []
    for group in sorted(groups.values(), key=_time, reverse=True):
        slowest = max(group, key=lambda kernel: kernel.cost.latency_us)
        row = {
            "op": slowest.op,
            "shapes": slowest.spelled_shapes,
            "dtype": slowest.dtype,
            "where": _where(group, paths),
        }
        row |= {"tiling": str(slowest.tiling), "bound": slowest.cost.bound}
        rows.append(row | _times(group, sum(kernel.runs for kernel in group), total))
    return Table(rows)


def by_layer(kernels: Sequence[Kernel], paths: Mapping[str, Path]) -> Table:
    """A row for each layer in running order, or for a stretch of numbered layers that launch the same kernels."""
    layers: dict[str, list[Kernel]] = defaultdict(list)
    depths = {path: _numbered_depth(path) for path in paths.values()}
    # A part without a number, such as bert/embeddings, is named about as finely as bert/encoder is.
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*depths))))
    plain = max(shared + 1, min(filter(None, depths.values()), default=0) - 1)
    for kernel in kernels:
        path = paths[kernel.node]
        layers["/".join(path[: depths[path] or plain])].append(kernel)

    def likeness(name: str) -> tuple[str, Counter[Hashable]]:
        return match[1] if (match := _NUMBERED.fullmatch(name)) else name, Counter(map(_signature, layers[name]))

    total, rows = _time(kernels), []
    for _, run in groupby(layers, likeness):
        names = list(run)
        group = [kernel for name in names for kernel in layers[name]]
        label = _span(names) if names[1:] else names[0] or "(unnamed)"
        rows.append({"layer": label, "kernels": len(layers[names[0]])} | _times(group, len(names), total))
    return Table(rows)


def _signature(kernel: Kernel) -> Hashable:
    return kernel.op, kernel.dtype, kernel.shapes, kernel.cost.work.flops, kernel.cost.work.written_bytes


def _time(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.latency_us for kernel in kernels)


def _times(group: Sequence[Kernel], count: int, total: float) -> dict[str, Any]:
    time = _time(group)
    return {"count": count, "each_us": time / count, "latency_us": time, "percent": 100 * time / total}


def _numbered_depth(path: Path) -> int:
    return next((at for at, part in enumerate(path, 1) if _NUMBERED.fullmatch(part)), 0)


def _span(names: Sequence[str]) -> str:
    """Such as layers.0-11, or layers.1,4,7."""
    stem, numbers = names[0].rpartition(".")[0], [int(name.rpartition(".")[2]) for name in names]
    is_range = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    return f"{stem}.{numbers[0]}-{numbers[-1]}" if is_range else f"{stem}.{','.join(map(str, numbers))}"


def _where(group: Sequence[Kernel], paths: Mapping[str, Path]) -> str:
    """The layer that holds them all, with a star for a number that varies. A model without layers has only names."""
    if not any(own := [paths[kernel.node] for kernel in group]):
        return group[0].name + f" and {len(group) - 1} more" * (len(group) > 1)
    return "/".join(takewhile(bool, map(_pattern, zip(*own)))) or "several layers"


def _pattern(names: Sequence[str]) -> str:
    """Empty unless the names differ only in their numbers."""
    pieces = [re.split("([0-9]+)", name) for name in set(names)]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return ""
    return "".join(alike[0] if len(set(alike)) == 1 else "*" for alike in zip(*pieces))
