"""`npulab cost`: latency and buffer use, by kernel, by layer and by op."""

from typing import Annotated

import typer

from npulab.cli import generation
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
    as_written: Annotated[
        bool, typer.Option("--as-written", help="Price the graph as it stands: not folded, fused or laid out.")
    ] = False,
    top: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="How many of the slowest rows to list; 0 lists all.")
    ] = None,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a row for each kernel.")] = None,
    as_json: JsonOption = False,
    batch: generation.Batch = None,
    prompt: generation.Prompt = None,
    generate: generation.Generate = None,
    devices: generation.Devices = None,
    dtype: generation.Dtype = None,
    host_us: generation.HostTime = None,
    passes: generation.Passes = None,
    vary: generation.Vary = None,
    plot: generation.PlotFile = None,
) -> None:
    """Estimate a model's latency and memory on a chip. It is priced as the vendor's compiler would leave it.

    The chips are 910b1 to 910b4, a3, 310p and 950pr. To change one of a chip's figures, add it to the name:
    --chip 910b2,ub_bytes=256KiB
    """
    from npulab.deploy.estimator import estimate
    from npulab.files import is_config, load
    from npulab.hw_model import load_chip

    run = {"batch": batch, "prompt": prompt, "generate": generate, "devices": devices, "host_us": host_us}
    if is_config(model):
        generation.refuse_options(
            "is not for a config.json", shape=shape, l2_resident=l2_resident, as_written=as_written
        )
        settings = run | {"chip": chip, "dtype": dtype or precision}
        return generation.cost_of_generating(model, settings, passes, vary, top, csv, plot, as_json)
    generation.refuse_options("is only for a config.json", **run, dtype=dtype, passes=passes, vary=vary, plot=plot)
    claim(csv)
    target, shapes = load_chip(chip), parse_shapes(shape)
    with working("estimating"):
        graph = load(model, weights=False)
        cost = estimate(graph, target, shapes, l2_resident or (), precision=precision, compiled=not as_written)
    if csv:
        cost.table.to_csv(csv)
    if as_json:
        print_json(cost.to_dict())
    else:
        print(cost.text() if top is None else cost.text(top or None))
        if cost.compiled:
            print("priced after folding, fusion and layouts; --as-written prices it as it stands")
        elif not as_written:
            print(f"a graph at the {graph.level} level is not compiled again")
