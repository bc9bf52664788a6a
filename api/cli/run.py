"""`npulab run`: a model's outputs on given or random inputs."""

import sys
from collections import deque
from difflib import get_close_matches
from itertools import starmap
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npulab.cli.options import JsonOption, Model, SeedOption, ShapeOption, load_sample, parse_shapes, print_json
from npulab.cli.terminal import display, working
from npulab.support.errors import InputError
from npulab.support.guard import claim
from npulab.support.text import fits, printable, text_table

if TYPE_CHECKING:
    from npulab.ir import Array, Graph

_SHOWN = 6


def command(
    model: Model,
    inputs: Annotated[
        str | None, typer.Option("--inputs", "-i", metavar="FILE.npz", help="Arrays by input name.")
    ] = None,
    shape: ShapeOption = None,
    mode: Annotated[str, typer.Option(metavar="step|jit|memory", help="How to run it.")] = "step",
    wide: Annotated[bool, typer.Option("--wide", help="Compute every float in float64.")] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs, as .npz or .safetensors.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Give this inner value too, and the inputs; repeatable.")
    ] = None,
    keep_all: Annotated[bool, typer.Option("--keep-all", help="Give every value: with -o, a full dump.")] = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Run a model. Without --inputs it gets random ones."""
    from npulab.files import load
    from npulab.ir import bind_symbols, input_shapes
    from npulab.ir.formats.dump import save_dump

    claim(output)
    graph, shapes = load(model), parse_shapes(shape)
    bind_symbols(graph, shapes)
    kept = _kept(graph, keep or [], keep_all)
    if kept and mode != "step":
        raise InputError("only step mode can keep inner values")
    if inputs is not None and shapes:
        raise InputError("give --inputs or --shape, not both: the arrays have their own shapes")
    feeds = None if inputs is None else load_sample(inputs, graph)
    fixed = None if feeds is not None else input_shapes(graph, shapes)

    from npulab.equiv.checker import ordinary_inputs
    from npulab.equiv.layers.recompute import dump_of
    from npulab.interp import run

    summaries = {}

    def summarized(name: str, array: "Array") -> tuple[str, "Array"]:
        summaries[name] = _summary(array)
        return name, array

    with working("running"):
        feeds = ordinary_inputs(graph, fixed, seed) if feeds is None else feeds
        results = dump_of(graph, feeds, kept, wide) if kept else run(graph, feeds, mode, wide=wide).items()
        tensors = starmap(summarized, results)
        save_dump(tensors, output) if output else deque(tensors, maxlen=0)
    if as_json:
        return print_json(summaries)
    shown = _kept(graph, keep or [], False).union(value.name for value in graph.outputs)
    rows = [
        (name, f"{s['dtype']}{s['shape']}", _spell(s["min"]), _spell(s["max"]), " ".join(map(_spell, s["first"][:3])))
        for name, s in summaries.items()
        if name in shown or not (keep_all and output)
    ]
    table = text_table(("value" if kept else "output", "type", "min", "max", "first elements"), rows, "llrrl")
    display(table if fits(table) or not sys.stdout.isatty() else "\n".join(starmap(_in_two_lines, rows)))
    if len(rows) < len(summaries):
        display(f"{printable(str(output))} holds {len(summaries):,} tensors")


def _kept(graph: "Graph", names: list[str], everything: bool) -> set[str]:
    """A node's name stands for its results."""
    results = {node.name: [value.name for value in node.outputs] for node in graph.nodes}
    results |= {name: [name] for name in graph.values}
    for name in names:
        if name not in results:
            hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name, results, 1))
            raise InputError(f"the graph has no value or node named {name!r}{hint}")
    kept = {result for name in names for result in results[name]}
    return kept.union(graph.producers) if everything else kept


def _summary(array: "Array") -> dict[str, Any]:
    elements = array.ravel()
    least, most = (elements.min().item(), elements.max().item()) if array.size else (None, None)
    first = elements[:_SHOWN].tolist()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "min": least, "max": most, "first": first}


def _in_two_lines(name: str, kind: str, least: str, most: str, first: str) -> str:
    return f"{printable(name)}: {kind}" + f"\n  {least} to {most}; first {first}" * bool(first)


def _spell(number: object) -> str:
    return "" if number is None else f"{number:.7g}" if isinstance(number, float) else str(number)
