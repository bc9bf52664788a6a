"""What devices exchange. These ops stand in the program of one device, which every device runs on its own shards."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import common_dtype, like, normal_axis, require, require_choice, with_dim

# Each reduction, and the op that does it on tensors that stand side by side.
COMBINED_BY = {"sum": "Sum", "max": "Max", "min": "Min"}


def _require_devices(devices: int) -> None:
    require(devices > 1, f"it takes 2 devices or more, not {devices}")


@define("AllReduce", Trait.COLLECTIVE, standard=False)
def all_reduce(x: Value, *, devices: int, reduction: str = "sum") -> TensorType:
    """Every device gets the sum, or the extreme, of all devices' tensors."""
    _require_devices(devices)
    require_choice("reduction", reduction, tuple(COMBINED_BY))
    return like(x, common_dtype(x, among=NUMBERS))


@define("AllGather", Trait.COLLECTIVE, standard=False)
def all_gather(x: Value, *, devices: int, axis: int = 0) -> TensorType:
    """Every device gets all devices' tensors, joined in the devices' order."""
    _require_devices(devices)
    if x.shape is None:
        return like(x)
    axis = normal_axis(axis, len(x.shape))
    return TensorType(x.dtype, with_dim(x.shape, axis, dims.product([x.shape[axis], devices])))


@define("ReduceScatter", Trait.COLLECTIVE, standard=False)
def reduce_scatter(x: Value, *, devices: int, axis: int = 0, reduction: str = "sum") -> TensorType:
    """An AllReduce, of whose result each device keeps its own equal piece."""
    whole = all_reduce(x, devices=devices, reduction=reduction)
    if x.shape is None:
        return whole
    axis = normal_axis(axis, len(x.shape))
    size = x.shape[axis]
    require(not isinstance(size, int) or size % devices == 0, f"a size of {size} does not divide by {devices} devices")
    return TensorType(x.dtype, with_dim(x.shape, axis, dims.known(lambda n: n // devices, size)))
