"""The user's budget of time. It is looked at before each op, since one trial of a large model can outlast it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    pass


@contextmanager
def until(deadline: float) -> Iterator[None]:
    token = _DEADLINE.set(min(deadline, _DEADLINE.get()))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def require_time() -> None:
    if time.monotonic() > _DEADLINE.get():
        raise OutOfTimeError
