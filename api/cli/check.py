"""`npulab check`: do two models compute the same?"""

from typing import Annotated

import typer

from npulab.cli import options
from npulab.cli.dumps import CsvOption, DumpOption, judge_dump
from npulab.cli.terminal import working
from npulab.support.errors import InputError
from npulab.support.guard import claim, claim_folder
from npulab.support.text import printable


def command(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="The original model.")],
    after: Annotated[str | None, typer.Argument(metavar="[AFTER]", help="The rewritten model.")] = None,
    dump: DumpOption = None,
    csv: CsvOption = None,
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
    """Test whether two models compute the same, or a device computed one. No tolerance is needed."""
    import warnings

    from npulab.files import load
    from npulab.ir.formats.npz import load_arrays

    if dump is not None:
        others = {"a second model": after, "--shape": shape, "--range": ranges, "--size": size, "--exact": exact}
        finer = {"--special-values": special_values, "--budget": budget, "--seed": seed}
        saved = {"--counterexample": counterexample, "--reduce": reduce}
        judge_dump(before, dump, inputs, csv, as_json, {**others, **finer, **saved})
    if after is None:
        raise InputError("give a second model to compare with, or --dump")
    if csv is not None:
        raise InputError("--csv goes with --dump; for the layers of two models, use npulab diff")
    shapes, limits = options.parse_shapes(shape), options.parse_ranges(ranges)
    sizes = options.parse_sizes(size)
    claim(counterexample)
    if reduce is not None:
        from npulab.fuzz.bug_report import report_files

        claim_folder(reduce, report_files(["before", "after"]))
    graphs = load(before, freeze_defaults=freeze_defaults), load(after, freeze_defaults=freeze_defaults)
    samples = [load_arrays(path) for path in inputs or ()]

    from npulab.equiv import AccuracyWarning, check

    # The printed verdict has the warning.
    with working("checking") as show, warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        verdict = check(
            *graphs,
            special_values,
            shapes,
            samples,
            seed,
            ranges=limits,
            sizes=sizes,
            budget=budget,
            exact=exact,
            max_error=max_error,
            progress=show,
        )
    options.print_json(verdict.to_dict()) if as_json else print(verdict)
    if verdict.counterexample is not None and counterexample:
        verdict.save_counterexample(counterexample)
        options.tell(f"saved the inputs; replay them with: npulab run MODEL --inputs {printable(counterexample)}")
    if verdict.counterexample is not None and reduce:
        from npulab.fuzz.bug_report import reduce as cut_down

        with working("reducing"):
            small = cut_down(*graphs, verdict)
        small.save(reduce)
        options.tell(
            f"saved a pair of {len(small.before.nodes)} and {len(small.after.nodes)} nodes in {printable(reduce)}"
        )
    raise typer.Exit(options.EXIT_STATUS[verdict.status])
