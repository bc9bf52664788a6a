"""Measurements as the fit takes them: the rows of a file of kernels, and graphs that were timed as a whole."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real

from npulab.hw_model.fit.fitting import Part, Sample
from npulab.hw_model.fit.measurements import Measurement, Shapes
from npulab.hw_model.fit.vendor_ops import launch_of
from npulab.hw_model.report import Estimate
from npulab.hw_model.target.chip import Chip
from npulab.hw_model.target.chip_file import built_in_name, load_chip
from npulab.hw_model.templates.search import price
from npulab.hw_model.templates.template import template_of
from npulab.hw_model.templates.work import Work
from npulab.support.errors import InputError, NpulabError, UnsupportedError


@dataclass(frozen=True)
class Timed:
    """How long a graph took. `estimate` says which kernels it ran, and what L2 held for each."""

    estimate: Estimate
    duration_us: float
    source: str = ""
    # The name of a whole model. Its runs are held out together, and their error is not put down to any one kernel.
    model: str = ""
    group: Hashable = None  # other graphs to hold out together, if not those with a like longest kernel

    def __post_init__(self) -> None:
        if not isinstance(self.estimate, Estimate) or not self.estimate.kernels:
            raise InputError("Timed takes what estimate returned for a graph with a kernel, and then its duration")
        if not isinstance(self.duration_us, Real) or not 0 < self.duration_us < math.inf:
            raise InputError(f"the duration must be a number of microseconds, not {self.duration_us!r}")


@dataclass(frozen=True)
class Labelled:
    """A sample, with what a report says of it."""

    sample: Sample
    source: str
    op: str
    shapes: Shapes
    is_model: bool = False


def of_estimate(timed: Timed) -> Labelled:
    if not isinstance(timed, Timed):
        raise InputError(f"timed takes Timed(estimate, duration_us) for each graph, not {type(timed).__name__}")
    cost, parts, fixed_us = timed.estimate, [], 0.0
    # A conversion of layout may outlast the cube kernel that it serves, which is still what was measured.
    kernels = sorted(
        cost.kernels, key=lambda k: (not template_of(k.cost.work).cube_flops(k.cost.work, cost.chip), -k.latency_us)
    )
    for kernel in kernels:
        if price(kernel.cost.work, cost.chip, warm=kernel.warm).latency_us == kernel.cost.latency_us:
            parts.append(Part(kernel.kind, kernel.cost.work, kernel.warm, kernel.runs))
        else:  # it has a tiling or a rule of its own
            fixed_us += kernel.latency_us
    if not parts:
        raise InputError(f"no coefficient bears on the time of {cost.graph.name!r}")
    sample = Sample(tuple(parts), float(timed.duration_us), timed.group or timed.model or None, fixed_us)
    shapes = tuple(value.type.static_shape for value in cost.graph.inputs)
    return Labelled(sample, timed.source, timed.model or kernels[0].op, shapes, bool(timed.model))


def split_rows(
    rows: Iterable[Measurement], chip: Chip, sources: Mapping[str, str], skipped: Counter[str]
) -> tuple[list[Measurement], dict[str, list[Measurement]]]:
    """The rows to fit, and those that test transfer by chip: other sources, and other bins of the same design."""
    own: list[Measurement] = []
    others: dict[str, list[Measurement]] = defaultdict(list)
    plain_name = chip.name.partition(",")[0]
    for row in rows:
        name = built_in_name(row.chip)
        if not row.chip or (name or row.chip.lower()) == (built_in_name(plain_name) or plain_name.lower()):
            (own if not sources or row.source in sources else others[""]).append(row)
        elif name and load_chip(name).buffers == chip.buffers:
            others[name].append(row)
        else:
            skipped[f"on {row.chip}"] += 1
    return own, others


def of_rows(
    rows: Iterable[Measurement], chip: Chip, sources: Mapping[str, str], cache: str, skipped: Counter[str]
) -> list[Labelled]:
    found = []
    for row in rows:
        try:
            launch = launch_of(row)
        except UnsupportedError as error:
            skipped[error.missing[0]] += 1
        except (NpulabError, TypeError):  # the row's attributes are anything that JSON can hold
            skipped[f"{row.op} that is not understood"] += 1
        else:
            part = Part(launch.kind, launch.work, _warm(launch.work, sources.get(row.source, cache), chip))
            found.append(Labelled(Sample((part,), row.duration_us), row.source, row.op, row.input_shapes))
    return found


def _warm(work: Work, state: str, chip: Chip) -> tuple[float, ...]:
    sizes = work.read_bytes
    if state.startswith("loop:"):
        fits = sum(sizes[:1]) + int(state.removeprefix("loop:")) * sum(sizes[1:]) <= chip.l2_bytes
        return (float(fits),) * len(sizes)
    if state == "network":  # what an earlier kernel made, with as much again in between; a weight is cold
        held = float(2 * (sum(sizes) + work.written_bytes) <= chip.l2_bytes)
        return tuple(0.0 if index in template_of(work).weight_reads else held for index in range(len(sizes)))
    return (float(state == "warm"),) * len(sizes)
