"""The effects that a data sheet does not give. `npulab calibrate` fits them, each within its stated range."""

from dataclasses import dataclass, field, fields
from typing import Any


def _cube(prior: float, low: float, high: float) -> Any:
    return field(default=prior, metadata={"unit": "cube", "low": low, "high": high})


def _vector(prior: float, low: float, high: float) -> Any:
    return field(default=prior, metadata={"unit": "vector", "low": low, "high": high})


@dataclass(frozen=True)
class Coefficients:
    """No efficiency can pass 1 and no overhead can fall below 0, so no fit beats the roofline."""

    cube_launch_us: float = _cube(2.5, 1.0, 30)
    cube_ramp_us: float = _cube(3.0, 0.01, 30)  # to get all cores going, which a long kernel hides
    cube_efficiency: float = _cube(0.98, 0.2, 1)
    int8_efficiency: float = _cube(0.9, 0.1, 1)  # on top of that, as results are rescaled
    cube_step_cycles: float = _cube(10, 2, 500)  # to issue one multiply from L0
    l1_copy_cycles: float = _cube(50, 10, 3000)  # to start the copies of one step into L1
    cube_l2_efficiency: float = _cube(0.9, 0.1, 1)
    cube_gm_efficiency: float = _cube(0.8, 0.1, 1)
    burst_mib: float = _cube(16, 0.1, 100)  # of a kernel's misses, that come at the data sheet's bandwidth
    l2_leak: float = _cube(0.3, 0.001, 5)  # the part of a resident tensor that is lost, for each L2 of its size
    cube_l2_share: float = _cube(0.6, 0.05, 1)  # of L2, that a kernel's tensors can really keep
    miss_stall: float = _cube(0.5, 0.01, 2)  # how much of a miss the cube waits out, where cores share the tile
    refetch: float = _cube(0.5, 0.01, 10)  # how often the part of the operands that overflows L2 is read again
    misaligned_rows: float = _cube(1.5, 0.01, 3)  # extra load time for rows that do not start on a line
    aliased_rows: float = _cube(0.1, 0.001, 5)  # the same for rows a large power of two apart, which collide
    thin_depth_cycles: float = _cube(4.0, 0.01, 50)  # for each element of k, with under one block of rows
    cube_write_exposure: float = _cube(0.5, 0.01, 3)  # of writing a tile out, where L0C has a single buffer

    vector_launch_us: float = _vector(1.4, 1.0, 30)
    vector_core_start_us: float = _vector(0.03, 0.001, 1)
    vector_gm_efficiency: float = _vector(0.85, 0.1, 1)
    vector_core_gm_rate: float = _vector(25, 2, 256)  # bytes a cycle that one core alone gets from global memory
    vector_l2_share: float = _vector(0.6, 0.05, 1)
    overlap_loss: float = _vector(0.1, 0.01, 1)  # of the shorter of copying and arithmetic, that is not hidden
    ragged_row_cycles: float = _vector(30, 0.5, 1000)  # to copy a row that is no multiple of 32 bytes
    vector_slowdown: float = _vector(1.0, 0.3, 10)  # all arithmetic, against the published cycles
    gelu_factor: float = _vector(1.0, 0.1, 20)  # these five: the vendor's kernel against our recipe for it
    mish_factor: float = _vector(1.0, 0.1, 20)
    softmax_factor: float = _vector(1.0, 0.1, 20)
    row_norm_factor: float = _vector(1.0, 0.1, 20)
    group_norm_factor: float = _vector(1.0, 0.1, 20)
    int64_factor: float = _vector(4.0, 0.5, 200)  # 64-bit arithmetic is emulated
    reduce_setup_us: float = _vector(2.0, 0.01, 50)
    reduce_row_cycles: float = _vector(20, 0.5, 2000)  # to finish each row of a reduction
    outer_reduce_factor: float = _vector(1.5, 0.3, 30)  # for reducing an axis that is not the last
    transpose_setup_us: float = _vector(5.0, 0.01, 100)
    transpose_factor: float = _vector(1.0, 0.05, 30)
    ragged_transpose_factor: float = _vector(1.5, 0.3, 30)  # where a side is no multiple of 16
    ragged_half_factor: float = _vector(1.0, 0.1, 20)  # on top of that, for 16-bit elements
    byte_transpose_factor: float = _vector(2.0, 0.1, 200)  # for 8-bit elements
    short_run_cycles: float = _vector(10, 0.1, 1000)  # for each run that a transpose of three or more axes leaves
    row_move_cycles: float = _vector(10, 0.1, 1000)  # for each row of a transpose that keeps the last axis


EFFECTS = {item.name: item.metadata for item in fields(Coefficients)}
