"""Runs CANN's ops. A phony op here is the concat or split that it stands for; only memory mode skips it."""

from __future__ import annotations

from npulab.interp.backend.implementation import Call, Tensor, implements, namespace
from npulab.ir.ops.cann import joint_axis


# A TransData that changes the order of elements never comes here: see layout.py.
@implements("TensorMove", "TransData", runs="host")
def copy(call: Call, x: Tensor) -> Tensor:
    return x


@implements("PhonyConcat", runs="host")
def phony_concat(call: Call, *pieces: Tensor) -> Tensor:
    return namespace(*pieces).concatenate(pieces, joint_axis(call.attrs))


@implements("PhonySplit", runs="host")
def phony_split(call: Call, x: Tensor) -> Tensor:
    return namespace(x).split(x, len(call.results), joint_axis(call.attrs))
