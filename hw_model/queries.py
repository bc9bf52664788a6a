"""Questions about one op, about its tilings, and about what a pass changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from npulab.hw_model.estimator import estimate
from npulab.hw_model.report import Estimate
from npulab.hw_model.target.chip import BUFFERS
from npulab.hw_model.target.chip_file import ChipLike
from npulab.hw_model.templates.search import Search, search
from npulab.hw_model.templates.work import Tiling
from npulab.ir import OPS, Graph, Shapes, TensorType, Trait, Value
from npulab.ir.build.builder import FluentBuilder
from npulab.support.errors import InputError
from npulab.support.table import Table


def op_graph(op: str, operands: Iterable[Any], dtype: Any, attrs: dict[str, Any]) -> Graph:
    builder = FluentBuilder(op)
    has_weights = op in OPS and Trait.CONVOLUTION in OPS[op].traits
    inputs = []
    for index, operand in enumerate(operands):
        given = TensorType(dtype, operand) if isinstance(operand, tuple) else operand
        if not isinstance(given, TensorType):
            inputs.append(operand)
        elif has_weights and index:  # a constant that takes no memory
            inputs.append(builder.constant(np.broadcast_to(np.ones((), given.dtype), given.static_shape)))
        else:
            builder.inputs.append(Value(builder.value_names.fresh(f"input{index}"), given))
            inputs.append(builder.inputs[-1])
    if not builder.inputs:
        raise InputError(
            f"no operand of {op} is a tensor: a shape is a tuple, as in (8, 128), and a list is a constant"
        )
    return builder.build(*builder.add(op, inputs, attrs, name=op).outputs, verify=False)


def estimate_op(
    op: str,
    *operands: Any,
    dtype: Any = "float16",
    chip: ChipLike = "910b2",
    tiling: Tiling | None = None,
    warm: bool = False,
    **attrs: Any,
) -> Estimate:
    """One op by its shapes: `estimate_op("Gemm", (512, 1024), (4096, 1024), transB=1)`.

    A tuple is the shape of a tensor of `dtype`, and a TensorType gives another dtype. A list, a number or an array is
    a constant, such as axes. With `warm`, L2 holds the operands at the start.
    """
    graph = op_graph(op, operands, dtype, attrs)
    resident = [value.name for value in graph.nodes[0].operands if warm]
    return estimate(graph, chip, None, resident, tilings={op: tiling} if tiling else None)


def best_tilings(cost: Estimate, count: int = 5, *, kernel: str | None = None) -> Table:
    """The fastest tilings of a kernel, which unless named is the op's own, or a graph's slowest."""
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"count must be whole and at least 1, not {count!r}")
    found = _search_again(cost, kernel)
    return _rows(found, found.ranking(), count)


def tiling_front(cost: Estimate, buffer: str | None = None, *, kernel: str | None = None) -> Table:
    """The tilings that nothing beats in both latency and use of a buffer, or of all buffers, the smallest first."""
    found = _search_again(cost, kernel)
    if buffer is not None and buffer not in found.use:
        raise InputError(f"the kernel uses {', '.join(found.use)}, not {buffer!r}")
    latency = found.times["latency"]
    order = np.lexsort((latency, found.use[buffer] if buffer else sum(found.use.values())))
    best_before = np.minimum.accumulate(np.r_[np.inf, latency[order][:-1]])
    return _rows(found, order[latency[order] < best_before], len(order))


def _search_again(cost: Estimate, name: str | None) -> Search:
    if not isinstance(cost, Estimate):
        raise InputError(f"give what estimate or estimate_op returned, not {type(cost).__name__}")
    kernels = [kernel for kernel in cost.kernels if name in (None, kernel.name)]
    if len(cost.graph.nodes) == 1:  # a layout conversion may outlast the convolution that it serves
        kernels = [kernel for kernel in kernels if kernel.name == cost.graph.nodes[0].name] or kernels
    if not kernels:
        raise InputError("the estimate has no kernel" + (f" named {name!r}" if name else ""))
    chosen = max(kernels, key=lambda kernel: kernel.latency_us)
    return search(chosen.cost.work, cost.chip, chosen.warm)


def _rows(found: Search, indices: Iterable[int], count: int) -> Table:
    """Tilings that differ only in asking for a second buffer that no core would use count as one."""
    rows: dict[Any, dict[str, Any]] = {}
    for index in indices:
        cost = found.cost(index)
        used = {f"{name}_bytes": cost.peak_bytes[name] for name in BUFFERS if name in found.use}
        row = {"tiling": cost.tiling, "cores": cost.tiling.cores, "latency_us": cost.latency_us, "bound": cost.bound}
        rows.setdefault((cost.slots, cost.tiles, cost.tails), row | used)
        if len(rows) == count:
            break
    return Table(rows.values())


def cost_change(
    before: Graph | Estimate,
    after: Graph | Estimate,
    chip: ChipLike = "910b2",
    shapes: Shapes | None = None,
    *,
    precision: Any = None,
) -> Table:
    """What a pass changed: a row for each op whose cost moved, the largest change first, and then the totals."""
    if isinstance(before, Estimate) != isinstance(after, Estimate):
        raise InputError("give two graphs or two estimates, so that both sides are priced alike")
    sides = [
        side if isinstance(side, Estimate) else estimate(side, chip, shapes, precision=precision)
        for side in (before, after)
    ]

    def row(op: str | None) -> dict[str, Any]:
        old, new = ([kernel.latency_us for kernel in side.kernels if op in (None, kernel.op)] for side in sides)
        counts = {"op": op or "total", "kernels_before": len(old), "kernels_after": len(new)}
        return counts | {"before_us": sum(old, 0.0), "after_us": sum(new, 0.0), "change_us": sum(new, 0.0) - sum(old)}

    rows = [row(op) for op in dict.fromkeys(kernel.op for side in sides for kernel in side.kernels)]
    moved = [row for row in rows if abs(row["change_us"]) > 1e-9 or row["kernels_before"] != row["kernels_after"]]
    memory = {"gm_bytes_before": sides[0].peak_bytes["gm"], "gm_bytes_after": sides[1].peak_bytes["gm"]}
    return Table([*sorted(moved, key=lambda row: -abs(row["change_us"])), row(None) | memory])
