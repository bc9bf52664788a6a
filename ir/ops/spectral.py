"""Fourier transforms. A last axis of 2 holds complex numbers, and one of 1 real numbers."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import FLOAT32, FLOATS, INDICES, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Dim
from npulab.ir.ops.rules import common_dtype, conflict, normal_axis, require, require_same, require_scalar, with_dim


def _count(value: Value) -> Dim:
    common_dtype(value, among=INDICES)
    require_scalar(value)
    count = value.elements[0] if value.elements else None
    require(not isinstance(count, int) or count > 0, f"{value.name!r} must be positive, not {count}")
    return count


def _half(length: Dim) -> Dim:
    return None if length is None else length // 2 + 1


def _require_parts(x: Value, *allowed: int) -> None:
    require(
        x.shape is None or (len(x.shape) > 1 and not all(conflict(x.shape[-1], parts) for parts in allowed)),
        f"the last axis of {x.type} must be {' or '.join(map(str, allowed))}",
    )


@define("DFT", static=["dft_length", "axis"])
def dft(
    x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> TensorType:
    dtype = common_dtype(x, among=FLOATS)
    _require_parts(x, *((2,) if onesided and inverse else (1,) if onesided else (1, 2)))
    require_scalar(axis)
    require(axis is None or axis.dtype in INDICES, "the axis must be an integer")
    if x.shape is None:
        return TensorType(dtype, None)
    parts = 1 if onesided and inverse else 2
    chosen = -2 if axis is None else axis.elements[0] if axis.elements else None
    if not isinstance(chosen, int):
        return TensorType(dtype, (*[None] * (len(x.shape) - 1), parts))
    chosen = normal_axis(chosen, len(x.shape))
    require(chosen < len(x.shape) - 1, "the last axis is not one of the signal's")
    length = x.shape[chosen] if parts == 2 else dims.known(lambda n: 2 * (n - 1), x.shape[chosen])
    length = length if dft_length is None else _count(dft_length)
    require(length != 0, "the signal is empty")
    return TensorType(
        dtype, (*with_dim(x.shape[:-1], chosen, _half(length) if onesided and not inverse else length), parts)
    )


@define("STFT", static=["frame_step", "frame_length"])
def stft(
    x: Value, frame_step: Value, window: Value | None = None, frame_length: Value | None = None, *, onesided: int = 1
) -> TensorType:
    require_same(x, (None,) * 3)
    _require_parts(x, *((1,) if onesided else (1, 2)))
    batch, samples, _ = x.shape or (None,) * 3
    require_same(window, (frame_length and _count(frame_length),))
    length = _count(frame_length) if frame_length else (window.shape or (None,))[0] if window else samples
    frames = dims.known(lambda n, size, step: (n - size) // step + 1, samples, length, _count(frame_step))
    require(length != 0 and not (isinstance(frames, int) and frames < 1), f"{x.type} holds no frame of {length}")
    return TensorType(common_dtype(x, window, among=FLOATS), (batch, frames, _half(length) if onesided else length, 2))


@define(
    "MelWeightMatrix", Trait.FILL | Trait.DISCONTINUOUS, static=["bins", "dft_length", "sample_rate", "low", "high"]
)
def mel_weights(
    bins: Value, dft_length: Value, sample_rate: Value, low: Value, high: Value, *, output_datatype: DType = FLOAT32
) -> TensorType:
    _count(sample_rate)
    common_dtype(low, high, among=FLOATS)
    require_scalar(low, high)
    return TensorType(output_datatype, (_half(_count(dft_length)), _count(bins)))
