"""What a terminal gets and a pipe does not: long lines broken at words, and a sign that work is going on."""

import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from npulab.support.text import printable

# Read or copied as one word: an index or a shape, a figure with its unit or name, and an option with its value.
_ONE_WORD = re.compile(r"\[[^][]{1,30}]|\d (?:[KMG]iB|us)\b|--[a-z-]+ \S+=|\(noise band \S")
# A row's label or a table's other columns, and then the text.
_LAST_COLUMN = re.compile(r"(  \S.{8} |.*\S  +)(\S.*)")
_NARROWEST_COLUMN = 30


def display(result: object) -> None:
    print(for_stream(str(result), sys.stdout))


def for_stream(text: str, stream: TextIO | None) -> str:
    """In a terminal, a line that is too long goes on under its last column. A pipe gets whole lines, for grep."""
    if not (stream and stream.isatty()):
        return text
    return "\n".join(_broken(line, shutil.get_terminal_size().columns) for line in text.split("\n"))


def _broken(line: str, width: int) -> str:
    if len(line) <= width:
        return line
    start, text = found.groups() if (found := _LAST_COLUMN.fullmatch(line)) else ("", line)
    above, indent = [], " " * (len(start) or 2)
    if start and width - len(start) < _NARROWEST_COLUMN:
        above, start, indent = [start.rstrip()], "    ", "    "
    glued = _ONE_WORD.sub(lambda word: word[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        glued, width, initial_indent=start, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([*above, *lines]).replace("\0", " ")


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
