"""Ops whose weights are quantized in blocks, with several to a byte."""

from __future__ import annotations

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, rank_of, refuse
from npulab.ir.contrib.parts import cast, fixed_size, listed, part, plus, size, wide
from npulab.ir.core.dtypes import INT32, INT64, INTEGERS
from npulab.ir.core.graph import Value
from npulab.ir.ops.quantize import UINT8
from npulab.ir.ops.rules import normal_axis, require, require_choice

# What each code of bitsandbytes stands for, by `quant_type`: FP4, and NF4, whose codes are a normal's quantiles.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_CODEBOOKS = ((*_FP4, *-_FP4), _NF4)


def _unpacked(b: Emitter, packed: Value, bits: int) -> Value:
    """The last axis with a byte for each number. A byte's low bits come first."""
    if bits == 8:
        return packed
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    shifted = b.op("BitShift", b.op("Unsqueeze", packed, [-1]), shifts, direction="RIGHT")
    shape = listed(b, b.op("Shape", packed, end=-1), b.op("Mul", size(b, packed, -1), len(shifts)))
    return b.add("Reshape", [b.op("BitwiseAnd", shifted, 2**bits - 1), shape]).output


def _first(b: Emitter, x: Value, count: int) -> Value:
    return x if fixed_size(x, -1) == count else part(b, x, -1, 0, count)


@contrib("MatMulNBits")
def matmul_n_bits(
    b: Emitter,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` lets a kernel round x first, and does not oblige it to. The meaning is that it does not."""
    is_empty = 0 in (weights.shape or ())
    refuse(weight_prepacked=weight_prepacked, **{f"bits={bits}": bits not in (2, 4, 8), "empty weights": is_empty})
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    require(weights.dtype == UINT8, f"the weights must be uint8, not {weights.dtype.name}")
    blocks = -(-K // block_size)
    steps = _unpacked(b, b.op("Reshape", weights, [N, blocks, block_size * bits // 8]), bits)
    if zero_points and zero_points.dtype == UINT8:
        refuse(**{"both g_idx and packed zero points": g_idx})  # onnxruntime's CPU kernel then ignores the zero points
        zero_points = _first(b, _unpacked(b, b.op("Reshape", zero_points, [N, -1]), bits), blocks)
    factors, zeros = (each and b.op("Reshape", each, [N, blocks, 1]) for each in (scales, zero_points))
    if g_idx:  # each row of the weights names its block
        steps = b.op("Unsqueeze", _first(b, b.op("Reshape", steps, [N, -1]), K), [2])
        rows = _first(b, g_idx, K)
        factors, zeros = (each and b.op("Gather", each, rows, axis=1) for each in (factors, zeros))
    centred = b.op("Sub", cast(b, steps, x.dtype), cast(b, zeros, x.dtype) if zeros else 2 ** (bits - 1))
    matrix = _first(b, b.op("Reshape", b.op("Mul", centred, factors), [N, -1]), K)
    return plus(b, b.op("MatMul", x, b.op("Transpose", matrix, perm=(1, 0))), bias)


@contrib("MatMulBnb4")
def matmul_bnb4(
    b: Emitter,
    x: Value,
    weights: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The blocks run on from one row of the (N, K) weights into the next. A byte's high bits come first."""
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    refuse(**{"transB=0": not transB})  # onnxruntime's CPU kernel then contradicts the schema
    require_choice("quant_type", quant_type, (0, 1))
    shifted = b.op("BitShift", b.op("Reshape", weights, [-1, 1]), np.array([4, 0], np.uint8), direction="RIGHT")
    codes = _first(b, b.op("Reshape", b.op("BitwiseAnd", shifted, 15), [-1]), N * K)
    factors = b.op("Reshape", b.op("Expand", b.op("Reshape", absmax, [-1, 1]), [1, block_size]), [-1])
    levels = b.op("Gather", b.constant(_CODEBOOKS[quant_type], x.dtype), cast(b, codes, INT32))
    matrix = b.op("Reshape", b.op("Mul", levels, _first(b, factors, N * K)), [N, K])
    return b.add("MatMul", [x, b.op("Transpose", matrix, perm=(1, 0))]).output


@contrib("GatherBlockQuantized")
def gather_block_quantized(
    b: Emitter,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are taken are unpacked. An index that is out of range gives zeros."""
    rank, is_packed = rank_of(data), data.dtype == UINT8
    taken, blocked = normal_axis(gather_axis, rank), normal_axis(quantize_axis, rank)
    refuse(**{f"{data.dtype.name} data": data.dtype not in INTEGERS, "blocks along gather_axis": taken == blocked})
    refuse(**{"bytes whose blocks are not along the last axis": is_packed and blocked != rank - 1})
    require_choice("bits", bits, (2, 4, 8))
    require(block_size > 0, "block_size must be positive")
    indices, count = cast(b, indices, INT64), b.op("Gather", b.op("Shape", data), taken)
    is_within = b.op("And", b.op("Less", indices, count), b.op("Not", b.op("Less", indices, b.op("Neg", count))))
    indices = b.op("Where", is_within, indices, 0)
    steps, factors, zeros = (each and b.op("Gather", each, indices, axis=taken) for each in (data, scales, zero_points))
    assert steps and factors
    if is_packed:
        steps = _unpacked(b, steps, bits)
        middle = b.op("Expand", np.uint8(2 ** (bits - 1)), b.op("Shape", factors))
        zeros = part(b, _unpacked(b, zeros, bits), -1, 0, size(b, factors, -1)) if zeros else middle
    axis = blocked if blocked < taken else blocked - rank
    y = b.op("DequantizeLinear", steps, wide(b, factors), zeros, axis=axis, block_size=block_size)
    is_within = b.op("Unsqueeze", is_within, list(range(taken + 1 - rank, 0))) if taken + 1 < rank else is_within
    return cast(b, b.op("Where", is_within, y, 0.0), scales.dtype)
