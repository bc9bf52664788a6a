"""Reads and writes files with one-line errors, and never leaves half of one behind."""

import io
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from npulab.support import guard
from npulab.support.errors import InputError
from npulab.support.guard import PathLike as PathLike
from npulab.support.signals import HeldSignals


def require_content(path: PathLike) -> None:
    read_bytes(path, 1)


def read_bytes(path: PathLike, most: int = -1) -> bytes:
    guard.note_read(source := guard.expanded(path))
    try:
        with source.open("rb") as file:
            content = file.read(most)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    return content


def read_text(path: PathLike) -> str:
    """With "\\n" for any kind of line end."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def write_text(path: PathLike, content: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(content, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a scratch path, which takes the place of `path` once the block has finished."""
    with replacing_together(path) as (scratch,):
        yield scratch


@contextmanager
def replacing_together(main: PathLike, *companions: PathLike) -> Iterator[list[Path]]:
    """Give a scratch path for each file. Either all take their places, or none does."""
    guard.require_writable(main, *companions)
    paths = list(map(guard.expanded, (main, *companions)))
    with guard.writing(main), HeldSignals() as signals, ExitStack() as tidying:
        places = [None if guard.is_stream(path) else path.resolve() for path in paths]
        scratches = [_scratch_name(place.parent if place else Path(tempfile.gettempdir()), tidying) for place in places]
        # A new file is as private as the one that it replaces, or else as the model that it belongs to.
        patterns = [next((each.stat() for each in (p, places[0]) if each and each.exists()), None) for p in places]
        for scratch, place, pattern in zip(scratches, places, patterns):
            scratch.touch(0o666 if place and not pattern else 0o600, exist_ok=False)
        # Noted now, since some writers put a private file of their own in the scratch's place.
        accesses = [pattern or scratch.stat() for pattern, scratch in zip(patterns, scratches)]
        with signals.interruptible():
            yield scratches
            for path, place, scratch in zip(paths, places, scratches):
                if place is None:
                    _pour(scratch, path)
        for scratch, access in zip(scratches, accesses):
            _copy_access(access, scratch)
        _swap({place: scratch for place, scratch in zip(places[::-1], scratches[::-1]) if place}, tidying)


def _scratch_name(folder: Path, tidying: ExitStack) -> Path:
    scratch = folder / f".npulab-{secrets.token_hex(6)}"
    tidying.callback(scratch.unlink, missing_ok=True)
    return scratch


def _copy_access(pattern: os.stat_result, scratch: Path) -> None:
    if sys.platform != "win32":
        for owner, group in (-1, pattern.st_gid), (pattern.st_uid, -1):
            with suppress(OSError):  # only root may give a file away
                os.chown(scratch, owner, group)
    if scratch.stat().st_mode != pattern.st_mode:
        scratch.chmod(stat.S_IMODE(pattern.st_mode))


def _pour(scratch: Path, path: Path) -> None:
    descriptor = guard.standard_stream(path)
    if descriptor:
        sys.stdout.flush()
    with scratch.open("rb") as source, open(os.dup(descriptor) if descriptor else path, "ab") as stream:
        shutil.copyfileobj(source, stream)


def _swap(scratches: Mapping[Path, Path], tidying: ExitStack) -> None:
    """Rename each scratch to its place. Until the last has gone through, the others can be taken back."""
    with ExitStack() as undoing:
        for place in list(scratches)[:-1]:
            if not place.exists():
                undoing.callback(place.unlink, missing_ok=True)
                continue
            old = _scratch_name(place.parent, tidying)
            try:
                old.hardlink_to(place)
            except OSError:  # the file system has no hard links
                place.rename(old)
            undoing.callback(old.replace, place)
        for place, scratch in scratches.items():
            scratch.replace(place)
        undoing.pop_all()
