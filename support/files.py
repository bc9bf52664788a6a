"""Reads and writes files with one-line errors, and never leaves half of one behind."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from npulab.support.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


def require_content(path: PathLike) -> None:
    read_bytes(path, 1)


def read_bytes(path: PathLike, most: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(most)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    return content


def read_text(path: PathLike) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a scratch path, which takes the place of `path` once the block has finished."""
    target = Path(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(6)}{target.suffix}")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # some writers put a private file of their own in its place
        scratch.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if scratch.exists():
            scratch.unlink()
