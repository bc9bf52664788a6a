"""`npulab show`: print or draw a graph, a change, or a plot of its cost."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from npulab import viz
from npulab.cli import options
from npulab.cli.terminal import display, working
from npulab.ir import Graph, Node, Shapes, Value, specialize
from npulab.ir.core.printer import print_node
from npulab.support.errors import InputError
from npulab.support.guard import claim
from npulab.support.text import printable

_PLOTS = ("roofline", "memory", "buffers", "timeline")
_OUTPUT_HELP = "Draw into an .svg or .html file. A plot goes into .png, .svg or .pdf, and a timeline also into .json."


def command(
    model: options.Model,
    after: Annotated[str | None, typer.Argument(metavar="AFTER", help="A second model: show the change.")] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)] = None,
    layer: Annotated[str | None, typer.Option(metavar="NAME|FIRST:END", help="Show this part alone.")] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many nodes to draw before folding.")
    ] = None,
    plot: Annotated[str | None, typer.Option(metavar="|".join(_PLOTS), help="Plot the estimate.")] = None,
    check: Annotated[bool, typer.Option(help="With two models, also find where their results first differ.")] = True,
    shape: options.ShapeOption = None,
    chip: options.ChipOption = "910b2",
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Print a model's graph, or draw it. With two models, show what differs."""
    from npulab.files import load

    shapes = options.parse_shapes(shape)
    _require_sense(after, output, layer, plot, as_json)
    claim(output)
    sizing = {} if limit is None else {"limit": limit}
    with working("loading"):
        # Two models are compared by their weights too.
        graph, second = (load(model, weights=False), None) if after is None else (load(model), load(after))
    if plot and output:
        return _plot(graph, plot, output, chip, shapes)
    verdict = None
    if second is not None and check:
        from npulab.equiv import check as compare

        with working("checking"):
            verdict = compare(graph, second, shapes=shapes, seed=seed)
    if shapes:
        graph, second = specialize(graph, shapes), second and specialize(second, shapes)
    if output:
        with working("drawing"):
            picture = viz.draw_change(graph, second, verdict, **sizing) if second else viz.draw(graph, layer, **sizing)
            picture.save(output)
    elif second:
        sides = str(graph).split("\n"), str(second).split("\n")
        for line in difflib.unified_diff(*sides, printable(model), printable(after), lineterm=""):
            print(line)
    else:
        _print(graph, layer, as_json)
    if verdict is not None:
        display(verdict)
        raise typer.Exit(options.EXIT_STATUS[verdict.status])


def _require_sense(after: str | None, output: str | None, layer: str | None, plot: str | None, as_json: bool) -> None:
    from npulab.viz.page import suffix_of

    if plot is not None and plot not in _PLOTS:
        raise InputError(f"--plot takes one of {', '.join(_PLOTS)}, not {plot!r}")
    if plot and not output:
        raise InputError(f"--plot needs a file to write, such as -o {plot}.png")
    given = [name for name, item in {"a second model": after, "--layer": layer, "--plot": plot}.items() if item]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} do not go together")
    if as_json and (output or after):
        raise InputError("--json prints one graph, so it takes neither --output nor a second model")
    if output is not None:
        suffix_of(output, *((".png", ".svg", ".pdf", *[".json"] * (plot == "timeline")) if plot else (".svg", ".html")))


def _plot(graph: Graph, kind: str, output: str, chip: str, shapes: Shapes) -> None:
    from npulab.hw_model import estimate

    with working("plotting"):
        cost = estimate(graph, chip, shapes)
        if Path(output).suffix.lower() == ".json":
            viz.save_trace(cost, output)
        else:
            getattr(viz, f"plot_{kind}")(cost).save(output)


def _print(graph: Graph, layer: str | None, as_json: bool) -> None:
    from npulab.viz.drawing import choose_part

    part = choose_part(graph, layer)
    graph = part.layers.graph
    if as_json:
        options.print_json(_describe(graph, [graph.nodes[at] for at in part.members]))
    elif len(part.members) == len(graph.nodes):
        print(graph)
    else:
        print("\n".join(printable(print_node(graph.nodes[at])) for at in part.members))


def _describe(graph: Graph, nodes: Sequence[Node]) -> dict[str, Any]:
    def typed(value: Value) -> dict[str, Any]:
        shape = value.shape and [size if isinstance(size, int | None) else str(size) for size in value.shape]
        return {"name": value.name, "dtype": value.dtype.name, "shape": shape, "format": value.type.format}

    def described(node: Node) -> dict[str, Any]:
        return {
            "name": node.name,
            "op": node.op,
            "inputs": [value and value.name for value in node.inputs],
            "outputs": list(map(typed, node.outputs)),
            "graphs": {name: _describe(body, body.nodes) for name, body in node.subgraphs.items()},
        }

    ports = {"inputs": graph.inputs, "constants": graph.constants.values(), "outputs": graph.outputs}
    listed = {name: list(map(typed, values)) for name, values in ports.items()}
    return {"name": graph.name, "level": graph.level, **listed, "nodes": list(map(described, nodes))}
