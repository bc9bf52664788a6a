"""Keeps bytes on disk under a key, where no other user can have put them, since what is kept there gets run."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

# Past this many files, the older half of the cache is deleted. A file has about 10 KB.
_MOST_ENTRIES = 40_000
_SUFFIX = ".program"
_DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    if entry := _entry(key):
        with suppress(OSError), entry.open("rb") as file:
            if not _is_open_to_others(os.fstat(file.fileno())):
                digest, content = file.read(_DIGEST_BYTES), file.read()
                return content if digest == _digest(entry, content) else None
    return None


def write(key: str, content: bytes) -> None:
    if entry := _entry(key):
        # A cache that cannot be written costs time, and nothing else.
        with suppress(OSError):
            _trim(entry.parent)
            entry.unlink(missing_ok=True)
            entry.touch(0o600, exist_ok=False)
            entry.write_bytes(_digest(entry, content) + content)  # whoever reads half of it finds a wrong digest


def _digest(entry: Path, content: bytes) -> bytes:
    """Machine code with a damaged byte, or under another's name, would still load, and give wrong numbers."""
    return hashlib.sha256(entry.name.encode() + content).digest()


def _entry(key: str) -> Path | None:
    folder = _opened(os.environ.get("NPULAB_CACHE") or user_cache_path("npulab"))
    return folder and folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


@cache
def _opened(name: str | Path) -> Path | None:
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        weak = folder if _is_open_to_others(folder.stat()) else next(filter(_lets_anyone_rename, folder.parents), None)
    except OSError:
        return None
    if weak:
        advice = "set NPULAB_CACHE to a private folder"
        warnings.warn(f"going on without the compile cache, since others can write to {weak}; {advice}", stacklevel=1)
    return None if weak else folder


def _is_open_to_others(status: os.stat_result) -> bool:
    # Windows has no such modes, and keeps a user's cache folder private by itself.
    return sys.platform != "win32" and (status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & 0o022))


def _lets_anyone_rename(folder: Path) -> bool:
    return sys.platform != "win32" and folder.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH


@cache
def _trim(folder: Path) -> None:
    # The user may have named a folder that holds other files too.
    entries = list(folder.glob("[0-9a-f]" * 64 + _SUFFIX))
    if len(entries) > _MOST_ENTRIES:
        for entry in sorted(entries, key=os.path.getmtime)[: len(entries) // 2]:
            entry.unlink(missing_ok=True)
