"""When each pipe is busy, and the same as a trace for Perfetto."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from npulab.hw_model import Estimate, Kernel
from npulab.hw_model.templates.kernel_cost import PIPES
from npulab.support.errors import InputError
from npulab.support.files import PathLike, write_text
from npulab.support.text import printable
from npulab.viz.page import suffix_of

TRACKS = ("kernel", "launch", *PIPES)


class Span(NamedTuple):
    track: str
    kernel: Kernel
    start_us: float
    end_us: float


def require_estimate(cost: object, caller: str) -> None:
    if not isinstance(cost, Estimate):
        raise InputError(f"{caller} takes what npulab.estimate gives, not {type(cost).__name__}")


def spans(cost: Estimate) -> Iterator[Span]:
    """The model says how long a pipe is busy, not when. Loads are put first, stores last, and the rest between."""
    start = 0.0
    for kernel in cost.kernels:
        end, launched = start + kernel.latency_us, start + kernel.cost.launch_us * kernel.runs
        yield Span("kernel", kernel, start, end)
        yield Span("launch", kernel, start, launched)
        busy = {pipe: min(kernel.cost.pipe_us.get(pipe, 0.0) * kernel.runs, end - launched) for pipe in PIPES}
        total, earlier = sum(busy.values()), 0.0
        for pipe, time in busy.items():
            if time > 0:
                wait = (end - launched - time) * min(earlier / (total - time), 1) if earlier and total > time else 0.0
                yield Span(pipe, kernel, launched + wait, launched + wait + time)
            earlier += time
        start = end


def save_trace(cost: Estimate, path: PathLike) -> None:
    """Write the timeline as a .json file in the Trace Event format, which Perfetto and chrome://tracing open."""
    require_estimate(cost, "save_trace")
    suffix_of(path, ".json")

    def about(what: str, track: int, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "pid": 1, "tid": track, "name": what, "args": args}

    events = [about("process_name", 0, name=printable(f"{cost.graph.name} on {cost.chip.name} (estimated)"))]
    for track, name in enumerate(TRACKS, 2):
        events += [about("thread_name", track, name=name), about("thread_sort_index", track, sort_index=track)]
    for name, kernel, start, end in spans(cost):
        # Whole nanoseconds, as Perfetto keeps them, so that neighbours on a track never overlap.
        start, end = round(start, 3), round(end, 3)
        facts = {"op": printable(kernel.op), "tiling": str(kernel.tiling), "bound": kernel.cost.bound}
        facts |= {"shapes": str(kernel.shapes), "runs": str(kernel.runs), "trust": str(kernel.trust)}
        event = {"ph": "X", "pid": 1, "tid": TRACKS.index(name) + 2, "cat": name, "name": printable(kernel.name)}
        events.append(event | {"ts": start, "dur": round(end - start, 3), "args": facts if name == "kernel" else {}})
    write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
