"""What a cube kernel does on the way in and out, so that the ops before and after it cost no kernel of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from npulab.hw_model.fused_nodes.loading import is_packed, widens
from npulab.hw_model.templates.convolution.work import Convolution
from npulab.hw_model.templates.matmul.epilogue import FIXED_RESCALE, RESCALE, Epilogue
from npulab.hw_model.templates.matmul.work import Matmul
from npulab.hw_model.templates.vector.work import VectorKernel
from npulab.hw_model.workloads.body import Body
from npulab.hw_model.workloads.launch import Launch, logical
from npulab.ir import DType, Node, Value
from npulab.ir.core.dtypes import BFLOAT16, BITS, FLOAT16, INTEGERS, REALS


def fuse_round_cube(body: Body) -> None:
    for node in list(body.launches):
        launches = body.launches.get(node, [])
        if not launches or launches[0].part or isinstance(launches[0].work, VectorKernel):
            continue
        launch = _with_loads(body, launches[0])
        launch, result = _with_epilogue(body, node, launch) if len(launches) == 1 else (launch, node.outputs[0])
        for reader in body.readers(result):
            if reader and len(body.readers(result)) == 1 and _keeps_rows(reader):
                del body.launches[reader]
        body.launches[node] = [launch, *launches[1:]]


def _keeps_rows(node: Node) -> bool:
    """A copy from or to global memory takes any strides, so long as a row's elements lie side by side."""
    return node.op == "Transpose" and _order(node)[-1] == len(node.output.type.static_shape) - 1


def _order(transpose: Node) -> list[int]:
    rank = len(transpose.output.type.static_shape)
    return [axis % rank for axis in transpose.attrs["perm"] or range(rank - 1, -1, -1)]


def _with_loads(body: Body, launch: Launch) -> Launch:
    """The cube transposes as it loads, sums narrow floats in float32, and takes quantized operands."""
    work: Any = launch.work
    reads = [value and _untransposed(body, value) for value in launch.reads]
    if not isinstance(work, Matmul | Convolution) or not (reads[0] and reads[1]):
        return replace(launch, reads=reads)
    factors = reads[0], reads[1]
    steps = [maker for value in factors if (maker := _private_maker(body, value))]
    if len(steps) == 2 and (narrow := _common_source(steps)) is not None:
        for step in steps:
            body.launches.pop(step, None)
        rescale = RESCALE if narrow in INTEGERS else Epilogue()
        if _is_rescaled_by_column(steps):
            rescale = FIXED_RESCALE
        reads = [_untransposed(body, step.operands[0]) for step in steps]
        return replace(launch, work=replace(work, dtype=narrow, epilogue=rescale), reads=reads)
    unpacking, sources = _unpacking(body, factors[1]) if work.dtype in REALS else ([], [])
    if isinstance(work, Matmul) and any(map(is_packed, sources)):
        for step in unpacking:
            del body.launches[step]
        packed = replace(work, packed_b=sum(value.type.nbytes for value in sources) / factors[1].type.size)
        largest = max(sources, key=lambda value: value.type.nbytes)
        return replace(launch, kind="weight-only matmul", work=packed, reads=[reads[0], largest])
    return replace(launch, reads=reads)


def _is_rescaled_by_column(steps: Sequence[Node]) -> bool:
    return steps[0].op == "DequantizeLinear" and steps[0].operands[1].type.size == 1


def _untransposed(body: Body, value: Value) -> Value:
    while (maker := _private_maker(body, value)) and maker.op == "Transpose":
        if len(order := _order(maker)) - 1 not in order[-2:]:  # what lies side by side must stay within a matrix
            break
        body.launches.pop(maker, None)
        value = maker.operands[0]
    return value


def _private_maker(body: Body, value: Value) -> Node | None:
    """The node that makes a value for one reader alone, be that at run time or from a weight."""
    return body.graph.producers.get(body.stored(value).name) if len(body.readers(value)) < 2 else None


def _common_source(steps: Sequence[Node]) -> Any:
    """The narrow type that both factors were widened from, if the cube can multiply that."""
    first, second = (step.operands[0].dtype for step in steps)
    if all(map(widens, steps)):
        is_narrow = first in (FLOAT16, BFLOAT16) or (first in INTEGERS and BITS[first] == 8)
        return first if first == second and is_narrow and BITS[steps[0].output.dtype] == 32 else None
    # A scale for each block of k cannot be taken out of the sum.
    is_rescaled = all(step.op == "DequantizeLinear" and not step.attrs["block_size"] for step in steps)
    return first if is_rescaled and all(each in INTEGERS and BITS[each] == 8 for each in (first, second)) else None


def _unpacking(body: Body, weights: Value) -> tuple[list[Node], list[Value]]:
    """The vector ops that do nothing but make the weights, and the stored tensors that they make them from."""
    nodes: dict[Node, None] = {}
    sources: dict[Value, None] = {}
    waiting = [weights]
    while waiting:
        value = body.stored(waiting.pop())
        if (maker := body.maker(value)) is None:
            sources[value] = None
        elif maker not in nodes:
            nodes[maker] = None
            waiting += maker.operands
    is_vector = all(isinstance(launch.work, VectorKernel) for each in nodes for launch in body.launches[each])
    is_private = body.escaping(nodes) == [body.stored(weights)] and len(body.readers(weights)) == 1
    return (list(nodes), list(sources)) if is_vector and is_private else ([], [])


def _with_epilogue(body: Body, node: Node, launch: Launch) -> tuple[Launch, Value]:
    """The launch with the elementwise ops that follow it, and the value that it then stores."""
    work: Any = launch.work
    if not isinstance(work, Matmul | Convolution):
        return launch, node.outputs[0]
    chain = [node]
    for step, launches in body.launches.items():
        is_elementwise = [each.kind for each in launches] == ["elementwise"]
        if is_elementwise and math.prod(logical(step.outputs[0])) == math.prod(logical(node.output)):
            chain += [step] * any(body.maker(value) in chain for value in step.operands)
    while len(body.escaping(chain)) > 1:
        chain.pop()
    ops, reads, has_bias = list(work.epilogue.ops), dict[Value, None](), work.bias
    for step in chain[1:]:
        others = [value for value in step.operands if body.maker(value) not in chain and value.type.size > 1]
        is_fixed = all(body.maker(value) in chain or value.name in body.known for value in step.operands)
        columns = work.n if isinstance(work, Matmul) else work.groups * work.filters
        if step.op == "Add" and not (ops or has_bias) and [value.type.size for value in others] == [columns]:
            has_bias = True
        elif not (step.op == "Mul" and is_fixed and not others and len(set(step.operands)) > 1):  # the fixpipe scales
            ops += [op for op, _ in body.launches[step][0].work.ops]  # type: ignore[attr-defined]
            reads |= dict.fromkeys(map(body.stored, others))
    for step in chain[1:]:
        del body.launches[step]
    result = chain[-1].outputs[0]
    epilogue = Epilogue(_rescaled(work, ops, result.dtype), tuple(float(value.type.nbytes) for value in reads))
    work = replace(work, out_dtype=result.dtype, bias=has_bias, epilogue=epilogue)
    return replace(launch, work=work, reads=[*launch.reads, *reads]), result


def _rescaled(work: Matmul | Convolution, ops: Sequence[str], result: DType) -> tuple[str, ...]:
    """A fixpipe scales sums into 8 bits or float16. The matmuls into floats that were measured used the vector unit."""
    if "Rescale" not in ops:
        return tuple(ops)
    if BITS[result] <= 8 or (result == FLOAT16 and isinstance(work, Convolution)):
        return tuple("Cast" if op == "QuantizeLinear" else op for op in ops)  # its scale joins the others
    return tuple("Mul" if op == "Rescale" else op for op in ops)
