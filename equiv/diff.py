"""The face of lossy comparison: how far a graph is from its reference, and which layer is to blame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from npulab.equiv.checker import ordinary_inputs
from npulab.equiv.inputs.settings import Inputs, Settings
from npulab.equiv.layers.graphs.comparison import compare_layers
from npulab.equiv.layers.graphs.result import Diff
from npulab.interp.backend.feeds import read_feeds
from npulab.interp.step.nodes import require_runnable
from npulab.ir import Graph, Shapes, verify
from npulab.ir.analysis.labels import untied
from npulab.support.errors import InputError


def diff(
    reference: Graph,
    candidate: Graph,
    inputs: Inputs | None = None,
    *,
    shapes: Shapes | None = None,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> Diff:
    """Measure how far a narrowed or quantized graph is from its reference, and how much of that each layer adds.

    `inputs` is a sample for the reference, or a list of them. Without one, a random sample is drawn from `seed`, in
    `shapes`. `progress` is called with a line for each value.
    """
    for graph in (reference, candidate):
        verify(graph)
        require_runnable(graph)
    samples = [read_feeds(untied(reference), each) for each in Settings(shapes, inputs, seed=seed).samples(reference)]
    if samples and shapes:
        raise InputError("give inputs or shapes, not both: the arrays have their own shapes")
    is_random = not samples and bool(reference.inputs)
    if not samples:
        samples = [ordinary_inputs(reference, _fixed_shapes(reference, candidate) | dict(shapes or {}), seed)]
    found = compare_layers(reference, candidate, samples, progress or (lambda line: None))
    notes = ("the inputs are random, and real ones may have other ranges and errors; give your own",) * is_random
    return replace(found, random_inputs=is_random, notes=(*notes, *found.notes))


def _fixed_shapes(reference: Graph, candidate: Graph) -> dict[str, tuple[int, ...]]:
    """A deployed graph is often fixed to one size."""
    open_names = {value.name for value in reference.inputs if not value.type.is_static}
    return {v.name: v.type.static_shape for v in candidate.inputs if v.name in open_names and v.type.is_static}
