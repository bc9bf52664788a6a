"""Runs a graph in the mode that the user chose."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from npulab.interp.backend.feeds import read_feeds
from npulab.interp.jit.staging import run_jit
from npulab.interp.memory.machine import run_memory
from npulab.interp.step.nodes import require_runnable, run_steps
from npulab.ir import Array, Graph, verify
from npulab.ir.analysis.labels import untied
from npulab.support.errors import InputError

MODES = ("step", "jit", "memory")


def run(
    graph: Graph,
    inputs: Mapping[str, Any] | None = None,
    mode: str = "step",
    *,
    wide: bool = False,
    keep: Collection[str] = (),
    strict: bool = True,
) -> dict[str, Array]:
    """Run a graph, and give each output's name and array, in order.

    `wide` computes every float in float64. `keep` names inner values to give as well, in step mode.
    Memory mode raises MemoryFault for a wrong plan; with `strict=False` it gives the wrong numbers instead.
    """
    verify(graph)
    if mode not in MODES:
        raise InputError(f"the mode must be one of {', '.join(MODES)}, not {mode!r}")
    if keep and mode != "step":
        raise InputError("only step mode can keep inner values")
    if unknown := [name for name in keep if name not in graph.values]:
        raise InputError(f"the graph has no value named {unknown[0]!r}")
    require_runnable(graph)
    try:
        feeds = read_feeds(graph, {} if inputs is None else inputs)
    except InputError:
        # As in any runtime, axes that a file only labels alike may differ.
        feeds = read_feeds(graph := untied(graph), {} if inputs is None else inputs)
    if mode == "memory":
        results = run_memory(graph, feeds, wide=wide, strict=strict)
    elif mode == "jit":
        results = run_jit(graph, feeds, wide=wide)
    else:
        results = run_steps(graph, feeds, wide=wide, keep=keep)
    # A result may be a view of an input, a weight or XLA's memory; the user gets arrays of their own.
    return {name: np.array(array, order="C") for name, array in results.items()}
