"""`npulab check`: do two models compute the same?"""

from typing import Annotated

import typer

from npulab.cli import options
from npulab.cli.dumps import CsvOption, DumpOption, judge_dump
from npulab.cli.terminal import display, working
from npulab.support.errors import InputError
from npulab.support.guard import claim, claim_folder
from npulab.support.text import printable


def command(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="The original model.")],
    after: Annotated[str | None, typer.Argument(metavar="AFTER", help="The rewritten model.")] = None,
    dump: DumpOption = None,
    csv: CsvOption = None,
    runtime: Annotated[
        str | None, typer.Option(metavar="NAME", help="Test onnxruntime, or a function given as FILE.py:NAME.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="float16", help="What the runtime, or the dump's device, computes in.")
    ] = None,
    shape: options.ShapeOption = None,
    inputs: options.InputsOption = None,
    ranges: options.RangeOption = None,
    size: options.SizeOption = None,
    special_values: options.SpecialOption = False,
    exact: Annotated[bool, typer.Option("--exact", help="Allow no rounding differences.")] = False,
    max_error: Annotated[
        float | None, typer.Option(metavar="ERROR", help="Accept this relative L2 error from rounding or quantizing.")
    ] = None,
    freeze_defaults: options.FreezeOption = False,
    budget: options.BudgetOption = None,
    counterexample: Annotated[str | None, typer.Option(metavar="FILE.npz", help="Save the failing inputs.")] = None,
    reduce: Annotated[str | None, typer.Option(metavar="FOLDER", help="Save a failing pair, cut down.")] = None,
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Test whether two models compute the same. It also judges a dump or a runtime, and needs no tolerance."""
    import warnings

    from npulab.files import load

    if dump is not None:
        others = {"a second model": after, "--shape": shape, "--range": ranges, "--size": size, "--exact": exact}
        finer = {"--special-values": special_values, "--budget": budget, "--seed": seed, "--max-error": max_error}
        saved = {"--counterexample": counterexample, "--reduce": reduce, "--runtime": runtime}
        judge_dump(before, dump, inputs, precision, csv, as_json, {**others, **finer, **saved})
    if (after is None) == (runtime is None):
        raise InputError("give one thing to compare the model with: a second model, --dump or --runtime")
    if runtime is not None and reduce is not None:
        raise InputError("--reduce cuts down two models; a runtime's failing inputs are saved by --counterexample")
    if csv is not None:
        raise InputError("--csv goes with --dump; for the layers of two models, use npulab diff")
    shapes, limits = options.parse_shapes(shape), options.parse_ranges(ranges)
    sizes = options.parse_sizes(size)
    claim(counterexample)
    if reduce is not None:
        from npulab.fuzz.bug_report import report_files

        claim_folder(reduce, report_files(["before", "after"]))
    graphs = [load(model, freeze_defaults=freeze_defaults) for model in (before, after) if model is not None]
    samples = [options.load_sample(path, *graphs) for path in inputs or ()]

    from npulab.equiv import AccuracyWarning, check
    from npulab.runtimes import OnnxRuntime, runtime_named

    tested = graphs[1] if runtime is None else runtime_named(runtime, before, graphs[0])
    # The printed verdict has the warning.
    with working("checking") as show, warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        verdict = check(
            graphs[0],
            tested,
            special_values,
            shapes,
            samples,
            seed,
            ranges=limits,
            sizes=sizes,
            budget=budget,
            exact=exact,
            max_error=max_error,
            precision=precision,
            progress=show,
        )
        if isinstance(tested, OnnxRuntime):
            verdict = tested.located(verdict, precision)
    options.print_json(verdict.to_dict()) if as_json else display(verdict)
    if verdict.counterexample is not None and counterexample:
        verdict.save_counterexample(counterexample)
        options.tell(f"saved the inputs; replay them with: npulab run MODEL --inputs {printable(counterexample)}")
    if verdict.counterexample is not None and reduce:
        from npulab.fuzz.bug_report import reduce as cut_down

        with working("reducing"):
            small = cut_down(graphs[0], graphs[1], verdict)
        small.save(reduce)
        options.tell(
            f"saved a pair of {len(small.before.nodes)} and {len(small.after.nodes)} nodes in {printable(reduce)}"
        )
    raise typer.Exit(options.EXIT_STATUS[verdict.status])
