"""The `npulab` command. A subcommand is a file with a function `command`, which imports lazily."""

import gc
import importlib
import pkgutil
import sys

import typer

from npulab.cli.options import BAD_INPUT
from npulab.support.errors import NpulabError
from npulab.support.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def about() -> None:
    """Run tensor graphs on JAX, check rewrites numerically, and estimate their cost on an NPU.

    Exit status: 0 fine, 1 different, 2 bad call or input, 3 inconclusive.
    """


for _module in pkgutil.iter_modules(__path__):
    if _command := getattr(importlib.import_module(f"{__name__}.{_module.name}"), "command", None):
        app.command(_module.name)(_command)


def main() -> None:
    gc.set_threshold(50_000)  # JAX and a graph are many long-lived objects, which the default walks again and again
    try:
        app()
    except NpulabError as error:
        print(f"npulab: {printable(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT)
