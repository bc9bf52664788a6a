"""`npulab cost`: latency and buffer use, by kernel and by op."""

from typing import Annotated

import typer

from npulab.cli.options import ChipOption, JsonOption, Model, ShapeOption, parse_shapes, print_json
from npulab.cli.terminal import working
from npulab.support.guard import claim


def command(
    model: Model,
    shape: ShapeOption = None,
    chip: ChipOption = "910b2",
    precision: Annotated[str | None, typer.Option(metavar="float16", help="Price float32 as this type.")] = None,
    l2_resident: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An input or weight already in L2.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, help="How many of the slowest kernels to list; 0 lists all.")] = 20,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a row for each kernel.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a model's latency and buffer use on a chip.

    The chips are 910b1 to 910b4, 310p and 950pr. Figures can follow the name: --chip 910b2,ub_bytes=256KiB
    """
    from npulab.files import load
    from npulab.hw_model import estimate, load_chip

    claim(csv)
    target, shapes = load_chip(chip), parse_shapes(shape)
    with working("estimating"):
        cost = estimate(load(model, weights=False), target, shapes, l2_resident or (), precision=precision)
    if csv:
        cost.table.to_csv(csv)
    if as_json:
        print_json(cost.to_dict())
    else:
        print(cost.text(top or None))
