"""`npulab fuzz`: look for graphs that a pass gets wrong."""

import os
from typing import Annotated

import typer

from npulab.cli import options
from npulab.cli.terminal import display, working
from npulab.support.errors import InputError


def command(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help="Models to mutate, in place of random graphs.")
    ] = None,
    passes: Annotated[
        list[str] | None,
        typer.Option("--passes", "-p", metavar="A,B", help="Built-in names, FILE.py:NAME, or default."),
    ] = None,
    onnx: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="A function from ModelProto to ModelProto; also module:NAME."),
    ] = None,
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="How many graphs to try.")] = 200,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FOLDER", help="Where failures go.")] = "findings",
    to: Annotated[str, typer.Option(metavar="graph|device|kernel|tile", help="The level to lower to.")] = "graph",
    workers: Annotated[
        int | None, typer.Option("--workers", "-j", metavar="N", min=1, help="How many local processes.")
    ] = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="A local process's time for one case.")] = 600,
    shape: options.ShapeOption = None,
    special_values: options.SpecialOption = False,
    chip: options.ChipOption = "910b2",
    seed: Annotated[int, typer.Option("--seed", metavar="N", min=0, help="The seed of all graphs and inputs.")] = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Test passes on random graphs or mutated models. Each distinct failure is reduced and saved."""
    from npulab.files import load

    if workers and dask:
        raise InputError("--workers is for local processes; a Dask cluster has its own")
    shapes, graphs = options.parse_shapes(shape), [load(model) for model in models or ()]
    names = options.parse_passes(passes)

    from npulab.fuzz import run_campaign

    with working("starting") as show:
        campaign = run_campaign(
            names,
            count,
            seed,
            onnx=onnx and os.path.expanduser(onnx),
            models=graphs,
            folder=output,
            executor=dask or workers,
            to=to,
            chip=chip,
            shapes=shapes,
            special_values=special_values,
            timeout=timeout,
            progress=lambda so_far: show(f"{so_far.cases:,} of {count:,} cases, {len(so_far.findings)} found"),
        )
    options.print_json(campaign.to_dict()) if as_json else display(campaign)
    if campaign.status == "different" and not {"different", "less accurate"} & campaign.counts.keys():
        raise typer.Exit(options.BAD_INPUT)  # as `opt` ends for a pass that fails and gives nothing to compare
    raise typer.Exit(options.EXIT_STATUS[campaign.status])
