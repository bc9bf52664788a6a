"""Reads the ops on sequences whose length is known. Such a sequence is only a list of tensors, so the IR needs none."""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto

from npulab.frontends.onnx.opsets.draft import Draft, known_numbers
from npulab.frontends.onnx.protos import domain_of
from npulab.frontends.onnx.reading.scope import Scope, Tensors
from npulab.ir import Value
from npulab.ir.ops.rules import normal_axis, require
from npulab.support.errors import UnsupportedError


def is_on_sequences(node: NodeProto, scope: Scope) -> bool:
    takes_one = bool(node.input) and scope.has_sequence(node.input[0])
    return not domain_of(node) and (node.op_type in _MAKERS or (takes_one and node.op_type in _READERS))


def read(node: Draft, sequence: Tensors | None) -> Value | Tensors:
    """`sequence` is the node's first input, if that is one."""
    if node.op in _MAKERS:
        require(sequence is None, "it takes tensors, not a sequence")
        return _MAKERS[node.op](node)
    assert sequence is not None
    return _READERS[node.op](node, sequence)


def _result(node: Draft, op: str, *inputs: Value, **attrs: int) -> Value:
    return node.emitter.add(op, inputs, attrs, name=node.name, outputs=node.outputs).output


def _split(node: Draft) -> Tensors:
    x, axis, sizes = node.x, node.attrs.get("axis", 0), node.input(1)
    whole = None if x.shape is None else x.shape[normal_axis(axis, len(x.shape))]
    # ONNX ignores keepdims beside a size. onnxruntime heeds it beside a scalar 1, which is how PyTorch exports unbind.
    is_one_by_one = not sizes or (sizes.rank == 0 and known_numbers(sizes) == (1,))
    keeps_axis = node.attrs.get("keepdims", 1) or not is_one_by_one
    if sizes and sizes.rank == 1 and sizes.type.is_static:
        count = sizes.type.size
    elif isinstance(whole, int) and (step := known_numbers(sizes) if sizes else (1,)):
        require(step[0] > 0, "the size of a piece must be positive")
        pieces = [min(step[0], whole - start) for start in range(0, whole, step[0])]
        count, sizes = len(pieces), node.constant("split", pieces)
    else:
        raise UnsupportedError("op SplitToSequence into a number of pieces that is not known")
    if not count:
        return ()
    names = [f"{node.outputs[0]}:{index}" for index in range(count)]
    parts = node.emitter.add("Split", [x, sizes], {"axis": axis}, name=node.name, outputs=names).outputs
    return parts if keeps_axis else tuple(node.helper("Squeeze", part, node.constant("axes", [axis])) for part in parts)


def _place(node: Draft, position: Value | None, length: int, last: int) -> int:
    """Without a position it is the last."""
    if (numbers := known_numbers(position) if position else (last,)) is None:
        raise UnsupportedError(f"op {node.op} at a position that is not known")
    require(len(numbers) == 1, "the position must be one number")
    require(-length <= numbers[0] <= last, f"position {numbers[0]} is out of range for {length} tensors")
    return int(numbers[0] + length * (numbers[0] < 0))


def _stacked(node: Draft, sequence: Tensors, axis: int) -> list[Value]:
    return [node.helper("Unsqueeze", each, node.constant("axes", [axis])) for each in sequence]


def _at(node: Draft, sequence: Tensors) -> Value:
    position, shapes = node.input(1), {each.shape for each in sequence}
    are_alike = len(shapes) == 1 and all(shape is not None and None not in shape for shape in shapes)
    if position and position.rank == 0 and known_numbers(position) is None and are_alike:
        return _result(node, "Gather", node.helper("Concat", *_stacked(node, sequence, 0), axis=0), position)
    return _result(node, "Identity", sequence[_place(node, position, len(sequence), len(sequence) - 1)])


def _insert(node: Draft, sequence: Tensors) -> Tensors:
    tensor, place = node.input(1), _place(node, node.input(2), len(sequence), len(sequence))
    assert tensor is not None
    return (*sequence[:place], tensor, *sequence[place:])


def _erase(node: Draft, sequence: Tensors) -> Tensors:
    require(sequence, "the sequence is empty")
    place = _place(node, node.input(1), len(sequence), len(sequence) - 1)
    return sequence[:place] + sequence[place + 1 :]


def _concat(node: Draft, sequence: Tensors) -> Value:
    axis = node.attrs["axis"]
    return _result(
        node, "Concat", *_stacked(node, sequence, axis) if node.attrs.get("new_axis") else sequence, axis=axis
    )


_MAKERS: dict[str, Callable[[Draft], Tensors]] = {
    "SplitToSequence": _split,
    "SequenceConstruct": lambda node: tuple(filter(None, node.inputs)),
    "SequenceEmpty": lambda node: (),
}
_READERS: dict[str, Callable[[Draft, Tensors], Value | Tensors]] = {
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceLength": lambda node, sequence: node.emitter.constant(len(sequence), "int64", name=node.outputs[0]),
    "ConcatFromSequence": _concat,
    "Identity": lambda node, sequence: sequence,
}
OPS_ON_SEQUENCES = (_MAKERS.keys() | _READERS.keys()) - {"Identity"}
