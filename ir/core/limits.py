"""Limits far above what real models need, so that a tiny file cannot ask for the whole machine."""

from npulab.support.errors import LimitError

MAX_NODES = 1_000_000
MAX_NESTING = 32
MAX_RANK = 32
MAX_TENSOR_BYTES = 16 * 2**30


def check_tensor_bytes(size: int, what: str) -> None:
    if size > MAX_TENSOR_BYTES:
        raise LimitError(f"{what} needs {size / 2**30:,.1f} GiB; the limit is {MAX_TENSOR_BYTES >> 30} GiB a tensor")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(f"the graph has over {MAX_NODES:,} nodes, which is the limit")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"graphs are nested over {MAX_NESTING} deep, which is the limit")
