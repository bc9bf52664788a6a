"""The pass manager: precheck, rewrite, verifier and postcheck, then the numeric comparison."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from npulab.equiv import check as compare
from npulab.ir import LEVELS, Graph, Shapes, verify
from npulab.passes.base import Context, EquivalenceError, Pass, schedule
from npulab.passes.pipeline import ENGINES
from npulab.passes.result import Result, Step


def optimize(
    graph: Graph,
    passes: Sequence[Pass] | None = None,
    check: bool = True,
    to: str = "graph",
    chip: Any = "910b2",
    shapes: Shapes | None = None,
) -> Result:
    if passes is None:
        passes = schedule([engine for engine in ENGINES if LEVELS.index(engine.level) <= LEVELS.index(to)])
    steps: list[Step] = []
    for each in passes:
        context, start = Context(chip, shapes), time.perf_counter()
        each.precheck(graph, context)
        after = each.run(graph, context)
        verify(after, verified=graph)
        each.postcheck(after, context)
        verdict = compare(graph, after, shapes=shapes) if check and after is not graph else None
        if verdict and verdict.status == "different":
            raise EquivalenceError(each.name, f"changed the results: {verdict}", graph, steps)
        steps.append(Step(each.name, graph, after, verdict, None, tuple(context.notes), time.perf_counter() - start))
        graph = after
    return Result(graph, tuple(steps))
