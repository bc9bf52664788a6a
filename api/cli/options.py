"""Options and exit statuses that the subcommands share."""

import json
import os
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npulab.cli.terminal import for_stream
from npulab.support.errors import InputError
from npulab.support.text import printable

if TYPE_CHECKING:
    from npulab.ir import Array, Graph

DIFFERENT = 1
BAD_INPUT = 2
INCONCLUSIVE = 3
OWN_ERROR = 4
EXIT_STATUS = {"equivalent": 0, "different": DIFFERENT, "inconclusive": INCONCLUSIVE}

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="An .onnx, .onnxtxt or .npug file, a config.json, or demo:NAME.")
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="An input's shape, or the size of a symbol."),
]
ChipOption = Annotated[str, typer.Option("--chip", metavar="NAME|FILE", help="A built-in chip, or a chip file.")]
SeedOption = Annotated[int, typer.Option("--seed", metavar="N", min=0, help="The seed of all random inputs.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
InputsOption = Annotated[
    list[str] | None, typer.Option("--inputs", "-i", metavar="FILE.npz", help="A sample of your own; repeatable.")
]
RangeOption = Annotated[
    list[str] | None, typer.Option("--range", metavar="NAME=LOW:HIGH", help="The values that an input can take.")
]
SizeOption = Annotated[
    list[str] | None, typer.Option("--size", metavar="NAME=LOW:HIGH", help="The sizes that a symbol can take.")
]
SpecialOption = Annotated[bool, typer.Option("--special-values", help="Count NaN, infinity and the sign of zero.")]
FreezeOption = Annotated[
    bool, typer.Option("--freeze-defaults", help="Make a constant of each input that has a default value.")
]
BudgetOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="Give up a check as inconclusive by then.")]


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


def parse_ranges(texts: list[str] | None) -> dict[str, tuple[float, float]]:
    """Read `x=0:1` or `x=0..1`. A comma is left out, since it may be a decimal sign."""
    ranges = {}
    for text in texts or ():
        name, rest = split_assignment(text, "--range", "NAME=LOW:HIGH")
        try:
            low, high = map(float, re.split(r":|\.\.", rest))
        except ValueError:
            raise InputError(f"--range takes two numbers, as in {name}=-1:1, not {text!r}") from None
        ranges[name] = low, high
    return ranges


def parse_sizes(texts: list[str] | None) -> dict[str, tuple[int, int]]:
    """Read `length=1:512`, or `batch=1` for one size alone."""
    sizes: dict[str, tuple[int, int]] = {}
    for text in texts or ():
        name, rest = split_assignment(text, "--size", "NAME=LOW:HIGH")
        if not (match := re.fullmatch(r"([0-9]{1,18})(?:(?::|\.\.)([0-9]{1,18}))?", rest)):
            raise InputError(f"--size takes whole sizes, as in {name}=1:512, not {text!r}")
        ends = int(match[1]), int(match[2] or match[1])
        if sizes.setdefault(name, ends) != ends:
            raise InputError(f"--size gives {name!r} two different ranges")
    return sizes


def parse_passes(texts: list[str] | None) -> list[str] | None:
    """An empty `-p "$UNSET"` is refused, or the built-in passes would earn the success meant for the user's."""
    names = [name.strip() for listed in texts or () for name in listed.split(",") if name.strip()]
    if texts and not names:
        raise InputError("--passes names no pass; give built-in names, FILE.py:NAME, or default")
    return list(map(os.path.expanduser, names)) or None


def load_sample(path: str, *graphs: "Graph") -> dict[str, "Array"]:
    """A dump serves as a sample: what the graphs compute is left out. Any other name stays, and is refused later."""
    from npulab.ir.formats.npz import array_readers

    readers, inputs = array_readers(path), {value.name for value in graphs[0].inputs}
    computed = {name for graph in graphs for name in graph.producers if name in readers} - inputs
    if computed and not inputs.isdisjoint(readers):
        tell(f"{printable(path)} also has tensors that the model computes; only its inputs are used")
        readers = {name: read for name, read in readers.items() if name not in computed}
    return {name: read() for name, read in readers.items()}


def tell(message: str) -> None:
    with suppress(OSError):  # so that a log of both streams keeps their order; the command's last flush reports it
        print(end="", flush=True)
    with suppress(OSError):  # there is nowhere left to say so, and the exit status must stay
        print(for_stream(message, sys.stderr), file=sys.stderr)


def print_json(result: Any) -> None:
    """JSON has no NaN or infinity, so those are written as text."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=str), indent=1))
