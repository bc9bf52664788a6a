"""Lets a write tidy up before Ctrl-C, SIGTERM or a closed terminal ends the process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STOPS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class HeldSignals:
    """Within the block a stop waits for its end, and then has its usual effect. Only the main thread can hold one."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []
        self._is_open = False

    def __enter__(self) -> HeldSignals:
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                self._handlers[number] = handler
                signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        # Ctrl-C comes last, since its handler raises.
        for number in sorted(self._handlers, reverse=True):
            signal.signal(number, self._handlers[number])
        for number in sorted(self._waiting, reverse=True):
            signal.raise_signal(number)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Here a stop takes effect at once, but always as an exception."""
        self._is_open = True
        try:
            while self._waiting:
                self._receive(self._waiting.pop(), None)
            yield
        finally:
            self._is_open = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._is_open:
            return self._waiting.append(number)
        self._is_open = False  # a second stop must not cut the tidying short
        if self._handlers[number] == signal.SIG_DFL:
            self._waiting.append(number)
            raise SystemExit(128 + number)
        self._handlers[number](number, frame)
        self._is_open = True
