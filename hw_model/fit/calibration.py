"""Calibrates a chip on a file of measured kernels, and reports the error that is left."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npulab.hw_model.fit.fitting import FOLDS, Part, Sample, fit, predict
from npulab.hw_model.fit.measurements import read_measurements
from npulab.hw_model.fit.samples import Labelled, Timed, of_estimate, of_rows, split_rows
from npulab.hw_model.target.chip import Accuracy, Chip
from npulab.hw_model.target.chip_file import ChipLike, load_chip
from npulab.hw_model.templates.template import template_of
from npulab.hw_model.templates.trust import WHOLE_MODEL, is_batched, main_dtype, spread_of, tensor_bytes, trust
from npulab.support.errors import InputError
from npulab.support.files import PathLike
from npulab.support.table import Table
from npulab.support.text import printable

CROSS_VALIDATED, TRANSFER = "cross-validated", "transfer"
# Fewer kernels of a dtype than this say nothing about it.
_ENOUGH = 3
_SMALLEST = 30
# Of kernels that were timed together, those with this part of the time count as measured.
_LARGE_PART = 0.25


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
        columns = "test", "source", "chip", "kind"
        groups: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for point in self.points:
            groups[tuple(point[name] for name in columns)].append(point["error_percent"])
        return Table(dict(zip(columns, key)) | _summary(errors) for key, errors in sorted(groups.items()))

    def to_dict(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            "coefficients": dict(self.chip.coefficients),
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
    path: PathLike | None = None,
    chip: ChipLike = "910b2",
    sources: Mapping[str, str] | None = None,
    cache: str = "network",
    refine: bool = False,
    *,
    timed: Iterable[Timed] = (),
) -> Calibration:
    """Fit the chip's coefficients to a table of kernels, or to a profiler's op_summary or kernel_details file.

    `cache` says what L2 held: "cold", "warm", "network" (activations, if they fit) or "loop:N" (everything, if one
    input and N weights fit). `sources` maps the sources to fit to their cache states; the others then test transfer.
    The fit starts from neutral priors, or with `refine` from the chip's own coefficients.
    `timed` adds graphs that were timed as a whole.
    """
    if not isinstance(sources, Mapping | None):
        raise InputError(f'sources maps names to cache states, as in {{"mine": "cold"}}, and cannot be {sources!r}')
    chip, sources = load_chip(chip), dict(sources or {})
    for state in (cache, *sources.values()):
        if not re.fullmatch(r"cold|warm|network|loop:[0-9]{1,9}", state):
            raise InputError(f"a cache state is cold, warm, network or loop:N, not {state!r}")
    rows, skipped = read_measurements(path) if path is not None else ([], Counter[str]())
    if unknown := sources.keys() - (present := {row.source for row in rows}):
        raise InputError(f"{path} has no source {min(unknown)!r}; it has {', '.join(sorted(present - {''})) or 'none'}")
    own, others = split_rows(rows, chip, sources, skipped)
    measured = of_rows(own, chip, sources, cache, skipped)
    advice = []
    if not sources and len(pooled := {each.source for each in measured}) > 1:
        advice.append(f"{len(pooled)} sources were fitted as one, with the cache state {cache}; see --source.")
    graphs = [of_estimate(each) for each in timed]
    names = [*(sources or [Path(path).name] if path else ()), *(each.source or "timed graphs" for each in graphs)]
    if not (measured := measured + graphs):
        reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.items())
        lack = f"{path} has no kernel" if path else "there is neither a file nor a timed graph"
        raise InputError(f"{lack} to fit {chip.name} to" + (f"; left out: {reasons}" if reasons else ""))

    origin = f"npulab calibrate, on {len(measured)} measurements of {', '.join(dict.fromkeys(names))}"
    given = chip
    chip, held_out = fit([each.sample for each in measured], given, refine)
    templates = {template_of(part.work) for each in measured for part in each.sample.parts}
    moved = {WHOLE_MODEL, *(kind for template in templates for kind in template.kinds or [template.name])}
    kept = [entry for entry in given.accuracy if given.fitted_on == given.name and entry.kind not in moved]
    accuracy = (*kept, *_accuracy(chip, measured, held_out))
    chip = replace(chip, fitted_on=chip.name, accuracy=accuracy, sources={**chip.sources, "coefficients": origin})
    points = Table(_point(CROSS_VALIDATED, chip, each, time) for each, time in zip(measured, held_out))
    if given.sources.get("coefficients") != origin:  # else it has seen these rows
        advice += _if_worse(points, measured, given, refine)
    elif refine:
        advice.append("These errors are too low: the fit started from one to these same rows.")

    for name, group in others.items():
        target = replace(load_chip(name), coefficients=chip.coefficients) if name else chip
        for each in of_rows(group, target, sources, cache, skipped):
            points.append(_point(TRANSFER, target, each, predict(each.sample, target)))
    return Calibration(chip, points, dict(skipped), tuple(advice))


def _if_worse(fitted: Table, measured: Sequence[Labelled], given: Chip, refine: bool) -> Iterator[str]:
    for name in dict.fromkeys(each.sample.template.name for each in measured):
        pairs = [(point, each) for point, each in zip(fitted, measured) if each.sample.template.name == name]
        old = _summary([100 * (predict(each.sample, given) / each.sample.duration_us - 1) for _, each in pairs])
        new = _summary([point["error_percent"] for point, _ in pairs])
        if new["median"] > old["median"]:
            remedy = "measure more kernels" + ("" if refine else ", or try --refine")
            yield (
                f"On {name} kernels the median error is {new['median']}%, "
                f"and {given.name} as it was gets {old['median']}%: {remedy}."
            )


def _point(test: str, chip: Chip, measured: Labelled, predicted_us: float) -> dict[str, Any]:
    sample = measured.sample
    return {
        "test": test,
        "source": measured.source,
        "chip": chip.name,
        "op": measured.op,
        "kind": WHOLE_MODEL if measured.is_model else sample.parts[0].kind,
        "dtype": main_dtype(sample.parts[0].work),
        "shapes": "; ".join("x".join(map(str, shape)) or "1" for shape in measured.shapes),
        "group": sample.group_name,
        "bytes": _bytes(sample.parts),
        "batched": is_batched(sample.parts[0].work),
        "measured_us": sample.duration_us,
        "predicted_us": predicted_us,
        "interval_error": _interval_error(chip, measured),
        "error_percent": 100 * (predicted_us / sample.duration_us - 1),
    }


def _interval_error(chip: Chip, measured: Labelled) -> float:
    """How far the chip's 80% interval reaches for such a graph, in log time."""
    if measured.is_model:
        return next((spread_of(entry) for entry in chip.accuracy if entry.kind == WHOLE_MODEL), 0.0)
    return trust(chip, *measured.sample.parts[0][:2]).error


def _bytes(parts: Iterable[Part]) -> int:
    return sum(tensor_bytes(part.work) * part.runs for part in parts)


def _summary(errors: Sequence[float]) -> dict[str, Any]:
    median, p90 = np.percentile(np.abs(errors), [50, 90])
    return {"rows": len(errors), "median": round(float(median), 1), "p90": round(float(p90), 1)}


class _Credit(NamedTuple):
    """What one measurement says about one kind of kernel."""

    dtype: str
    nbytes: int
    is_batched: bool
    ratio: float  # of the predicted time to the measured one


def _accuracy(chip: Chip, measured: Sequence[Labelled], held_out: Sequence[float]) -> Iterator[Accuracy]:
    """On the cube each dtype has a rate of its own, and so its own error."""
    groups: dict[tuple[str, str], list[_Credit]] = defaultdict(list)
    for each, time in zip(measured, held_out):
        parts, ratio = each.sample.parts, time / each.sample.duration_us
        if each.is_model:
            groups[WHOLE_MODEL, ""].append(_Credit(main_dtype(parts[0].work), _bytes(parts), False, ratio))
        for part in () if each.is_model else parts:
            if part is parts[0] or predict(Sample((part,), time), chip) >= _LARGE_PART * time:
                dtype, on_cube = main_dtype(part.work), template_of(part.work).cube_flops(part.work, chip)
                credit = _Credit(dtype, tensor_bytes(part.work), is_batched(part.work), ratio)
                groups[part.kind, dtype if on_cube else ""].append(credit)
    for kind, credits in ((kind, each) for (kind, _), found in sorted(groups.items()) for each in _by_size(found)):
        dtypes, sizes, batched, ratios = zip(*credits)
        if known := tuple(sorted(dtype for dtype, count in Counter(dtypes).items() if count >= _ENOUGH)):
            yield Accuracy(
                kind,
                known,
                **_summary(100 * (np.array(ratios) - 1)),
                least_bytes=min(sizes),
                most_bytes=max(sizes),
                batched=sum(batched) >= _ENOUGH,
                spread=round(float(np.percentile(np.abs(np.log(ratios)), 80)), 3),
            )


def _by_size(credits: list[_Credit]) -> list[list[_Credit]]:
    """The smallest kernels are mostly overhead, and err more. Where there are many, they get an error of their own."""
    credits = sorted(credits, key=lambda credit: credit.nbytes)
    return [credits[:_SMALLEST], credits[_SMALLEST:]] if len(credits) >= 5 * _SMALLEST else [credits]
