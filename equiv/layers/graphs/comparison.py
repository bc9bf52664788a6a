"""Two graphs on the same samples: pairs their inputs and outputs, matches the rest, and sums up the measures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from tempfile import TemporaryFile

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.flattening import flatten
from npulab.equiv.layers.graphs.leaps import find_leap
from npulab.equiv.layers.graphs.matching import match_values
from npulab.equiv.layers.graphs.measuring import Measured, measure
from npulab.equiv.layers.graphs.reference import Match, Reference
from npulab.equiv.layers.graphs.result import Diff
from npulab.equiv.layers.rows import Layers, listed
from npulab.equiv.verdict import Location
from npulab.interp import running
from npulab.interp.backend.feeds import read_feeds
from npulab.ir import Array, Graph, Value
from npulab.ir.analysis.labels import untied
from npulab.ir.core import dtypes
from npulab.support.errors import InputError


def compare_layers(
    reference: Graph,
    candidate: Graph,
    samples: Sequence[Mapping[str, Array]],
    progress: Callable[[str], None] = lambda line: None,
) -> Diff:
    """Both graphs must be able to run, and each sample must have all the reference's inputs."""
    inputs, outputs = _inputs(reference, candidate), _outputs(reference, candidate)
    notes = []
    if lone := [v.name for v in reference.outputs if v.name not in outputs.values()] + [
        v.name for v in candidate.outputs if v.name not in outputs
    ]:
        notes.append(f"only one graph has the output {listed(lone)}")
    totals: dict[tuple[str, str | None], Measured] = {}
    matchings: dict[object, dict[str, Match]] = {}
    for number, sample in enumerate(samples, 1):
        with running(), TemporaryFile() as spill:
            feeds = _converted(candidate, {own: sample[name] for own, name in inputs.items()})
            values, flattened = Reference(flatten(reference, sample), sample, spill), flatten(candidate, feeds)
            if not all(np.isfinite(values[name]).all() for name in outputs.values()):
                notes.append(f"the reference itself gives infinity or NaN on sample {number}")
            # Which values look alike depends on the sizes too: a transpose of one row is a reshape.
            key = (
                values.flattened.route,
                flattened.route,
                tuple(tuple(size == 1 for size in array.shape) for array in sample.values()),
            )
            if key not in matchings:
                matchings[key] = match_values(values, flattened, feeds, inputs | outputs, progress)
            matches = matchings[key] | {own: Match(name) for own, name in outputs.items()}
            for measured in measure(values, flattened, feeds, matches, progress):
                pair = measured.row.value, measured.row.reference_value
                totals[pair] = totals[pair] + measured if pair in totals else measured
    rows = Layers(each.filled_row() for each in totals.values())
    errors = dict.fromkeys(outputs, 0.0) | {row.value: row.error or 0.0 for row in rows if row.value in outputs}
    # Past 1, all of a value is lost, and no more than that can reach the outputs.
    if min(max(row.added or 0 for row in rows), 1) > tuning.ABSORBED * max(*errors.values(), tuning.LEAST_GAP):
        notes.append("next to nothing of the largest added error reaches the outputs")
    leap = find_leap(totals.values(), max(errors, key=errors.__getitem__))
    notes += [str(leap)] if leap else []
    return Diff(errors, rows, _location(rows, reference), len(samples), leap and leap.row, notes=tuple(notes))


def _location(rows: Layers, reference: Graph) -> Location | None:
    worst = max(rows, key=lambda row: row.added or 0)
    if not worst.added:
        return None
    before_op = next((node.op for node in reference.nodes if node.name == worst.reference_node), "")
    return Location(worst.node or worst.value, worst.op, worst.value, worst.reference_node, before_op, worst.inner)


def _paired(reference: Sequence[Value], candidate: Sequence[Value]) -> dict[str, str]:
    """The reference's name for each of the candidate's: its own, or else the one that is left in the same place."""
    theirs, ours = ([value.name for value in values] for values in (reference, candidate))
    left, right = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
    renamed = dict(zip(left, right)) if len(left) == len(right) else {}
    return {name: renamed.get(name, name) for name in ours if name in theirs or name in renamed}


def _inputs(reference: Graph, candidate: Graph) -> dict[str, str]:
    shared = {value.name for value in reference.inputs} & {value.name for value in candidate.inputs}
    inputs = _paired(
        *(
            [v for v in graph.inputs if v.name in shared or v.name not in graph.defaults]
            for graph in (reference, candidate)
        )
    )
    if lacking := [v.name for v in candidate.inputs if v.name not in inputs and v.name not in candidate.defaults]:
        raise InputError(f"only the candidate has the input {lacking[0]!r}")
    return inputs


def _outputs(reference: Graph, candidate: Graph) -> dict[str, str]:
    if not (outputs := _paired(reference.outputs, candidate.outputs)):
        names = (listed([value.name for value in graph.outputs]) for graph in (reference, candidate))
        raise InputError(
            "the graphs have no output in common: the reference gives {}, and the candidate {}".format(*names)
        )
    return outputs


def _converted(graph: Graph, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Floats are rounded to the graph's own dtypes. Integers may change their width."""
    feeds = {}
    for name, array in arrays.items():
        dtype = graph.values[name].dtype
        feeds[name] = array.astype(dtype, copy=False)
        if dtype not in dtypes.FLOATS and not np.array_equal(feeds[name], array):
            raise InputError(
                f"the candidate's input {name!r} is {dtype.name}, which cannot hold the reference's numbers"
            )
    try:
        return read_feeds(untied(graph), feeds)
    except InputError as error:
        raise InputError(f"the candidate does not take the reference's inputs: {error}") from None
