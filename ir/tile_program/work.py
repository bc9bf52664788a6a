"""Counts what a tiled kernel does, without running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from npulab.ir.core.graph import Node
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.iterations import Space
from npulab.ir.tile_program.program import Program, Target
from npulab.ir.tile_program.verifier import verified_program


@dataclass(frozen=True)
class Work:
    cores: int
    peak_bytes: Mapping[str, int]  # in each buffer of one core
    moved_bytes: Mapping[str, int]  # on each path, by all cores
    macs: int
    vector_elements: int
    workspace_bytes: int  # the most that the global tensors which it makes for itself take at once


_COUNTED: WeakKeyDictionary[Program, Work] = WeakKeyDictionary()


def work_of(kernel: Node) -> Work:
    program, target = verified_program(kernel.attrs["body"], kernel.attrs["chip"])
    if program not in _COUNTED:
        _COUNTED[program] = _count(program, target)
    return _COUNTED[program]


def _count(program: Program, target: Target) -> Work:
    space, cores, macs, vector_elements = Space(), 1, 0, 0
    peaks: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    for step in program.walk():
        at = space(step.loop)
        if not at.count:
            continue
        cores = max(cores, step.core + (step.loop.cores if step.loop else 1))
        sizes = [at.table(window.valid).prod(axis=1) for window in step.windows]
        if (raw := step.creates) and raw.memory != "gm":
            peaks[raw.memory] = max(peaks[raw.memory], raw.address + raw.buffers * target.slot_bytes(raw))
        if step.path:
            moved[step.path] += int(sizes[0].sum()) * step.moved_itemsize
        elif step.node.op == "tile.MatMul":
            macs += int((sizes[-1] * at(step.windows[0].valid[-1])).sum())
        elif step.node.op not in ("tile.Alloc", *tile.ALIASES) and not step.node.attrs.get("in_place"):
            vector_elements += max(int(each.sum()) for each in sizes)
    return Work(cores, dict(+peaks), dict(+moved), macs, vector_elements, _workspace_bytes(program))


def _workspace_bytes(program: Program) -> int:
    results = {window.raw for window in program.outputs}
    lives = {raw: life for raw, life in program.lifetimes().items() if raw.memory == "gm" and raw not in results}
    sizes = {raw: raw.nbytes * (raw.loop.cores if raw.loop else 1) for raw in lives}
    return max((sum(sizes[raw] for raw in lives if life.start in lives[raw]) for life in lives.values()), default=0)
