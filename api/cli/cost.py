"""`npulab cost`: latency and buffer use, by kernel and by op."""

import json
from pathlib import Path
from typing import Annotated

import typer

from npulab.cli.options import ChipOption, JsonOption, Model, ShapeOption, parse_shapes
from npulab.ir import InputError


def command(
    model: Model,
    shape: ShapeOption = None,
    chip: ChipOption = "910b2",
    precision: Annotated[str | None, typer.Option(metavar="float16", help="Price float32 as this type.")] = None,
    l2_resident: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A value that L2 holds.")] = None,
    top: Annotated[int, typer.Option(min=0, help="How many of the slowest kernels to list; 0 lists all.")] = 20,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a row for each kernel.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a model's latency and buffer use on a chip."""
    from npulab.files import load
    from npulab.hw_model import estimate, load_chip

    if csv and Path(csv).resolve() == Path(model).resolve():
        raise InputError("--csv would overwrite the model")
    target, shapes = load_chip(chip), parse_shapes(shape)
    cost = estimate(load(model), target, shapes, l2_resident or (), precision=precision)
    if csv:
        cost.table.to_csv(csv)
    print(json.dumps(cost.to_dict(), indent=1) if as_json else cost.text(top or None))
