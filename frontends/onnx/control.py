"""Reads If, Loop and Scan."""

from collections.abc import Callable
from typing import Any

CONTROL_READERS: dict[str, Callable[..., Any]] = {}
