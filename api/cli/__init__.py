"""The `npulab` command. A subcommand is a file with a function `command`, which imports lazily."""

import gc
import importlib
import io
import pkgutil
import sys
import warnings

import typer

from npulab.cli.options import tell
from npulab.cli.status import status_of
from npulab.support.guard import one_command
from npulab.support.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def about() -> None:
    """Run tensor graphs on JAX, check rewrites numerically, and estimate their cost on an NPU.

    Exit status: 0 fine, 1 different, 2 bad call or input, 3 inconclusive, 4 an error in npulab.
    """


for _module in pkgutil.iter_modules(__path__):
    if _command := getattr(importlib.import_module(f"{__name__}.{_module.name}"), "command", None):
        app.command(_module.name)(one_command()(_command))


def main() -> None:
    gc.set_threshold(50_000)  # JAX and a graph are many long-lived objects, which the default walks again and again
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error has it
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *place, **more: tell(f"npulab: {printable(message)}")
        status = status_of(app)
    gc.freeze()  # spares a last walk over them
    sys.exit(status)
