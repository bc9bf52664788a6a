"""Runs passes on many graphs, and keeps one small example of each distinct failure."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real
from pathlib import Path

from npulab.equiv.inputs.settings import Settings
from npulab.fuzz.bug_report import report_files
from npulab.fuzz.findings import Campaign, Finding
from npulab.fuzz.onnx_function import OnnxFunction, onnx_pass
from npulab.fuzz.shrinking import shrink
from npulab.fuzz.trial import Trial
from npulab.hw_model import ChipLike, load_chip
from npulab.interp.step.nodes import require_runnable
from npulab.ir import LEVELS, Graph, Shapes, bind_symbols, verify
from npulab.passes.pipeline import PassLike, load_object, resolve
from npulab.support.errors import InputError, OutputError
from npulab.support.files import PathLike
from npulab.support.guard import require_folder, require_writable
from npulab.support.workers import ExecutorLike, Lost, run_cases

_MOST_CASES = 10_000_000
# Each attempt at shrinking a graph that kills its worker starts a process.
_ATTEMPTS_AFTER_A_DEATH = 8


def run_campaign(
    passes: Iterable[PassLike] | PassLike | None = None,
    count: int = 200,
    seed: int = 0,
    *,
    onnx: OnnxFunction | str | None = None,
    models: Iterable[Graph] | Graph = (),
    folder: PathLike | None = None,
    executor: ExecutorLike = None,
    to: str = "graph",
    chip: ChipLike = "910b2",
    shapes: Shapes | None = None,
    special_values: bool = False,
    timeout: float = 600,
    progress: Callable[[Campaign], None] | None = None,
) -> Campaign:
    """Run `passes`, as `optimize` takes them, on `count` random graphs or on mutants of `models`, and check them.

    `onnx` tests a function from ModelProto to ModelProto instead. Each distinct failure is reduced, and saved in
    `folder` as soon as it is found. `executor` is a number of local processes, a `concurrent.futures` executor or a
    Dask scheduler's address. A local process has `timeout` seconds for a case. Ctrl-C gives what was found so far.
    """
    Settings(seed=seed)
    if not isinstance(count, int) or not 0 < count <= _MOST_CASES:
        raise InputError(f"the count must be a whole number from 1 to {_MOST_CASES:,}, not {count!r}")
    if not (isinstance(timeout, Real) and 0 < timeout < 1e6):
        raise InputError(f"the timeout must be a positive number of seconds below a million, not {timeout!r}")
    if to not in LEVELS:
        raise InputError(f"the level must be one of {', '.join(LEVELS)}, not {to!r}")
    subject, graphs = _subject(passes, onnx), _models(models, shapes or {})
    trial = Trial(subject, graphs, seed, to, load_chip(chip), shapes or {}, special_values, onnx is not None)
    ledger = _Ledger(trial, count, None if folder is None else require_folder(folder), progress)
    try:
        run_cases(trial, {case: case for case in range(count)}, ledger.enter, executor, timeout)
        for key in sorted(ledger.deaths):
            ledger.keep(_reduced_death(ledger.findings[key], trial, timeout))
    except KeyboardInterrupt:
        return replace(ledger.campaign(), interrupted=True)
    return ledger.campaign()


def _subject(passes: Iterable[PassLike] | PassLike | None, onnx: OnnxFunction | str | None) -> list[PassLike] | None:
    """Names are looked up here, so that a wrong one is refused at once and workers need none of the user's files."""
    if onnx is None:
        if passes is None:
            return None
        listed = passes if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
        return [each for choice in listed for each in ([choice] if choice == "default" else resolve(choice, list))]
    if passes is not None:
        raise InputError("a campaign tests either passes or an ONNX function, not both")
    function = load_object(onnx) if isinstance(onnx, str) and ":" in onnx else onnx
    if not callable(function):
        raise InputError(f"{onnx!r} is no function; name one as FILE.py:NAME or module:NAME")
    return [onnx_pass(function)]


def _models(models: Iterable[Graph] | Graph, shapes: Shapes) -> list[Graph]:
    graphs = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    for graph in graphs:
        verify(graph)
        require_runnable(graph)
        bind_symbols(graph, {value.name: shapes[value.name] for value in graph.inputs if value.name in shapes})
    if unknown := shapes.keys() - {value.name for graph in graphs for value in graph.inputs}:
        raise InputError(f"a shape is given for {min(unknown)!r}, but no model to mutate has such an input")
    return graphs


class _Ledger:
    """Gathers outcomes so that the order in which they come plays no part."""

    def __init__(
        self, trial: Trial, planned: int, folder: Path | None, progress: Callable[[Campaign], None] | None
    ) -> None:
        self.trial, self.planned, self.folder, self.progress = trial, planned, folder, progress
        self.counts: Counter[str] = Counter()
        self.findings: dict[tuple[str, ...], Finding] = {}
        self.deaths: set[tuple[str, ...]] = set()

    def enter(self, case: int, outcome: Finding | Lost | str) -> None:
        if isinstance(outcome, Lost):
            key = ("lost", outcome.reason)
            self.deaths |= {key} if outcome.has_died else set()
            outcome = Finding("lost", "", outcome.reason, self.trial.graph(case), (case,), key)
        self.counts[outcome if isinstance(outcome, str) else outcome.kind] += 1
        if isinstance(outcome, Finding):
            known = self.findings.get(outcome.key)
            cases = tuple(sorted((case, *(known.cases if known else ()))))
            if known and case != cases[0]:
                self.findings[known.key] = replace(known, cases=cases)
            else:
                self.keep(replace(outcome, cases=cases))
        if self.progress:
            self.progress(self.campaign())

    def keep(self, finding: Finding) -> None:
        self.findings[finding.key] = finding
        if self.folder:
            folder = self.folder / finding.name
            try:
                require_writable(*filter(Path.exists, map(folder.joinpath, report_files(("graph", "before", "after")))))
            except OutputError as error:  # as where a finding is replayed from its own folder
                warnings.warn(f"{folder} stays as it is: {error}", stacklevel=1)
            else:
                finding.save(folder)

    def campaign(self) -> Campaign:
        findings = tuple(sorted(self.findings.values(), key=lambda finding: finding.cases))
        counts = dict(sorted(self.counts.items(), key=lambda item: (-item[1], item[0])))
        return Campaign(self.trial.seed, self.planned, counts, findings, self.folder)


def _reduced_death(finding: Finding, trial: Trial, timeout: float) -> Finding:
    def still_dies(graph: Graph) -> bool:
        results: dict[int, object] = {}
        run_cases(lambda graph: bool(trial.outcome(graph)), {0: graph}, results.__setitem__, 1, timeout)
        return results[0] == Lost(finding.reason, has_died=True)

    return replace(finding, graph=shrink(finding.graph, still_dies, _ATTEMPTS_AFTER_A_DEATH))
