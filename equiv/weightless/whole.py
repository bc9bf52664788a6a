"""Runs the whole graphs side by side on made-up weights: to confirm a difference, and to end a check."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from npulab.equiv import tuning
from npulab.equiv.decide.comparison import compare, compare_ends
from npulab.equiv.decide.verdicts import Evidence, evidence_in
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ORDINARY
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.settings import Settings
from npulab.equiv.inputs.sizes import Sizes, sizes_from, symbols_of
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.band import VISIBLE, relative_error
from npulab.equiv.numeric.deadline import until
from npulab.equiv.numeric.judge import Rules
from npulab.equiv.verdict import Verdict
from npulab.equiv.weightless.draws import scaled
from npulab.equiv.weightless.filling import Filled, filled, largest_tensor, unfactored
from npulab.equiv.witness.lift import overlaid
from npulab.ir import Array, Graph
from npulab.support.errors import LimitError


@dataclass(frozen=True)
class Whole:
    before: Graph
    after: Graph
    settings: Settings
    rules: Rules
    deadline: float

    def side_by_side(self) -> Verdict:
        """On ordinary inputs and the user's own. Raises LimitError where the graphs are too large even so."""
        graphs, task = self._task()
        if task.whole.before != task.whole.after and task.pool.refusal:
            raise LimitError(f"the first graph ran on no input tried: {task.pool.refusal}")
        verdict = compare_ends(task, self.deadline)
        return _on_made_up(replace(verdict, location=unfactored(verdict.location, graphs)), graphs)

    def showing(self, suspect: Verdict, part: Graph, feeding: Collection[str]) -> Verdict | None:
        """The verdict, if graph inputs and weights are found on which a region's difference reaches the outputs.

        `feeding` names the weights that decide how large the region's operands are. Raises OutOfTimeError.
        """
        with until(self.deadline):
            for gain in tuning.WEIGHT_GAINS if feeding else (1.0,):
                graphs, task = self._task(feeding, gain)
                if task.pool.refusal:
                    continue
                samples = chain(task.pool.everyday, samples_with(task, suspect.counterexample or {}, part))
                if evidence := first_evidence(task, samples, VISIBLE):
                    return _on_made_up(_different(task, evidence, suspect), graphs)
            graphs, task = self._task()
            is_cheap = not task.pool.refusal and task.work(task.whole)(task.pool.small.case.sizes) < tuning.HEAVY_RUN
            if is_cheap and (searched := compare(task, deadline=self.deadline)).status == "different":
                return _on_made_up(replace(searched, location=unfactored(searched.location, graphs)), graphs)
        return None

    def _task(self, weights: Collection[str] = (), gain: float = 1.0) -> tuple[Filled, Task]:
        """Without the user's samples and main size, where those are too dear."""
        graphs = filled(scaled(self.before, weights, gain), scaled(self.after, weights, gain), self.settings.seed)
        for settings in (self.settings, replace(self.settings, shapes=None, inputs=None)):
            task = Task.apart(graphs.before, graphs.after, settings, self.rules)
            if all(_is_affordable(task, sizes) for sizes in given_sizes(self.before, settings)):
                return graphs, task
        raise LimitError("their tensors are too large")


def samples_with(task: Task, found: Mapping[str, Array], source: Graph | None = None) -> Iterator[Sample]:
    """Ordinary values at the sizes on which a part differed, and then its own for the inputs that the task shares."""
    pool, inputs = task.pool, (source or task.before.graph).inputs
    if pool.refusal:
        return
    shown = sizes_from(inputs, {name: array.shape for name, array in found.items()})
    sizes = pool.clamped({name: shown.get(name, size) for name, size in pool.small.case.sizes.items()})
    if start := _is_affordable(task, sizes) and pool.make(Recipe(ORDINARY, sizes)):
        yield start
        arrays = {task.before.terms[name]: array for name, array in found.items() if name in task.before.terms}
        yield from overlaid(task, start, arrays, "values on which a changed region differs")


def first_evidence(task: Task, samples: Iterable[Sample], clarity: float) -> Evidence | None:
    trials = filter(None, (task.on(task.whole, sample) for sample in samples))
    found = filter(None, (evidence_in(task, trial) for trial in trials))
    return next((evidence for evidence in found if evidence.finding.clarity >= clarity), None)


def given_sizes(graph: Graph, settings: Settings) -> list[Sizes]:
    """The main size that the user gave, and those of their samples."""
    own = [{name: array.shape for name, array in sample.items()} for sample in settings.samples(graph)]
    return [settings.main_sizes(graph), *(sizes_from(graph.inputs, shapes) for shapes in own)]


def _is_affordable(task: Task, given: Sizes) -> bool:
    sizes = task.pool.clamped({**dict.fromkeys(symbols_of(task.before.graph.inputs), 2), **given})
    largest = max(largest_tensor(side.graph, sizes) for side in (task.before, task.after))
    return largest <= tuning.LARGEST_TENSOR and task.work(task.whole).trial(sizes) <= tuning.FOR_THE_WHOLE


def _different(task: Task, evidence: Evidence, suspect: Verdict) -> Verdict:
    """The region has shown the place already."""
    finding, case = evidence.finding, evidence.sample.case
    difference, error = finding.difference, float("inf")
    if difference.kind != "error":
        difference = replace(difference, name=task.before.graph.outputs[finding.output].name)
        error = max(map(relative_error, *task.whole.run(case.feeds)))
    feeds = task.before.named(case.feeds)
    return Verdict("different", str(difference), feeds, suspect.location, difference, str(case), error)


def _on_made_up(verdict: Verdict, graphs: Filled) -> Verdict:
    both = (graphs.before, graphs.after) if verdict.counterexample is not None else None
    return replace(verdict, reason=f"on made-up weights, {verdict.reason}", made_up_weights=True, graphs=both)
