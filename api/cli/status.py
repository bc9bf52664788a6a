"""The exit status of every way in which a command can end. Only a verdict gives 1."""

import errno
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

import typer

from npulab.cli.options import BAD_INPUT, OWN_ERROR, tell
from npulab.support.errors import NpulabError
from npulab.support.text import printable

# As a shell reports a program that these signals ended.
_INTERRUPTED, _CLOSED_PIPE = 130, 141
# How XLA, C++, threads and the loader of shared libraries say that memory ran out.
_NO_MEMORY = ("resource_exhausted", "out of memory", "bad_alloc", "can't start new thread", "failed to map segment")


def status_of(app: Callable[[], object]) -> int:
    """Run the command, and say on standard error what went wrong."""
    try:
        status = _run(app)
        if sys.stdout:
            sys.stdout.flush()
    except BaseException as error:
        status = _explain(error)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it ends, and then change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status


def is_our_fault(error: BaseException) -> bool:
    return _cause(error) is None


def _run(app: Callable[[], object]) -> int:
    try:
        app()
    except SystemExit as stop:
        # Typer exits while it handles what ended the command, and would give 1 for an abort or a closed pipe.
        ending = stop.__context__
        if hasattr(ending, "exit_code") and stop.code == ending.exit_code:  # type: ignore[union-attr]
            return int(stop.code or 0)
        if isinstance(ending, typer.Abort | BrokenPipeError):
            raise ending.__cause__ or ending from None
        raise
    return 0


def _explain(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return _INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return _CLOSED_PIPE
    if (cause := _cause(error)) is not None:
        tell(f"npulab: {printable(cause)}")
        return BAD_INPUT
    with suppress(OSError):
        traceback.print_exception(error)
    tell("npulab: this is an error in npulab itself, and no verdict; please report it")
    return OWN_ERROR


def _cause(error: BaseException) -> str | None:
    """One line, for a failure that lies with the call, the input or the machine."""
    first_line = str(error).partition("\n")[0]
    if isinstance(error, NpulabError):
        return str(error)
    if isinstance(error, SystemExit):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{frame.filename}:{frame.lineno} called sys.exit({error.code!r}) before the work was done"
    is_told = isinstance(error, RuntimeError | ImportError | ValueError) and any(
        sign in first_line.lower() for sign in _NO_MEMORY
    )
    if is_told or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "out of memory" + (f": {first_line}" if first_line else "")
    if isinstance(error, OSError):
        return f"{error.filename or 'cannot write the output'}: {error.strerror or first_line}"
    if isinstance(error, OverflowError) and ("too large" in first_line or "cannot fit" in first_line):
        return f"a size is past the limit of 64-bit numbers: {first_line}"
    return None
