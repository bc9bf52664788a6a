"""`npulab opt`: rewrite a model, with every pass checked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npulab.cli import options
from npulab.cli.status import is_our_fault
from npulab.cli.terminal import display, working
from npulab.support.errors import InputError, MissingDataError, NpulabError
from npulab.support.files import write_text
from npulab.support.guard import claim
from npulab.support.text import printable, text_table

if TYPE_CHECKING:
    from npulab.ir import Graph
    from npulab.passes import PassError, Result


def _list_passes(wanted: bool) -> None:
    if wanted:
        from npulab.passes.pipeline import builtin_passes

        rows = [
            (name, "yes" if each.exact else "", (each.__doc__ or "").strip().partition("\n")[0])
            for name, each in builtin_passes().items()
        ]
        display(text_table(("pass", "exact", "what it does"), rows))
        raise typer.Exit


def command(
    model: options.Model,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="OUT", help="Where to save it.")] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write a page about each pass, even if one fails.")
    ] = None,
    shape: options.ShapeOption = None,
    to: Annotated[str, typer.Option(metavar="graph|device|kernel|tile", help="The level to lower it to.")] = "graph",
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="The newest ONNX opset to use. By default it is the source's.")
    ] = None,
    regroup: Annotated[
        bool, typer.Option("--regroup", help="Also fuse and fold floats that feed an ArgMax, a quantizer or the like.")
    ] = False,
    precision: Annotated[
        str | None, typer.Option(metavar="float16|bfloat16", help="Convert it, except for the nodes that need float32.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="5e-3", help="The relative L2 error that --precision may cause on the --inputs."),
    ] = None,
    keep_list: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the names of the nodes kept in float32, for ATC.")
    ] = None,
    devices: Annotated[
        int, typer.Option(metavar="N", min=1, help="Last of all, shard it over N devices by tensor parallelism.")
    ] = 1,
    freeze_defaults: options.FreezeOption = False,
    passes: Annotated[
        list[str] | None,
        typer.Option("--passes", "-p", metavar="A,B", help="Built-in names, FILE.py:NAME, or default."),
    ] = None,
    list_passes: Annotated[
        bool, typer.Option("--list-passes", callback=_list_passes, is_eager=True, help="List the built-in passes.")
    ] = False,
    check: Annotated[bool, typer.Option(help="Compare the results before and after each pass.")] = True,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a check is inconclusive.")] = False,
    inputs: options.InputsOption = None,
    ranges: options.RangeOption = None,
    size: options.SizeOption = None,
    special_values: options.SpecialOption = False,
    budget: options.BudgetOption = None,
    chip: options.ChipOption = "910b2",
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Rewrite a model with every pass checked. Each pass that changes it gets a row."""
    from npulab.files import path_and_format, require_savable, save
    from npulab.viz.page import suffix_of

    shapes, limits = options.parse_shapes(shape), options.parse_ranges(ranges)
    sizes = options.parse_sizes(size)
    claim(output, over=model)
    claim(report, keep_list)
    if keep_list is not None and precision is None:
        raise InputError("--keep-list names the nodes that a conversion keeps, so it needs --precision")
    if report is not None:
        suffix_of(report, ".html")
    if output and path_and_format(output, "write")[1] != ".npug" and to in ("device", "kernel", "tile"):
        raise InputError(f"ONNX cannot hold the {to} level; save it as {Path(output).stem}.npug")
    if devices > 1 and to != "graph":
        raise InputError("--devices shards at the graph level, so it cannot go with --to")
    if devices > 1 and output and path_and_format(output, "write")[1] != ".npug":
        raise InputError(f"ONNX has no collectives; save a sharded graph as {Path(output).stem}.npug")
    with working("loading"):
        graph = _loaded(model, freeze_defaults)
        samples = [options.load_sample(path, graph) for path in inputs or ()]
    if output:
        require_savable(graph, output)
    names = options.parse_passes(passes)

    from npulab.passes import PassError, optimize
    from npulab.passes.parallel import TensorParallel

    try:
        with working("starting") as show:
            result = optimize(
                graph,
                [*(names or ["default"]), TensorParallel(devices)] if devices > 1 else names,
                check,
                to,
                chip,
                shapes,
                opset=opset,
                regroup=regroup,
                precision=precision,
                max_error=max_error,
                strict=strict,
                special_values=special_values,
                inputs=samples,
                ranges=limits,
                sizes=sizes,
                seed=seed,
                budget=budget,
                progress=lambda name, number, count: show(f"{name} ({number + 1} of {count})"),
            )
    except PassError as error:
        _report_failure(error, as_json)
        written = _save_remains(error, Path(output)) if output else []
        if report is not None:
            with _if_possible():
                _write_page(error, report, written)
                options.tell(f"the report is in {printable(report)}")
        raise typer.Exit(_status(error)) from None
    kept = result.precision.keep_list_text() if keep_list is not None and result.precision else None
    if output:
        save(result.graph, output)
    if keep_list is not None and kept is not None:
        write_text(keep_list, kept)
    options.print_json(result.to_dict()) if as_json else display(result)
    written = list(filter(None, [output, None if kept is None else keep_list]))
    if report is not None:
        _write_page(result, report, written)
        written.append(report)
    if not as_json:
        advice = "; -o OUT saves the graph" * (not output)
        display(f"  {'wrote':<9} {printable(', '.join(written)) or 'nothing'}{advice}")


def _loaded(model: str, freeze_defaults: bool) -> "Graph":
    from npulab.files import load

    try:
        return load(model, freeze_defaults=freeze_defaults)
    except MissingDataError as error:
        options.tell(f"npulab: {printable(error)}; going on without weights")
        return load(model, weights=False, freeze_defaults=freeze_defaults)


@contextmanager
def _if_possible() -> Iterator[None]:
    """For what is saved after a pass failed: that is the news, and keeps its exit status."""
    try:
        yield
    except NpulabError as problem:
        options.tell(f"npulab: {printable(problem)}")


def _write_page(outcome: "Result | PassError", path: str, written: Sequence[str]) -> None:
    from npulab.viz import save_report

    with working("writing the report"):
        save_report(outcome, path, written=written)


def _report_failure(error: "PassError", as_json: bool) -> None:
    from npulab.passes import PrecisionError

    verdict = error.verdict
    if as_json:
        failure = {
            "pass": error.pass_name,
            "reason": error.reason,
            "verdict": None if verdict is None else verdict.to_dict(),
        }
        options.print_json({**error.result.to_dict(), "failure": failure})
    elif isinstance(error, PrecisionError):  # its message gives the error, and nothing was found to be "different"
        display("\n".join([str(error.result), *map(printable, verdict.notes if verdict else ())]))
    elif error.steps or verdict is not None:
        display(error.result if verdict is None else f"{error.result}\n\n{verdict}")
    options.tell(f"npulab: {printable(error)}")


def _save_remains(error: "PassError", out: Path) -> list[str]:
    """Keep the last good graph and the failing inputs beside OUT, which itself stays as it was."""
    from npulab.files import save
    from npulab.passes import PrecisionError

    verdict, written = error.verdict, []
    if not isinstance(error, PrecisionError) and (error.steps or verdict is not None):
        with _if_possible():
            save(error.graph, kept := out.with_suffix(f".last-good{out.suffix}"))
            options.tell(f"the last good graph is in {printable(kept)}")
            written.append(str(kept))
        if verdict is not None and verdict.counterexample is not None:
            with _if_possible():
                verdict.save_counterexample(shown := out.with_suffix(".counterexample.npz"))
                options.tell(f"inputs that show the difference are in {printable(shown)}")
                written.append(str(shown))
    return written


def _status(error: "PassError") -> int:
    from npulab.passes import PrecisionError
    from npulab.passes.pipeline import builtin_passes

    if isinstance(error, PrecisionError):
        return options.DIFFERENT
    if error.verdict is None:
        is_ours = error.pass_name in builtin_passes() and is_our_fault(error.__cause__ or error)
        return options.OWN_ERROR if is_ours else options.BAD_INPUT
    return options.INCONCLUSIVE if error.verdict.status == "inconclusive" else options.DIFFERENT
