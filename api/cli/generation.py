"""`npulab cost config.json`: the time and memory to generate text."""

import re
from contextlib import suppress
from typing import Annotated, Any

import typer

from npulab.cli.options import parse_passes, print_json
from npulab.cli.terminal import working
from npulab.support.errors import InputError
from npulab.support.guard import claim


def _option(text: str, metavar: str = "N") -> Any:
    return typer.Option(metavar=metavar, help=f"For a config.json: {text}")


Batch = Annotated[int | None, _option("sequences at a time; 1 by default.")]
Prompt = Annotated[int | None, _option("tokens in each prompt; 1024 by default.")]
Generate = Annotated[int | None, _option("tokens to generate; 128 by default.")]
Devices = Annotated[int | None, _option("shard it over so many devices.")]
Dtype = Annotated[str | None, _option("float32, float16, bfloat16, w8a8, w8a16 or w4a16.", "TYPE")]
HostTime = Annotated[float | None, _option("the host's time for each forward pass.", "US")]
Passes = Annotated[list[str] | None, _option("rewrite it first, unchecked.", "FILE.py:NAME")]
Vary = Annotated[
    list[str] | None, _option("sweep over an option above, the chip or one of its figures; repeatable.", "batch=1,8")
]
PlotFile = Annotated[str | None, _option("draw the sweep.", "FILE.png")]


def refuse_options(why: str, **options: Any) -> None:
    if given := [name for name, item in options.items() if item is not None and item is not False]:
        raise InputError(f"--{given[0].replace('_', '-')} {why}")


def cost_of_generating(
    config: str,
    settings: dict[str, Any],
    passes: list[str] | None,
    vary: list[str] | None,
    top: int | None,
    csv: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    from npulab.deploy.llm import estimate_llm, sweep_llm

    if plot and not vary:
        raise InputError("--plot draws a sweep, so it needs --vary, as in --vary batch=1,8,32")
    if vary:
        refuse_options("lists the kernels of one case, so it does not go with --vary", top=top)
    claim(csv, plot)
    settings = {name: item for name, item in settings.items() if item is not None} | {"passes": parse_passes(passes)}
    if not vary:
        with working("estimating"):
            cost = estimate_llm(config, **settings)
        if csv:
            cost.table.to_csv(csv)
        return print_json(cost.to_dict()) if as_json else print(cost.text(0 if top is None else top or None))
    lists = _parse_lists(vary)
    # The chip has a default, so it is always among the settings.
    refuse_options(
        "and --vary set the same thing; keep one", **{name: settings.get(name) for name in lists.keys() - {"chip"}}
    )
    with working("sweeping"):
        sweep = sweep_llm(config, **settings | lists)
    if csv:
        sweep.to_csv(csv)
    if plot:
        from npulab.viz import plot_sweep

        plot_sweep(sweep).save(plot)
    return print_json(sweep) if as_json else print(sweep)


def _parse_lists(texts: list[str]) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {}
    for text in texts:
        name, equals, rest = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"--vary takes NAME=1,8,32, not {text!r}")
        if name in ("config", "passes"):
            raise InputError(f"--vary cannot sweep over {name}; run the command once for each")
        # A changed figure belongs to the chip before it, as in chip=a3,a3,gm_gb_per_s=3200.
        items = [item for item in re.split(r",(?![^,]*=)", rest) if item.strip()]
        lists.setdefault(name.replace("-", "_"), []).extend(map(_number_or_text, items))
    return lists


def _number_or_text(text: str) -> Any:
    for kind in int, float:
        with suppress(ValueError):
            return kind(text)
    return text.strip()
