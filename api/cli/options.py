"""Options and exit statuses that the subcommands share."""

import re
from typing import Annotated

import typer

from npulab.ir import InputError

DIFFERENT = 1
BAD_INPUT = 2
INCONCLUSIVE = 3

Model = Annotated[str, typer.Argument(metavar="MODEL", help="An .onnx, .onnxtxt or .npug file, or demo:NAME.")]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="An input's shape. It binds the same symbols in other inputs."),
]
ChipOption = Annotated[str, typer.Option("--chip", help="A built-in chip, or a chip file.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="The seed of all random inputs.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def split_assignment(text: str, option: str, example: str) -> tuple[str, str]:
    name, equals, rest = text.rpartition("=")
    if not equals or not name.strip():
        raise InputError(f"{option} takes {example}, not {text!r}")
    return name.strip(), rest.strip()


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    """Read `ids=1x128`, `ids=1,128` or `ids=[1, 128]`. Nothing after the sign is a scalar."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        name, rest = split_assignment(text, "--shape", "NAME=1x128")
        listed = rest.strip("[]() ").removesuffix(",")
        sizes = re.split(r"\s*[xX,*\u00d7]\s*", listed) if listed else []
        if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
            raise InputError(f"--shape takes whole sizes, as in {name}=1x128, not {text!r}")
        if shapes.setdefault(name, tuple(map(int, sizes))) != tuple(map(int, sizes)):
            raise InputError(f"--shape gives {name!r} two different shapes")
    return shapes
