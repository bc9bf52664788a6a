"""The ops that hold graphs: If, Loop, Scan, and any with a decomposition.

Bodies are closed: what ONNX captures by name comes as the last operands. A body's last inputs stand for those
operands, in order. Both branches of an If take them all.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from npulab.ir import dims
from npulab.ir.core.definition import ANY_DECOMPOSED, Ints, Trait, define, definition_of, has_trait
from npulab.ir.core.dtypes import BOOL, INT64, DType
from npulab.ir.core.graph import DECOMPOSITION, Graph, Node, Value, fingerprint, freeze
from npulab.ir.core.marks import MADE_FOR
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Dim
from npulab.ir.ops.rules import conflict, normal_axis, require, same_dim
from npulab.support.errors import ShapeError

CONTROL_OPS = ("If", "Loop", "Scan")
BRANCHES = ("then_branch", "else_branch")
_TYPINGS_A_BODY = 16
_WIDEST: ContextVar[dict[Hashable, list[TensorType]]] = ContextVar("widest")


class Typed(NamedTuple):
    """A node's bodies as inferred from its operands, and the types of its results."""

    bodies: dict[str, Graph]
    results: list[TensorType]


_TYPINGS: RuleTable[Callable[..., Typed]] = RuleTable()


@define("If", Trait.CONTROL, outputs=None)
def if_(condition: Value, *captures: Value, then_branch: Graph, else_branch: Graph) -> list[TensorType]:
    return _typed_if(condition, *captures, then_branch=then_branch, else_branch=else_branch).results


@define("Loop", Trait.CONTROL, outputs=None)
def loop(
    trips: Value | None = None, condition: Value | None = None, *values: Value, body: Graph, num_captures: int = 0
) -> list[TensorType]:
    """The body takes (index, condition, *carried, *captures) and gives (condition, *carried, *stacked)."""
    return _typed_loop(trips, condition, *values, body=body, num_captures=num_captures).results


@define("Scan", Trait.CONTROL, outputs=None)
def scan(
    *values: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    num_captures: int = 0,
) -> list[TensorType]:
    """The body takes (*carried, *slices, *captures) and gives (*carried, *stacked)."""
    attrs = {
        "body": body,
        "num_scan_inputs": num_scan_inputs,
        "scan_input_axes": scan_input_axes,
        "scan_input_directions": scan_input_directions,
        "scan_output_axes": scan_output_axes,
        "scan_output_directions": scan_output_directions,
        "num_captures": num_captures,
    }
    return _typed_scan(*values, **attrs).results


@define(ANY_DECOMPOSED, Trait.DECOMPOSED, outputs=None, standard=False)
def decomposed(*inputs: Value | None, **attrs: Any) -> list[TensorType]:
    return _typed_decomposition(*inputs, **attrs).results


def fits_attributes(attrs: Mapping[str, Any]) -> bool:
    """Whether the decomposition among the attributes was made for the others as they are now."""
    others = {name: item for name, item in attrs.items() if name != DECOMPOSITION}
    return bool(fingerprint(freeze(others)) == fingerprint(attrs[DECOMPOSITION].marks.get(MADE_FOR, {})))


def with_typed_bodies(node: Node) -> Node:
    """The node with its bodies inferred again from its operands, as after their shapes were bound."""
    if (typing := _TYPINGS.get(node)) is None:
        return node
    bodies = typing(*node.inputs, **node.attrs).bodies
    return node if bodies == node.subgraphs else replace(node, attrs={**node.attrs, **bodies})


def decided(condition: Value) -> bool | None:
    """The value of a condition, if inference knows it."""
    return bool(condition.elements[0]) if condition.elements and condition.elements[0] is not None else None


def either(a: TensorType, b: TensorType) -> TensorType:
    """What holds for a tensor that may have either type."""
    require(a.dtype == b.dtype, f"a result is {a.dtype.name} one way and {b.dtype.name} the other")
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return TensorType(a.dtype, None)
    return TensorType(a.dtype, [x if x == y else None for x, y in zip(a.shape, b.shape)])


def settled(
    place: Hashable, start: Sequence[Value], make_body: Callable[[list[TensorType]], Graph], skip: int
) -> Graph:
    """A body for carried types that hold in every round. Its carried results follow the first `skip`.

    While the loops around it settle, its types only get wider. So the loop at one `place` goes on from where it last
    stood, or the work would double at each depth.
    """
    token = _WIDEST.set(widest := _WIDEST.get({}))
    try:
        carried = [TensorType(value.dtype, value.shape) for value in start]
        if [each.dtype for each in widest.get(place, ())] == [each.dtype for each in carried]:
            carried = list(map(either, carried, widest.get(place, ())))
        while True:
            body, count = make_body(carried), skip + len(carried)
            require(len(body.outputs) >= count, f"its body must give {count} results or more")
            widest[place] = [either(old, new.type) for old, new in zip(carried, body.outputs[skip:])]
            if widest[place] == carried:
                return body
            carried = widest[place]
    finally:
        _WIDEST.reset(token)


def loop_counters(body_shapes: Sequence[dims.Shape | None]) -> list[TensorType]:
    """The types of a Loop body's index and condition: scalars, unless the body wants lists of one."""
    index, condition = ((1,) * len(shape or ()) for shape in body_shapes)
    return [TensorType(INT64, index), TensorType(BOOL, condition, elements=[True])]


def slice_types(sequences: Sequence[Value], axes: Ints | None) -> list[TensorType]:
    """The type of one round's slice of each sequence that a Scan walks."""
    types = []
    for value, axis in zip(sequences, listed(axes, len(sequences))):
        shape = None if value.shape is None else list(value.shape)
        if shape is not None:
            del shape[normal_axis(axis, len(shape))]
        types.append(TensorType(value.dtype, shape))
    return types


def listed(entries: Ints | None, count: int) -> Ints:
    require(not entries or len(entries) == count, f"{list(entries or ())} must have {count} entries")
    return entries or (0,) * count


def runs_every_trip(condition: Value | None, body: Graph) -> bool:
    return (condition is None or decided(condition) is True) and decided(body.outputs[0]) is True


def static_operands(node: Node) -> frozenset[int]:
    """The positions of the operands that must be known before the node can be traced.

    Where shapes change from round to round that is all of them, and the node then runs step by step.
    """
    if _TYPINGS.get(node) is None:
        record = definition_of(node)
        return (
            frozenset(at for at in record.static if at < len(node.inputs) and node.inputs[at])
            if record
            else frozenset()
        )
    if node not in _STATIC:
        _STATIC[node] = frozenset(index for index in _static_operands(node) if node.inputs[index] is not None)
    return _STATIC[node]


_STATIC: WeakKeyDictionary[Node, frozenset[int]] = WeakKeyDictionary()


def _static_operands(node: Node) -> set[int]:
    if node.decomposition:
        present = [index for index, value in enumerate(node.inputs) if value]
        return {present[index] for index in _shaping_positions(node.decomposition)}
    if node.op == "If":
        branches = [node.attrs[name] for name in BRANCHES]
        results = zip(*(branch.outputs for branch in branches))
        same = all(a.shape is not None and None not in a.shape and a.shape == b.shape for a, b in results)
        positions = {index + 1 for branch in branches for index in _shaping_positions(branch)}
        return positions if same and decided(node.operands[0]) is None else positions | {0}
    body, everything = node.attrs["body"], set(range(len(node.inputs)))
    is_loop = node.op == "Loop"
    first_capture = len(body.inputs) - node.attrs["num_captures"]
    carried = range(2, first_capture) if is_loop else range(first_capture - node.attrs["num_scan_inputs"])
    grows = any(value and value.shape != body.inputs[i].shape for i, value in enumerate(node.inputs) if i in carried)
    positions = _shaping_positions(body)
    if grows or any(index < first_capture for index in positions):
        return everything
    if not is_loop:
        return positions
    trips, condition = (*node.inputs, None, None)[:2]
    if len(node.outputs) > len(carried):
        counted = trips is not None and decided(body.outputs[0]) is True
        return positions | ({0, 1} & everything) if counted else everything
    # A count that is known anyway gives a loop that JAX can differentiate.
    known = trips is not None and trips.elements and runs_every_trip(condition, body)
    return positions | ({0, 1} & everything) if known else positions


def shaping_values(graph: Graph) -> set[str]:
    """The values whose contents decide a shape somewhere."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        if not has_trait(node, Trait.SHAPE_ONLY) and any(value.name in needed for value in node.outputs):
            needed.update(value.name for value in node.operands)
        needed.update(value.name for index in static_operands(node) if (value := node.inputs[index]))
    return needed


def _shaping_positions(body: Graph) -> set[int]:
    needed = shaping_values(body)
    return {index for index, value in enumerate(body.inputs) if value.name in needed}


@_TYPINGS.of("If")
def _typed_if(condition: Value, *captures: Value, **branches: Graph) -> Typed:
    _require_single(condition, BOOL, "the condition")
    counts = [len(branches[name].outputs) for name in BRANCHES]
    require(counts[0] == counts[1], f"its branches give {counts[0]} and {counts[1]} results")
    types = [value.type for value in _present(captures)]
    known = decided(condition)
    possible, failure = {}, None
    for name in BRANCHES if known is None else [BRANCHES[not known]]:
        # A branch that does not fit these shapes is fine, as long as it is not taken.
        try:
            possible[name] = retyped(branches[name], types)
        except ShapeError as error:
            failure = error
    if failure and not possible:
        raise failure
    first, *others = ([value.type for value in branch.outputs] for branch in possible.values())
    return Typed({**branches, **possible}, list(map(either, first, *others)) if others else first)


@_TYPINGS.of("Loop")
def _typed_loop(
    trips: Value | None = None, condition: Value | None = None, *values: Value, body: Graph, num_captures: int
) -> Typed:
    _require_single(trips, INT64, "the trip count")
    _require_single(condition, BOOL, "the condition")
    require(0 <= num_captures <= len(values), f"it cannot have {num_captures} captures")
    require(len(body.inputs) == 2 + len(values), f"its body must take {2 + len(values)} inputs")
    start = _present(values)[: len(values) - num_captures]
    captured = [value.type for value in values[len(start) :]]
    counters = loop_counters([value.shape for value in body.inputs[:2]])
    typed = settled(body, start, lambda carried: retyped(body, [*counters, *carried, *captured]), 1)
    _require_single(typed.outputs[0], BOOL, "its body's first result")
    count = trips.elements[0] if trips and trips.elements and runs_every_trip(condition, typed) else None
    count = dims.known(dims.maximum, count, 0)
    stacked = [_stacked(value, count, 0) for value in typed.outputs[1 + len(start) :]]
    return Typed({"body": typed}, [*(value.type for value in typed.inputs[2 : 2 + len(start)]), *stacked])


@_TYPINGS.of("Scan")
def _typed_scan(*values: Value, **attrs: Any) -> Typed:
    body, walked = attrs["body"], attrs["num_scan_inputs"]
    end = len(values) - attrs["num_captures"]
    require(0 < walked <= end <= len(values), f"it cannot scan {walked} of {end} inputs")
    start, sequences = _present(values)[: end - walked], values[end - walked : end]
    others = [*slice_types(sequences, attrs["scan_input_axes"]), *(value.type for value in values[end:])]
    typed = settled(body, start, lambda carried: retyped(body, [*carried, *others]), 0)
    count: Dim = None
    for value, axis in zip(sequences, listed(attrs["scan_input_axes"], walked)):
        count = same_dim(count, value.shape[axis] if value.shape else None, "its sequences differ in length")
    results = typed.outputs[len(start) :]
    listed(attrs["scan_input_directions"], walked)
    listed(attrs["scan_output_directions"], len(results))
    axes = listed(attrs["scan_output_axes"], len(results))
    stacked = [_stacked(value, count, axis) for value, axis in zip(results, axes)]
    return Typed({"body": typed}, [*(value.type for value in typed.inputs[: len(start)]), *stacked])


@_TYPINGS.of(Trait.DECOMPOSED)
def _typed_decomposition(*inputs: Value | None, **attrs: Any) -> Typed:
    require(isinstance(attrs[DECOMPOSITION], Graph), "its decomposition is no graph")
    require(fits_attributes(attrs), "its body was made for other attributes; make a new node with rw.op or b.op")
    body = retyped(attrs[DECOMPOSITION], [value.type for value in inputs if value])
    return Typed({DECOMPOSITION: body}, [value.type for value in body.outputs])


_RETYPED: WeakKeyDictionary[Graph, dict[object, Graph]] = WeakKeyDictionary()


def retyped(body: Graph, types: Sequence[TensorType]) -> Graph:
    """The body inferred afresh. Nothing of its old types is kept, since the new ones may be the wider."""
    require(len(body.inputs) == len(types), f"its body takes {len(body.inputs)} inputs, but is given {len(types)}")
    for value, given in zip(body.inputs, types):
        if not (given.origin or given).agrees_with(value.type.origin or value.type):
            raise ShapeError(f"its body takes {value!r}, but is given {given}")
    key = _facts(types)
    if key == _facts([value.type for value in body.inputs]) or any(v.type.origin for v in body.values.values()):
        return body
    remembered = _RETYPED.setdefault(body, {})
    if key not in remembered:
        if len(remembered) >= _TYPINGS_A_BODY:
            remembered.clear()
        remembered[key] = inferred_afresh(body, types)
    return remembered[key]


def inferred_afresh(graph: Graph, types: Sequence[TensorType]) -> Graph:
    """The graph from these input types alone. Of an opaque node's results, the fixed sizes are kept."""
    current = {value.name: replace(value, type=new) for value, new in zip(graph.inputs, types)}
    nodes = []
    for node in graph.nodes:
        inputs, attrs = tuple(value and current.get(value.name, value) for value in node.inputs), node.attrs
        try:
            if typing := _TYPINGS.get(node):
                bodies, results = typing(*inputs, **attrs)
                attrs = {**attrs, **bodies}
            elif record := definition_of(node):
                results = list(record.result_types(inputs, attrs))
            else:
                results = [_without_symbols(value.type) for value in node.outputs]
        except ShapeError as error:
            raise ShapeError(f"in its body, {node!r}: {error}") from None
        outputs = tuple(replace(old, type=new) for old, new in zip(node.outputs, results))
        current.update((value.name, value) for value in outputs)
        nodes.append(replace(node, inputs=inputs, outputs=outputs, attrs=attrs))
    inputs_now, outputs_now = ([current.get(v.name, v) for v in side] for side in (graph.inputs, graph.outputs))
    return replace(graph, inputs=tuple(inputs_now), nodes=tuple(nodes), outputs=tuple(outputs_now))


def _without_symbols(declared: TensorType) -> TensorType:
    return replace(declared, shape=declared.shape and tuple(n if type(n) is int else None for n in declared.shape))


def _facts(types: Sequence[TensorType]) -> object:
    # As text, since 0.0 and -0.0 compare equal.
    return tuple((each, repr(each.elements)) for each in types)


def _stacked(value: Value, count: Dim, axis: int) -> TensorType:
    if value.shape is None:
        return TensorType(value.dtype, None)
    axis = normal_axis(axis, len(value.shape) + 1)
    return TensorType(value.dtype, (*value.shape[:axis], count, *value.shape[axis:]))


def _present(values: Sequence[Value]) -> Sequence[Value]:
    require(all(value is not None for value in values), "an input is missing")
    return values


def _require_single(value: Value | None, dtype: DType, role: str) -> None:
    if value and (value.dtype != dtype or conflict(dims.product(value.shape or ()), 1)):
        raise ShapeError(f"{role} must be one {dtype.name}, not {value.type}")
