"""A collective has no result on one device. A sharded graph runs through its body, which has every device in it."""

from __future__ import annotations

from npulab.interp.backend.implementation import Call, Tensor, implements
from npulab.ir import Trait
from npulab.support.errors import ExecutionError


@implements(Trait.COLLECTIVE, runs="host")
def alone(call: Call, x: Tensor) -> Tensor:
    raise ExecutionError(f"it needs all {call['devices']} devices, so run the sharded graph, not that of one device")
