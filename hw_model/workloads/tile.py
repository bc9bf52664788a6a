"""A tiled kernel costs what its tiling was priced at. One that does other work is priced by counting that work."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import FitError, KernelCost, Slot
from npulab.hw_model.templates.search import price
from npulab.hw_model.templates.template import template_of
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.describe import describe
from npulab.hw_model.workloads.launch import Launch, describes
from npulab.ir import Node
from npulab.ir.core import dtypes
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.kernel import untiled
from npulab.ir.tile_program.work import Work, work_of


def is_as_priced(kernel: Node) -> bool:
    """Whether the body holds and moves just what the model reported for the kernel's tiling."""
    work = work_of(kernel)
    return bool(kernel.marks.get(tile.PRICED) == {**work.peak_bytes, **work.moved_bytes})


@describes(tile.KERNEL)
def tiled(node: Node) -> list[Launch]:
    if (source := untiled(node)) and tile.TILING in node.marks and is_as_priced(node):
        tiling = node.marks[tile.TILING]
        return [
            launch if launch.part else replace(launch, tiling=template_of(launch.work).tiling_type(**tiling))
            for launch in describe(source)
        ]
    counted = work_of(node)
    stream = _as_stream(counted)
    return [
        Launch(
            "matmul" if counted.macs else "fused",
            stream,
            node.operands[:1] or [None],
            caveat="its loop nest is its own, so only its bytes and operations are counted",
            cost=partial(_counted_cost, node, counted, stream),
        )
    ]


def _as_stream(counted: Work) -> VectorKernel:
    """A flat kernel with the same traffic to global memory, and as many vector operations."""
    read = sum(size for path, size in counted.moved_bytes.items() if path.startswith("gm->"))
    written = sum(size for path, size in counted.moved_bytes.items() if path.endswith("->gm"))
    points = max(read // 4, written // 4, counted.vector_elements, 1)

    def stream(elements: float) -> Stream:
        return Stream(dtypes.FLOAT32, share=max(elements, 1) / points)

    ops = (("Add", stream(counted.vector_elements)),)
    return VectorKernel((points,), (stream(read / 4),), (stream(written / 4),), ops)


def _counted_cost(node: Node, counted: Work, stream: VectorKernel, chip: Chip) -> KernelCost:
    for buffer, peak in counted.peak_bytes.items():
        if peak > chip.buffers[buffer]:
            raise FitError("its tiles", buffer, peak, chip.buffers[buffer])
    cores = min(counted.cores, chip.vector_cores)
    cost = price(stream, replace(chip, vector_cores=cores))
    pipes = dict(cost.pipe_us)
    if counted.macs:
        factors = (each.inputs[1] for each in node.attrs["body"].walk() if each.op == "tile.MatMul")
        rate = min(chip.peak_flops(value.dtype) for value in factors) * min(cores / chip.cube_cores, 1)
        pipes["cube"] = 2e6 * counted.macs / rate
    return replace(
        cost,
        slots=tuple(Slot(buffer, buffer, peak, 1) for buffer, peak in counted.peak_bytes.items()),
        path_bytes=counted.moved_bytes,
        pipe_us=pipes,
        latency_us=max(cost.latency_us, cost.launch_us + pipes.get("cube", 0)),
    )
