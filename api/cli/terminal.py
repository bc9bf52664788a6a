"""Shows that long work is going on: on a terminal alone, never in a pipe."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from npulab.support.text import printable


@contextmanager
def working(label: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that changes the label."""
    if not sys.stderr.isatty():
        yield lambda label: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(label))) as status:
        yield lambda label: status.update(Text(printable(label)))
