"""Calibrates a chip on a file of measured kernels, and reports the error that is left."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from npulab.hw_model.fit.fitting import FOLDS, Sample, fit, predict
from npulab.hw_model.fit.measurements import Measurement, read_measurements
from npulab.hw_model.fit.vendor_ops import launch_of
from npulab.hw_model.target.chip import Accuracy, Chip
from npulab.hw_model.target.chip_file import ChipLike, built_in_name, load_chip
from npulab.hw_model.templates.trust import is_batched, main_dtype, tensor_bytes
from npulab.hw_model.templates.work import Matmul, Work
from npulab.support.errors import InputError, NpulabError, UnsupportedError
from npulab.support.files import PathLike
from npulab.support.table import Table
from npulab.support.text import printable

CROSS_VALIDATED, TRANSFER = "cross-validated", "transfer"
# Fewer kernels of a dtype than this say nothing about it.
_ENOUGH = 3
_CUBE_KINDS = ("matmul", "convolution")


@dataclass(frozen=True, repr=False)
class Calibration:
    chip: Chip
    # A row for each kernel. No prediction comes from a fit that saw the kernel.
    points: Table
    skipped: Mapping[str, int]  # how many rows were left out, by reason
    advice: tuple[str, ...] = ()

    @property
    def errors(self) -> Table:
        """The absolute error in percent, by source and kind of kernel."""
        groups = _grouped(self.points, "test", "source", "chip", "kind")
        return Table(
            dict(zip(("test", "source", "chip", "kind"), key)) | _summary(points) for key, points in groups.items()
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            "coefficients": asdict(self.chip.coefficients),
            "errors": self.errors,
            "skipped": dict(self.skipped),
            "advice": list(self.advice),
            "points": self.points,
        }

    def _notes(self) -> list[str]:
        left_out = ", ".join(f"{count} {reason}" for reason, count in self.skipped.items())
        return [
            f"Absolute error in percent. Cross-validation holds out whole shapes, in {FOLDS} folds.",
            *([printable(f"Left out: {left_out}.")] if left_out else []),
            *map(printable, self.advice),
        ]

    def __str__(self) -> str:
        return "\n".join([str(self.errors), "", *self._notes()])

    def __repr__(self) -> str:
        return f"<Calibration of {printable(self.chip.name)} on {len(self.points)} kernels>"

    def _repr_html_(self) -> str:
        return f"<div>{self.errors._repr_html_()}<p>{'<br>'.join(map(escape, self._notes()))}</p></div>"


def calibrate(
    path: PathLike,
    chip: ChipLike = "910b2",
    sources: Mapping[str, str] | None = None,
    cache: str = "network",
    refine: bool = False,
) -> Calibration:
    """Fit the chip's coefficients to a table of kernels, or to a profiler's op_summary or kernel_details file.

    `cache` says what L2 held: "cold", "warm", "network" (activations, if they fit) or "loop:N" (everything, if one
    input and N weights fit). `sources` maps the sources to fit to their cache states; the others then test transfer.
    The fit starts from neutral priors, or with `refine` from the chip's own coefficients.
    """
    if not isinstance(sources, Mapping | None):
        raise InputError(f'sources maps names to cache states, as in {{"mine": "cold"}}, and cannot be {sources!r}')
    chip, sources = load_chip(chip), dict(sources or {})
    for state in (cache, *sources.values()):
        if not re.fullmatch(r"cold|warm|network|loop:[0-9]{1,9}", state):
            raise InputError(f"a cache state is cold, warm, network or loop:N, not {state!r}")
    rows, skipped = read_measurements(path)
    if unknown := sources.keys() - (present := {row.source for row in rows}):
        raise InputError(f"{path} has no source {min(unknown)!r}; it has {', '.join(sorted(present - {''})) or 'none'}")
    own, others = _split(rows, chip, sources, skipped)
    samples = _samples(own, chip, sources, cache, skipped)
    if not samples:
        reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.items())
        raise InputError(f"{path} has no kernel to fit {chip.name} to" + (f"; left out: {reasons}" if reasons else ""))

    origin = f"npulab calibrate, on {len(samples)} kernels of {', '.join(sources) or Path(path).name}"
    points, advice, given = Table(), [], chip
    accuracy = list(chip.accuracy) if chip.fitted_on == chip.name else []
    if not sources and len(pooled := {row.source for row in samples}) > 1:
        advice.append(f"{len(pooled)} sources were fitted as one, with the cache state {cache}; see --source.")
    for unit in ("cube", "vector"):
        if chosen := {row: sample for row, sample in samples.items() if sample.unit == unit}:
            chip, held_out = fit(list(chosen.values()), chip, refine)
            fresh = Table(_point(CROSS_VALIDATED, chip, *pair, time) for pair, time in zip(chosen.items(), held_out))
            points += fresh
            accuracy = [entry for entry in accuracy if (entry.kind in _CUBE_KINDS) != (unit == "cube")]
            accuracy += _accuracy(fresh)
            if given.sources.get("coefficients") != origin:  # else it has seen these rows
                advice += _if_worse(unit, fresh, chosen, given, refine)
            elif refine:
                advice.append(f"The {unit} unit's error is too low: the fit started from one to these same rows.")
    credit = {**chip.sources, "coefficients": origin}
    chip = replace(chip, fitted_on=chip.name, accuracy=tuple(accuracy), sources=credit)

    for name, group in others.items():
        target = replace(load_chip(name), coefficients=chip.coefficients) if name else chip
        for row, sample in _samples(group, target, sources, cache, skipped).items():
            points.append(_point(TRANSFER, target, row, sample, predict(sample, target)))
    return Calibration(chip, points, dict(skipped), tuple(advice))


def _if_worse(unit: str, fitted: Table, samples: Mapping[Measurement, Sample], given: Chip, refine: bool) -> list[str]:
    before = Table(_point(TRANSFER, given, row, sample, predict(sample, given)) for row, sample in samples.items())
    old, new = _summary(before)["median"], _summary(fitted)["median"]
    remedy = "measure more kernels" + ("" if refine else ", or try --refine")
    worse = f"On the {unit} unit the median error is {new}%, and {given.name} as it was gets {old}%: {remedy}."
    return [worse] if new > old else []


def _split(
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


def _samples(
    rows: Iterable[Measurement], chip: Chip, sources: Mapping[str, str], cache: str, skipped: Counter[str]
) -> dict[Measurement, Sample]:
    samples = {}
    for row in rows:
        try:
            launch = launch_of(row)
        except UnsupportedError as error:
            skipped[error.missing[0]] += 1
        except (NpulabError, TypeError):  # the row's attributes are anything that JSON can hold
            skipped[f"{row.op} that is not understood"] += 1
        else:
            warm = _warm(launch.work, sources.get(row.source, cache), chip)
            samples[row] = Sample(launch.kind, launch.work, warm, row.duration_us)
    return samples


def _warm(work: Work, state: str, chip: Chip) -> tuple[float, ...]:
    sizes = work.read_bytes
    if state.startswith("loop:"):
        fits = sum(sizes[:1]) + int(state.removeprefix("loop:")) * sum(sizes[1:]) <= chip.l2_bytes
        return (float(fits),) * len(sizes)
    if state == "network":  # what an earlier kernel made, with as much again in between; a weight is cold
        held = float(2 * (sum(sizes) + work.written_bytes) <= chip.l2_bytes)
        return (held, 0.0) if isinstance(work, Matmul) else (held,) * len(sizes)
    return (float(state == "warm"),) * len(sizes)


def _point(test: str, chip: Chip, row: Measurement, sample: Sample, predicted_us: float) -> dict[str, Any]:
    return {
        "test": test,
        "source": row.source,
        "chip": chip.name,
        "op": row.op,
        "kind": sample.kind,
        "dtype": main_dtype(sample.work),
        "shapes": "; ".join("x".join(map(str, shape)) or "1" for shape in row.input_shapes),
        "bytes": tensor_bytes(sample.work),
        "batched": is_batched(sample.work),
        "measured_us": row.duration_us,
        "predicted_us": predicted_us,
        "error_percent": 100 * (predicted_us / row.duration_us - 1),
    }


def _grouped(points: Table, *columns: str) -> dict[tuple[str, ...], Table]:
    groups: dict[tuple[str, ...], Table] = defaultdict(Table)
    for point in points:
        groups[tuple(point[name] for name in columns)].append(point)
    return dict(sorted(groups.items()))


def _summary(points: Table) -> dict[str, Any]:
    median, p90 = np.percentile([abs(point["error_percent"]) for point in points], [50, 90])
    return {"rows": len(points), "median": round(float(median), 1), "p90": round(float(p90), 1)}


def _accuracy(points: Table) -> tuple[Accuracy, ...]:
    """On the cube each dtype has a rate of its own, and so its own error."""

    def entry(kind: str, dtypes: tuple[str, ...], rows: Table) -> Accuracy:
        sizes, batched = [row["bytes"] for row in rows], sum(row["batched"] for row in rows) >= _ENOUGH
        return Accuracy(kind, dtypes, **_summary(rows), least_bytes=min(sizes), most_bytes=max(sizes), batched=batched)

    entries = []
    for (kind,), group in _grouped(points, "kind").items():
        by_dtype = {key[0]: rows for key, rows in _grouped(group, "dtype").items() if len(rows) >= _ENOUGH}
        if kind in _CUBE_KINDS:
            entries += [entry(kind, (dtype,), rows) for dtype, rows in by_dtype.items()]
        elif by_dtype:
            entries.append(entry(kind, tuple(by_dtype), group))
    return tuple(entries)
