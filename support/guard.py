"""Decides whether a path may be written. Every reader tells it what it read, and every writer asks it first."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from npulab.support.errors import InputError, OutputError

PathLike: TypeAlias = str | os.PathLike[str]
# A file under any of its names. The time tells it from a later one that got the same inode.
Identity: TypeAlias = tuple[int, int, int]


@dataclass
class _Command:
    reads: dict[Identity, Path] = field(default_factory=dict)
    outputs: list[Path] = field(default_factory=list)
    replaceable: list[Path] = field(default_factory=list)


_commands: list[_Command] = []
# For each file of weights, the models that were loaded from it. They need it for as long as they stay on disk.
_weights: dict[Identity, dict[Identity, Path]] = {}


@contextmanager
def one_command() -> Iterator[None]:
    """Within the block no output replaces a file that was read, or another output."""
    _commands.append(_Command())
    try:
        yield
    finally:
        _commands.pop()


def expanded(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InputError(f"{path!r} is no path")
    return Path(os.path.expanduser(path))


def note_read(path: Path, by_model: Path | None = None) -> None:
    """`by_model` is the model whose weights the file holds."""
    if (identity := _identity(path)) is None:
        return
    if by_model and (model := _identity(by_model)):
        _weights.setdefault(identity, {})[model] = _real(by_model)
    for command in _commands:
        command.reads.setdefault(identity, path)
        for output in command.outputs:
            if _identity(output) == identity:
                _require_unneeded(output, [output])


def claim(*paths: PathLike | None, over: PathLike | None = None) -> None:
    """Announce a command's outputs, so that a bad one is refused before the work. They may replace the model `over`."""
    for name in paths:
        if name is not None:
            path = expanded(name)
            if over is not None and is_same_entry(path, expanded(over)):
                _commands[-1].replaceable.append(path)
            require_writable(name)
            _reserve(path)


def claim_folder(folder: PathLike, names: Iterable[str] = ()) -> None:
    """Announce a folder that is made when it is needed, and the files in it."""
    path = require_folder(folder)
    _reserve(path)
    for name in names:
        claim(path / name) if path.is_dir() else _reserve(path / name)


def require_folder(folder: PathLike) -> Path:
    """The folder, if it can be written or made."""
    path = expanded(folder)
    with writing(folder):
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists() or each.is_symlink())
    if not nearest.is_dir() or not _may_write(nearest):
        raise OutputError(f"cannot save in {folder}: {nearest} is not a folder that can be written")
    return path


def require_writable(*names: PathLike) -> None:
    """Refuse unless these files may be replaced, all at once."""
    paths = list(map(expanded, names))
    for name, path in zip(names, paths):
        with writing(name):
            with suppress(FileNotFoundError):
                path.stat()  # raises for a name that is too long, a closed folder or a loop of links
            if path.is_dir() or os.fspath(name).endswith(("/", os.sep)):
                raise OutputError(f"cannot write {name}: it is a folder")
            if path.exists() and not _may_write(path) and standard_stream(path) is None:
                raise OutputError(f"cannot write {name}: it is read-only")
            folder = _real(path).parent
            if not is_stream(path) and not folder.is_dir():
                raise OutputError(f"cannot write {name}: there is no folder {folder}")
            if not is_stream(path) and not _may_write(folder):
                raise OutputError(f"cannot write {name}: its folder is read-only")
            _require_unneeded(path, paths)
        claimed = [output for command in _commands for output in command.outputs if output != path]
        _require_apart(path, [*claimed, *(other for other in paths if other is not path)])


@contextmanager
def writing(name: PathLike) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {name}: {error.strerror or error}") from None


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor, which is written to and never replaced."""
    is_descriptor = _real(path.parent) == _real(Path("/dev/fd")) or standard_stream(path) is not None
    return is_descriptor or (path.exists() and not path.is_file())


def standard_stream(path: Path) -> int | None:
    """The descriptor, where a link or a device such as /dev/stdout leads to our own output."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if not stat.S_ISREG(path.lstat().st_mode) and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_same_entry(a: Path, b: Path) -> bool:
    """Whether replacing one replaces the other. That is not so for two hard links."""
    return _real(a) == _real(b) or (_is_same_file(a, b) and a.stat().st_nlink == 1)


def _require_unneeded(path: Path, replaced: list[Path]) -> None:
    if (identity := _identity(path)) is None:
        return
    models = [found for model in _weights.get(identity, {}).items() if (found := _found(*model))]
    for model in models:
        if not any(is_same_entry(model, other) for other in replaced if other != path):
            raise OutputError(f"cannot write {path}: it holds the weights of {model}")
    for command in _commands:
        # What is left of `models` is replaced with its weights, and is asked about itself.
        if identity in command.reads and path not in command.replaceable and not models:
            raise OutputError(f"cannot write {path}: that would overwrite {command.reads[identity]}, an input")


def _found(identity: Identity, path: Path) -> Path | None:
    """The file, also after it was renamed within its folder."""
    if _identity(path) == identity:
        return path
    return next((each for each in path.parent.glob("*") if _identity(each) == identity), None)


def _reserve(path: Path) -> None:
    _require_apart(path, _commands[-1].outputs)
    _commands[-1].outputs.append(path)


def _require_apart(path: Path, others: Iterable[Path]) -> None:
    for other in others:
        if (_real(path) == _real(other) or _is_same_file(path, other)) and not is_stream(path):
            raise OutputError(f"cannot write both {other} and {path}: two outputs must be different files")


def _is_same_file(a: Path, b: Path) -> bool:
    return (identity := _identity(a)) is not None and identity == _identity(b)


def _identity(path: Path) -> Identity | None:
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return status.st_dev, status.st_ino, status.st_mtime_ns
    return None


def _may_write(path: Path) -> bool:
    """The mode counts for root too, whom the system lets write anything."""
    return bool(path.stat().st_mode & 0o222) and os.access(path, os.W_OK)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
