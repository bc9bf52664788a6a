"""The errors that npulab raises on purpose."""

from collections.abc import Iterable


class NpulabError(Exception):
    """The base of every error that npulab raises on purpose."""


class InputError(NpulabError, ValueError):
    """A file, an array or an argument is not what was expected."""


class LimitError(InputError):
    """The input is past one of the stated limits."""


class OutputError(InputError):
    """A file cannot be written, or must not be."""


class MissingDataError(InputError):
    """A model refers to a file of weights that is not there."""


class GraphError(NpulabError):
    """A graph breaks a rule of the IR."""


class ShapeError(GraphError):
    """An op's operands or attributes do not fit together."""


class ExecutionError(NpulabError):
    """A graph rejects the values that it was given, as with an index out of range."""


class UnsupportedError(NpulabError):
    """Names every op or type that npulab lacks for a job."""

    def __init__(self, missing: str | Iterable[str]) -> None:
        self.missing = (missing,) if isinstance(missing, str) else tuple(sorted(set(missing)))
        super().__init__(self.missing)

    def __str__(self) -> str:
        return "not supported: " + ", ".join(self.missing)
