"""`npulab check MODEL --dump PATH`: did a device compute this model?"""

from collections.abc import Mapping
from typing import Annotated, NoReturn

import typer

from npulab.cli import options
from npulab.cli.terminal import display, working
from npulab.support.errors import InputError
from npulab.support.guard import claim

DumpOption = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Judge dumped tensors: an .npz or .safetensors file, or a folder of .npy files."),
]
CsvOption = Annotated[str | None, typer.Option(metavar="FILE.csv", help="Save a row for each compared tensor.")]


def judge_dump(
    model: str,
    dump: str,
    inputs: list[str] | None,
    precision: str | None,
    csv: str | None,
    as_json: bool,
    others: Mapping[str, object],
) -> NoReturn:
    """`others` has the rest of the command's arguments by name, none of which means anything for a dump."""
    from npulab.files import load
    from npulab.ir.formats.dump import DumpFiles

    if given := [name for name, item in others.items() if item]:
        raise InputError(f"--dump judges one model on the dump's own inputs, so it cannot go with {given[0]}")
    if len(inputs or ()) > 1:
        raise InputError("a dump comes from one run, so give --inputs once")
    claim(csv)
    tensors, graph = DumpFiles(dump), load(model)
    feeds = options.load_sample(inputs[0], graph) if inputs else None

    from npulab.equiv import check_dump

    with working("checking") as show:
        verdict = check_dump(graph, tensors, feeds, precision=precision, progress=show)
    options.print_json(verdict.to_dict()) if as_json else display(verdict)
    if csv:
        verdict.layers.to_csv(csv)
    raise typer.Exit(options.EXIT_STATUS[verdict.status])
