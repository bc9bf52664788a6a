"""Sweeps over shapes, chips and chip figures."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from npulab.hw_model.estimator import estimate
from npulab.hw_model.queries import op_graph
from npulab.hw_model.report import Estimate
from npulab.hw_model.target.chip import FIGURES, Chip
from npulab.hw_model.target.chip_file import ChipLike, load_chip
from npulab.ir import Graph, Shapes
from npulab.ir.analysis.weights import without_weights
from npulab.support.errors import InputError, NpulabError
from npulab.support.table import Table
from npulab.support.workers import ExecutorLike, Lost, run_cases

Case = tuple[Callable[..., Estimate], Graph, Chip, Shapes | None, Any]
# Most sweeps end sooner than a process starts.
_SECONDS_WITHOUT_WORKERS = 2.0


def sweep(
    subject: Graph | str,
    shapes: Iterable[Any] | None = None,
    *,
    chips: Iterable[ChipLike] = ("910b2",),
    dtype: Any = None,
    attrs: Mapping[str, Any] | None = None,
    executor: ExecutorLike = None,
    estimator: Callable[..., Estimate] | None = None,
    **figures: Iterable[Any],
) -> Table:
    """A row for every combination of shapes, chip and figures, such as `ub_bytes=["128 KiB", "256 KiB"]`.

    For a graph, each entry of `shapes` maps inputs to shapes, and `dtype` is the precision. For an op, each entry
    lists the operands, as for `estimate_op`. A case that fails has its cause under "error", and Ctrl-C keeps the rows
    that are done. `executor` may also be a Dask scheduler's address, or a number of local processes. By default a
    sweep starts in this process, and a long one goes on in local ones. `estimator` prices a case in place of
    `estimate`.
    """
    subjects = [_subject(subject, entry, dtype, attrs) for entry in _listed("shapes", shapes or [None])]
    if isinstance(subject, Graph):
        light = without_weights(subject)  # pricing needs only their types, so they need not travel to the workers
        subjects = [(labels, light, sizes) for labels, _, sizes in subjects]
    bases = [load_chip(chip) for chip in _listed("chips", chips)]
    grid = [dict(zip(figures, values)) for values in itertools.product(*map(_listed, figures, figures.values()))]
    rows, cases = [], []
    for (labels, graph, sizes), base, changes in itertools.product(subjects, bases, grid):
        chip = load_chip(base, **changes)
        varied = {name: getattr(chip if name in FIGURES else chip.coefficients, name) for name in changes}
        rows.append(labels | {"chip": base.name} | varied)
        cases.append((estimator or estimate, graph, chip, sizes, dtype if isinstance(subject, Graph) else None))
    results: dict[int, dict[str, Any]] = {}
    try:
        _run(cases, executor, results)
    except KeyboardInterrupt:
        warnings.warn(f"the sweep was interrupted after {len(results)} of {len(cases)} cases", stacklevel=2)
    return Table(rows[index] | results[index] for index in sorted(results))


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of what to sweep over, not {values!r}")
    return list(values)


def _subject(subject: Graph | str, entry: Any, dtype: Any, attrs: Any) -> tuple[dict[str, Any], Graph, Any]:
    if isinstance(subject, Graph) and isinstance(entry, Mapping | None):
        return dict(entry or {}), subject, entry
    if isinstance(subject, str) and isinstance(entry, tuple | list):
        graph = op_graph(subject, entry, dtype or "float16", dict(attrs or {}))
        return {f"input{index}": operand for index, operand in enumerate(entry)}, graph, None
    raise InputError("sweep takes a graph with shapes=[{input: shape}, ...], or an op with shapes=[(shape, ...), ...]")


def _evaluate(case: Case) -> dict[str, Any]:
    estimator, graph, chip, shapes, precision = case
    try:
        cost = estimator(graph, chip, shapes, precision=precision)
    except NpulabError as error:
        return {"error": str(error)}
    levels = {kernel.trust.level for kernel in cost.kernels}
    weakest = next((level for level in ("guessed", "extrapolated", "measured") if level in levels), None)
    row: dict[str, Any] = {"latency_us": cost.latency_us, "trust": weakest}
    row |= {f"peak_{name}_bytes": size for name, size in cost.peak_bytes.items()}
    if len(cost.kernels) == 1:
        row |= {"tiling": str(cost.kernels[0].tiling), "bound": cost.kernels[0].cost.bound}
    return row | ({"error": str(cost.misfit)} if cost.misfit else {})


def _run(cases: Sequence[Case], executor: ExecutorLike, results: dict[int, dict[str, Any]]) -> None:
    def keep(index: int, row: dict[str, Any] | Lost) -> None:
        results[index] = {"error": row.reason} if isinstance(row, Lost) else row

    began = time.monotonic()
    while executor is None and len(results) < len(cases) and time.monotonic() - began < _SECONDS_WITHOUT_WORKERS:
        keep(len(results), _evaluate(cases[len(results)]))
    run_cases(_evaluate, {index: case for index, case in enumerate(cases) if index not in results}, keep, executor)
