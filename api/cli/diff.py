"""`npulab diff`: how far is a model from its reference, and which layer is to blame?"""

from typing import Annotated

import typer

from npulab import viz
from npulab.cli import options
from npulab.cli.dumps import CsvOption
from npulab.cli.terminal import display, working
from npulab.support.errors import InputError
from npulab.support.guard import claim


def command(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="The original model.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The narrowed or quantized model.")],
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    every_row: Annotated[bool, typer.Option("--all", help="Print every row, not only the ten worst.")] = False,
    max_error: Annotated[
        float | None, typer.Option(metavar="ERROR", help="Exit with 1 if an output's relative L2 error is larger.")
    ] = None,
    csv: CsvOption = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Plot error by depth: .png, .svg or .pdf.")] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write a page with the plot and every row.")
    ] = None,
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how far a model is from its reference, layer by layer. Without --inputs it gets random ones."""
    from npulab.files import load
    from npulab.viz.page import suffix_of

    if max_error is not None and not max_error >= 0:
        raise InputError(f"--max-error takes a number of 0 or more, such as 5e-3, not {max_error}")
    if plot is not None:
        from npulab.viz.figure import FORMATS

        suffix_of(plot, *FORMATS)
    if report is not None:
        suffix_of(report, ".html")
    shapes = options.parse_shapes(shape)
    claim(csv, plot, report)
    with working("loading"):
        graphs = load(reference), load(candidate)
        samples = [options.load_sample(path, *graphs) for path in inputs or ()]

    from npulab.equiv.diff import diff

    with working("comparing") as show:
        found = diff(*graphs, samples, shapes=shapes, seed=seed, progress=show)
    options.print_json(found.to_dict()) if as_json else display(found.text(every_row))
    if csv:
        found.layers.to_csv(csv)
    if plot:
        viz.plot_errors(found).save(plot)
    if report:
        viz.save_report(found, report)
    if max_error is not None and not found.error <= max_error:
        options.tell(f"npulab: the error, {found.error:.3g}, is over {max_error:g}")
        raise typer.Exit(options.DIFFERENT)
