"""Tensor parallelism: cuts a graph's weights among devices, and inserts the collectives that this takes."""

from npulab.ir.sharding import Cut, Sharding
from npulab.passes.parallel.tensor_parallel import TensorParallel, shard

__all__ = ["Cut", "Sharding", "TensorParallel", "shard"]
