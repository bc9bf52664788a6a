"""A graph against a dump, from the files to the verdict."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from npulab.equiv.inputs.settings import Settings
from npulab.equiv.layers.dumps.blame import blame
from npulab.equiv.layers.dumps.judging import judge_tensor
from npulab.equiv.layers.dumps.names import match_names
from npulab.equiv.layers.dumps.tensors import observe
from npulab.equiv.layers.dumps.verdict import DumpVerdict, verdict_of
from npulab.equiv.layers.dumps.widening import widened_from
from npulab.equiv.layers.noise.narrowing import narrowed_products
from npulab.equiv.layers.noise.precision import as_precision
from npulab.equiv.layers.noise.simulation import Simulation
from npulab.equiv.layers.rows import counted, listed
from npulab.equiv.levels.holders import spelled_out
from npulab.interp import running
from npulab.ir import Graph, verify
from npulab.ir.analysis.labels import untied
from npulab.ir.analysis.weights import require_weights
from npulab.ir.formats.dump import DumpFiles
from npulab.support.errors import InputError
from npulab.support.files import PathLike


def check_dump(
    graph: Graph,
    tensors: Mapping[str, Any] | PathLike,
    inputs: Mapping[str, Any] | None = None,
    *,
    precision: Any = None,
    progress: Callable[[str], None] | None = None,
) -> DumpVerdict:
    """Test whether a device computed the graph, from the tensors that it dumped. No tolerance is needed.

    `tensors` maps names of values, inputs too, to arrays; or is the path of an .npz or .safetensors file, or of a
    folder of .npy files. `inputs` gives the inputs that it lacks. `precision` is the dtype that the device computes
    in, where the dump's own dtypes do not tell. `progress` is called with a line for each tensor.
    """
    verify(graph)
    require_weights(graph, "a check")
    source = DumpFiles(tensors) if isinstance(tensors, str | os.PathLike) else tensors
    if not isinstance(source, Mapping):
        raise InputError(f"a dump is a path, or maps names of values to arrays; it is not a {type(source).__name__}")
    (feeds,) = Settings(inputs=[inputs or {}]).samples(untied(graph))
    naming, spelled, notes = match_names(graph, source), spelled_out(graph), []
    # A constant that only a fused kernel held is no value of the graph once that is spelled out.
    dumped = observe(graph, source, {name: key for name, key in naming.keys.items() if name in spelled.values}, feeds)
    with running():
        if dtype := as_precision(precision):
            dumped = dumped.rounded_to(dtype, dumped.results)
        elif widened := widened_from(spelled, dumped):
            dumped, narrow, count = dumped.rounded_to(*widened), widened[0].name, len(widened[1])
            notes.append(f"{counted(count, 'wider tensor')} held only {narrow} numbers, and counted as {narrow}")
        simulation, judged = Simulation(spelled, dumped, narrowed_products(graph, spelled)), []
        for turn, name in enumerate(simulation.names, 1):
            if progress:
                progress(f"tensor {turn:,} of {len(simulation.names):,}")
            judged.append(judge_tensor(graph, simulation, name))
    if naming.repeated:
        notes.append(f"only the first dump of a value is judged, and not {listed(naming.repeated, 2)}")
    return verdict_of(graph, dumped, blame(graph, judged), naming.unmatched, notes)
