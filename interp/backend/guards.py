"""How an op rejects values. On arrays that is an error at once; a traced program gives its first fault as a result."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from npulab.ir import Array
from npulab.support.errors import ExecutionError


@dataclass
class Watch:
    """What the guards of one traced program have seen."""

    # Each cause is a place and a message. They are numbered from 1, and a later trace adds to the same table.
    causes: dict[tuple[str, str], int] = field(default_factory=dict)
    # The number of the first cause that held, or 0, and the element that is to blame.
    fault: Any = field(default_factory=lambda: np.zeros(2, np.int64))
    # The node that is being traced, after those that hold it.
    place: str = ""

    def record(self, holds: Any, message: str, culprit: Any = 0) -> None:
        number = self.causes.setdefault((self.place, message), len(self.causes) + 1)
        self.fault = jnp.where((self.fault[0] == 0) & holds, jnp.array([number, culprit], np.int64), self.fault)


WATCH: ContextVar[Watch] = ContextVar("watch")


def reject(bad: Any, message: str, values: Any = None) -> None:
    """Fail if any of `bad` holds. `{}` in the message stands for the first such element of `values`."""
    if isinstance(bad, np.ndarray | np.generic | bool):
        if np.any(bad):
            raise ExecutionError(message if values is None else message.format(values[bad].flat[0]))
    elif values is None:
        WATCH.get().record(bad.any(), message)
    elif bad.size:
        # XLA vectorizes a minimum, but not an argmax.
        first = jnp.where(bad.ravel(), jnp.arange(bad.size), bad.size).min()
        WATCH.get().record(first < bad.size, message, jnp.take(values, first, mode="clip"))


def raise_fault(causes: dict[tuple[str, str], int], faults: Array) -> None:
    """Raise what a program reported, if anything. A mapped program reports once for each of its examples."""
    for number, culprit in faults.reshape(-1, 2).tolist():
        if number:
            place, message = list(causes)[number - 1]
            raise ExecutionError(place + message.replace("{}", str(culprit)))
