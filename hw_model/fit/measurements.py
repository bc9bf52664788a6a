"""Reads measured kernel durations: a table of our own form, or a CSV that Ascend's profiler wrote."""

from __future__ import annotations

import csv
import io
import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from npulab.support.errors import InputError
from npulab.support.files import PathLike, read_text

Shapes = tuple[tuple[int, ...], ...]
# Each field with the titles that it goes by, without case, spaces or punctuation.
_TITLES = {
    "op": ("op", "optype", "type"),
    "input_shapes": ("inputshapes",),
    "input_dtypes": ("inputdtypes", "inputdatatypes"),
    "output_shapes": ("outputshapes",),
    "output_dtypes": ("outputdtypes", "outputdatatypes"),
    "duration_us": ("durationus", "taskdurationus"),
    "input_formats": ("inputformats",),
    "output_formats": ("outputformats",),
    "core": ("core", "acceleratorcore", "tasktype"),
    "attrs": ("attrs",),
    "chip": ("chip",),
    "source": ("source",),
}
_REQUIRED = ("op", "input_shapes", "input_dtypes", "output_shapes", "duration_us")
_DTYPES = {"float": "float32", "bf16": "bfloat16", "double": "float64", "fp16": "float16", "half": "float16"}
_BLANK = ("", "n/a")
# The cube and the vector cores, alone or mixed, as the profiler's versions name them.
_AI_CORES = re.compile(r"(kernel|mix)?(aic|aiv|aivec|aicore|(ai)?vector(core)?|cube)|mix|kernelmixai[cv]")
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Measurement:
    op: str
    input_shapes: Shapes
    input_dtypes: tuple[str, ...]
    input_formats: tuple[str, ...]
    output_shapes: Shapes
    output_dtypes: tuple[str, ...]
    attrs: str  # a JSON object
    chip: str
    source: str
    duration_us: float
    output_formats: tuple[str, ...] = ()


def read_measurements(path: PathLike) -> tuple[list[Measurement], Counter[str]]:
    """The kernels, with repeats merged by their median, and how many rows were left out for which reason."""
    repeats: dict[Measurement, list[float]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    rows = list(_rows(path))
    signs = {sign for _, cells, _ in rows if (sign := _decimal_sign(cells["duration_us"]))}
    for line, cells, delimiter in rows:
        core = cells["core"].lower()
        if core not in _BLANK and not _AI_CORES.fullmatch(re.sub("[^a-z]", "", core)):
            skipped[f"that ran on {cells['core']}"] += 1  # the AI CPU, the links or another engine
            continue
        if cells["input_shapes"].lower() in _BLANK or cells["output_shapes"].lower() in _BLANK:
            skipped["no shapes"] += 1
            continue
        try:
            row = _measurement(cells, signs or ({",", "."} if delimiter == ";" else {"."}))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        if row.duration_us:
            repeats[replace(row, duration_us=0)].append(row.duration_us)
        else:
            skipped["no duration"] += 1
    if not repeats:
        raise InputError(f"{path} has no row with both shapes and a duration, of a kernel that ran on an AI core")
    return [replace(row, duration_us=statistics.median(times)) for row, times in repeats.items()], skipped


def _rows(path: PathLike) -> Iterator[tuple[int, dict[str, str], str]]:
    lines = io.StringIO(read_text(path)).readlines()
    start, delimiter, columns = _header(path, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [cell.strip() for cell in next(reader)]
        for row in reader:
            cells, line = [cell.strip() for cell in row], start + reader.line_num
            if sum(map(bool, cells)) < 2 or cells == header:  # an empty row, a note, or a second file joined on
                continue
            if len(cells) <= max(columns[name] for name in _REQUIRED) or any(cells[len(header) :]):
                raise InputError(f"{path}, line {line}: it has {len(cells)} cells, and the header has {len(header)}")
            cells += [""] * len(header)
            yield line, defaultdict(str, {name: cells[i].strip('" ') for name, i in columns.items()}), delimiter
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None


def _header(path: PathLike, lines: list[str]) -> tuple[int, str, dict[str, int]]:
    """The header's line, which may lie below a title, its delimiter, and the column of each field."""
    nearest: dict[str, int] = {}
    for number, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            titles = [
                re.sub("[^a-z0-9]", "", re.sub("[\u00b5\u03bc]", "u", cell.lower())) for cell in line.split(delimiter)
            ]
            columns = {name: titles.index(t) for name, known in _TITLES.items() for t in known[::-1] if t in titles}
            if all(name in columns for name in _REQUIRED):
                return number, delimiter, columns
            nearest = max(nearest, columns, key=len)
    missing = ", ".join(name for name in _REQUIRED if name not in nearest)
    raise InputError(f"{path} has no column for {missing}; give a profiler's op_summary or kernel_details, with shapes")


def _measurement(cells: Mapping[str, str], signs: set[str]) -> Measurement:
    def parts(name: str) -> list[str]:
        return [part.strip() for part in cells[name].split(";")] if cells[name] else []

    def dtypes(name: str) -> tuple[str, ...]:
        names = (part.lower().removeprefix("dt_") for part in parts(name))
        return tuple(_DTYPES.get(name, name) for name in names)

    return Measurement(
        op=cells["op"],
        input_shapes=tuple(map(_shape, parts("input_shapes"))),
        input_dtypes=dtypes("input_dtypes"),
        input_formats=tuple(part.upper() for part in parts("input_formats")),
        output_shapes=tuple(map(_shape, parts("output_shapes"))),
        output_dtypes=dtypes("output_dtypes"),
        output_formats=tuple(part.upper() for part in parts("output_formats")),
        attrs=json.dumps(_attrs(cells["attrs"]), sort_keys=True),
        chip=cells["chip"],
        source=cells["source"],
        duration_us=_duration(cells["duration_us"], signs),
    )


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX,\u00d7]\s*", text) if text else []
    if not all(re.fullmatch("-?[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"a shape is written as 8x128 or 8,128, not {text!r}")
    return tuple(map(int, sizes))


def _attrs(text: str) -> Any:
    try:
        attrs = json.loads(text or "{}")
    except (ValueError, RecursionError):
        attrs = None
    if not isinstance(attrs, dict):
        raise InputError(f"attrs must be a JSON object, not {text!r}")
    return attrs


def _decimal_sign(text: str) -> str | None:
    """The sign before the fraction, where the number leaves no doubt."""
    match = re.search(r"([.,])\d+$", text)
    return match[1] if match and not _TWO_WAYS.fullmatch(text) else None


def _duration(text: str, signs: set[str]) -> float:
    """`signs` are the decimal signs that the file may have. Any other could group thousands."""
    if text.lower() in _BLANK:
        return 0.0
    plain = text = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", text)
    if _TWO_WAYS.fullmatch(text) and text[-4] not in signs:
        raise InputError(f"the duration {text!r} can be read in two ways; write all with a point and no grouping")
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+", text):
        plain = text.replace(",", "")
    elif re.fullmatch(r"(\d{1,3}(\.\d{3})+|\d+),\d+", text):
        plain = text.replace(".", "").replace(",", ".")
    try:
        duration = float(plain)
    except ValueError:
        duration = math.nan
    if not 0 <= duration < math.inf:
        raise InputError(f"the duration must be a number of microseconds, not {text!r}")
    return duration
