"""`npulab calibrate`: fits a chip's coefficients to measured kernels."""

from typing import Annotated

import typer

from npulab import viz
from npulab.cli.options import ChipOption, JsonOption, print_json
from npulab.cli.terminal import display, working
from npulab.support.guard import claim
from npulab.support.text import printable

_CACHE_HELP = "What L2 held: cold, warm, network (activations) or loop:N (one input and N weights, if they fit)."
_SOURCE_HELP = "Fit only this source of the table (repeatable). The others test transfer."


def command(
    data: Annotated[str, typer.Argument(metavar="CSV", help="A table of kernels, an op_summary or a kernel_details.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="The chip file to write.")
    ] = None,
    chip: ChipOption = "910b2",
    cache: Annotated[str, typer.Option(metavar="STATE", help=_CACHE_HELP)] = "network",
    source: Annotated[list[str] | None, typer.Option(metavar="NAME[=STATE]", help=_SOURCE_HELP)] = None,
    refine: Annotated[bool, typer.Option("--refine", help="Start from the chip's coefficients, not afresh.")] = False,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write each kernel's measured and estimated time.")
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE.png", help="Also plot estimated against measured times.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a chip to measured kernels. The report gives the cross-validated error."""
    from npulab.hw_model import calibrate, save_chip

    claim(output, csv, plot)
    if plot:
        from npulab.viz.figure import FORMATS
        from npulab.viz.page import suffix_of

        suffix_of(plot, *FORMATS)
    named = (text.partition("=") for text in source or ())
    sources = {name.strip(): state.strip() or cache for name, _, state in named}
    with working("fitting"):
        result = calibrate(data, chip, sources, cache, refine)
    if output:
        save_chip(result.chip, output)
    if csv:
        result.points.to_csv(csv)
    if plot:
        viz.plot_calibration(result).save(plot)
    if as_json:
        print_json(result.to_dict())
    else:
        display(result)
        display(f"The fitted chip is in {printable(output)}." if output else "Add -o FILE to save the fitted chip.")
