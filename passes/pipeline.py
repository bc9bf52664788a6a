"""The built-in engines, and how a user's choice of passes becomes a list of them."""

from __future__ import annotations

import difflib
import importlib
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

from npulab.ir import LEVELS, Graph
from npulab.passes import device, kernel, tile
from npulab.passes import graph as graph_level
from npulab.passes.base import Context, Engine, Pass, schedule
from npulab.passes.kernel.fuse import FuseKernels
from npulab.passes.parallel import TensorParallel
from npulab.support.errors import InputError
from npulab.support.files import require_content

PassLike: TypeAlias = Pass | type[Pass] | Engine | str | Callable[[Graph], Graph]

# Within a stage, engines run in this order.
ENGINES = (*graph_level.ENGINES, *device.ENGINES, *kernel.ENGINES, *tile.ENGINES)
_OPTIONAL = (
    *graph_level.OPTIONAL,
    *device.OPTIONAL,
    device.PLAN_MEMORY,
    *kernel.OPTIONAL,
    *tile.OPTIONAL,
    TensorParallel(),
)


def builtin_passes() -> dict[str, Pass]:
    """Every pass that can be asked for by name."""
    return {each.name: each for each in (*_by_level(ENGINES, LEVELS), *_OPTIONAL)}


def default_pipeline(graph: Graph, to: str, engines: Sequence[Engine] = ()) -> list[Pass]:
    """The passes from the graph's own level down to `to`: level by level, and within a level stage by stage."""
    start, end = LEVELS.index(graph.level), LEVELS.index(to)
    if end < start:
        raise InputError(f"the graph is at the {graph.level} level, and cannot go back up to the {to} level")
    passes = _by_level([*ENGINES, *engines], LEVELS[start : end + 1])
    if to == "graph":
        return passes
    if to == "tile":  # a tiled matmul reads its factors as they are
        passes = [replace(p, leaves_loads=False) if isinstance(p, FuseKernels) else p for p in passes]
    # Every pass may move values, so the plan is made last.
    return [*([device.DropPlan()] if graph.has_plan else []), *passes, device.PLAN_MEMORY]


def graph_level_count(passes: Sequence[Pass]) -> int:
    """How many of the passes come before the first built-in one that leaves the graph level."""
    own = {type(each) for each in (*_by_level(graph_level.ENGINES, LEVELS), *graph_level.OPTIONAL)}
    lowering = {type(each) for each in builtin_passes().values()} - own
    return next((number for number, each in enumerate(passes) if type(each) in lowering), len(passes))


def _by_level(engines: Sequence[Engine], levels: Sequence[str]) -> list[Pass]:
    return [
        as_pass(each) for level in levels for each in schedule([engine for engine in engines if engine.level == level])
    ]


def resolve(choices: Iterable[PassLike] | PassLike, default: Callable[[], list[Pass]]) -> list[Pass]:
    """Passes, their classes or names, engines, or functions from graph to graph. "default" is the whole pipeline."""
    passes: list[Pass] = []
    for choice in choices if isinstance(choices, Iterable) and not isinstance(choices, str) else [choices]:
        found = _by_name(choice) if isinstance(choice, str) and choice != "default" else choice
        if found == "default":
            passes += default()
        elif isinstance(found, Engine):
            passes += map(as_pass, schedule([found]))
        else:
            passes.append(as_pass(found))
    return passes


def as_pass(choice: Any) -> Pass:
    if isinstance(choice, Pass):
        return choice
    if isinstance(choice, type) and issubclass(choice, Pass):
        try:
            return choice()
        except TypeError as error:
            raise InputError(f"the pass {choice.name!r} needs options, so give an instance of it: {error}") from None
    if not callable(choice):
        raise InputError(f"{choice!r} is no pass")

    @dataclass(frozen=True)
    class FromFunction(Pass):
        name = getattr(choice, "__name__", type(choice).__name__)

        def run(self, graph: Graph, context: Context) -> Graph:
            return choice(graph)  # type: ignore[no-any-return]

    return FromFunction()


def _by_name(name: str) -> Any:
    if ":" in name:
        return load_object(name)
    known = builtin_passes()
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"use FILE.py:NAME for your own, or one of {', '.join(known)}"
        raise InputError(f"no pass is named {name!r}; {hint}")
    return known[name]


def load_object(reference: str) -> Any:
    """What `FILE.py:NAME` or `module:NAME` refers to."""
    source, _, name = reference.rpartition(":")
    if is_file := source.lower().endswith(".py"):
        require_content(source)
        # As for a script, and for good: the pass may import when it runs, and in a worker.
        if (folder := str(Path(source).resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
    try:
        module = SimpleNamespace(**runpy.run_path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InputError(f"{source} has nothing named {name!r}")
    return getattr(module, name)
