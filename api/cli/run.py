"""`npulab run`: a model's outputs on given or random inputs."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from npulab.cli.options import JsonOption, Model, SeedOption, ShapeOption, parse_shapes, print_json
from npulab.cli.terminal import working
from npulab.support.errors import InputError
from npulab.support.guard import claim
from npulab.support.text import text_table

if TYPE_CHECKING:
    from npulab.ir import Array

_SHOWN = 6


def command(
    model: Model,
    inputs: Annotated[
        str | None, typer.Option("--inputs", "-i", metavar="FILE.npz", help="Arrays by input name.")
    ] = None,
    shape: ShapeOption = None,
    mode: Annotated[str, typer.Option(metavar="step|jit|memory", help="How to run it.")] = "step",
    wide: Annotated[bool, typer.Option("--wide", help="Compute every float in float64.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Run a model. Without --inputs it gets random ones."""
    from npulab.files import load
    from npulab.ir import bind_symbols, input_shapes
    from npulab.ir.formats.npz import load_arrays, save_arrays

    claim(output)
    graph, shapes = load(model), parse_shapes(shape)
    bind_symbols(graph, shapes)
    if inputs is not None and shapes:
        raise InputError("give --inputs or --shape, not both: the arrays have their own shapes")
    feeds = None if inputs is None else load_arrays(inputs)
    fixed = None if feeds is not None else input_shapes(graph, shapes)

    from npulab.equiv.checker import ordinary_inputs
    from npulab.interp import run

    with working("running"):
        results = run(graph, ordinary_inputs(graph, fixed, seed) if feeds is None else feeds, mode, wide=wide)
    if output:
        save_arrays(results, output)
    summaries = {name: _summary(array) for name, array in results.items()}
    if as_json:
        return print_json(summaries)
    rows = [
        (name, f"{s['dtype']}{s['shape']}", _spell(s["min"]), _spell(s["max"]), " ".join(map(_spell, s["first"])))
        for name, s in summaries.items()
    ]
    print(text_table(("output", "type", "min", "max", "first elements"), rows, "llrrl"))


def _summary(array: "Array") -> dict[str, Any]:
    elements = array.ravel()
    least, most = (elements.min().item(), elements.max().item()) if array.size else (None, None)
    first = elements[:_SHOWN].tolist()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "min": least, "max": most, "first": first}


def _spell(number: object) -> str:
    return "" if number is None else f"{number:.7g}" if isinstance(number, float) else str(number)
