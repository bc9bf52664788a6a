"""The fluent builder: each op is inferred as it is added."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.ir.analysis.inference import infer, map_values
from npulab.ir.analysis.verifier import verify as verify_graph
from npulab.ir.core import dtypes
from npulab.ir.core.definition import OPS, RESULTS, OpDef, Trait, find_definition
from npulab.ir.core.graph import DECOMPOSITION, NOTHING, Graph, Node, Origin, Value
from npulab.ir.core.limits import check_node_count
from npulab.ir.core.types import TensorType
from npulab.ir.ops.control import fits_attributes
from npulab.support.errors import GraphError, InputError, ShapeError, UnsupportedError


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            self._counts[wish] += 1
            name = f"{wish}_{self._counts[wish]}"
        self.taken.add(name)
        return name


class Emitter:
    """Makes constants and inferred nodes. The builder and the rewrite driver share it."""

    def __init__(self, values: Iterable[str] = (), nodes: Iterable[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.value_names = Names(values)
        self.node_names = Names(nodes)

    def constant(self, array: Any, dtype: Any = None, *, name: str | None = None) -> Value:
        """A constant of the array. A `TensorType` in its place gives one without data."""
        data = array if dtype is None else np.asarray(array).astype(dtypes.as_dtype(dtype), copy=False)
        return Value.of(self.value_names.fresh(name or "const"), data)

    def op(
        self,
        op: str,
        /,
        *inputs: Any,
        name: str | None = None,
        outputs: int | Sequence[str | None] | None = None,
        after: Sequence[str] = (),
        marks: Mapping[str, Any] = NOTHING,
        **attrs: Any,
    ) -> Any:
        """Add a node, and give its result, or a tuple where it has several.

        An input is a value, None for an absent one, or a number, list or array that becomes a constant.
        `outputs` is how many results to take, or their names. `after` names nodes that must run first.
        """
        results = self.add(op, inputs, attrs, name=name, outputs=outputs, after=after, marks=marks).outputs
        return results[0] if len(results) == 1 else results

    def add(
        self,
        op: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] = NOTHING,
        *,
        name: str | None = None,
        outputs: int | Sequence[str | None] | None = None,
        after: Sequence[str] = (),
        marks: Mapping[str, Any] = NOTHING,
        origin: Origin | None = None,
    ) -> Node:
        """Like `op`, with the attributes as a mapping; gives the node."""
        definition = _definition(op, attrs)
        name = self.node_names.fresh(name or (op.rpartition(".")[2] if definition.decomposition else op).lower())
        operands = [self._operand(definition, index, inputs) for index in range(len(inputs))]
        while operands and operands[-1] is None:
            operands.pop()
        if definition.standard and RESULTS in definition.attributes and RESULTS not in attrs and outputs:
            attrs = {**attrs, RESULTS: range(outputs if isinstance(outputs, int) else len(outputs))}
        try:
            typed = completed_attributes(definition, operands, attrs)
        except ShapeError as error:
            raise ShapeError(f"{op} node {name!r}: {error}") from None
        types = infer(name, op, operands, typed)
        if outputs is None or isinstance(outputs, int):
            outputs = [None] * (outputs or definition.outputs or len(types))
        if len(outputs) > len(types):
            raise ShapeError(f"{op} node {name!r}: it has {len(types)} outputs, not {len(outputs)}")
        wishes = [wish or (name if len(outputs) == 1 else f"{name}:{index}") for index, wish in enumerate(outputs)]
        results = tuple(Value(self.value_names.fresh(wish), result) for wish, result in zip(wishes, types))
        return self.append(Node(name, op, tuple(operands), results, typed, tuple(after), marks, origin))

    def append(self, node: Node) -> Node:
        """Add a finished node as it is. Its names must be free: take them from `node_names` and `value_names`."""
        self.node_names.taken.add(node.name)
        self.value_names.taken.update(value.name for value in node.outputs)
        self.nodes.append(node)
        check_node_count(len(self.nodes))
        return node

    def _operand(self, op: OpDef, index: int, inputs: Sequence[Any]) -> Value | None:
        item = inputs[index]
        if item is None or isinstance(item, Value):
            return item
        if isinstance(item, np.ndarray | np.generic):
            return self.constant(item)
        # As in NumPy, a Python number takes the dtype of the tensor beside it; sizes and indices are int64.
        array = np.asarray(item)
        peers = [value.dtype for value in inputs if isinstance(value, Value) and value.dtype != dtypes.BOOL]
        has_fractions = array.dtype.kind == "f" and array.size > 0
        if array.dtype.kind not in "iuf":
            return self.constant(array)
        alone = dtypes.FLOAT32 if has_fractions else dtypes.INT64
        is_number = (
            has_fractions or Trait.ELEMENTWISE in op.traits or (Trait.DECOMPOSED in op.traits and not array.ndim)
        )
        dtype = peers[0] if peers and is_number else alone
        if dtype in dtypes.INTEGERS and not np.array_equal(array.astype(dtype), array):
            raise InputError(f"{op.name}: {item!r} does not fit {dtype.name}; pass an array of the dtype that you mean")
        return self.constant(array, dtype)


def _definition(op: str, attrs: Mapping[str, Any]) -> OpDef:
    """The record from which to make a node. A copy keeps the body that it brings, while that fits its attributes."""
    if not isinstance(op, str):
        raise InputError(f"an op is given by its name, not as {op!r}")
    carried = find_definition(op, attrs)
    if carried and (Trait.DECOMPOSED not in carried.traits or op not in OPS or fits_attributes(attrs)):
        return carried
    if op not in OPS:
        close = difflib.get_close_matches(op, OPS, 1)
        raise UnsupportedError(f"op {op} ({f'did you mean {close[0]}?' if close else 'npulab.define_op adds one'})")
    return OPS[op]


def completed_attributes(op: OpDef, inputs: Sequence[Value | None], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attributes with their defaults, and with the op's body if it has one."""
    if op.decomposition is None:
        return op.read_attrs(given)
    attrs = op.read_attrs({name: item for name, item in given.items() if name != DECOMPOSITION})
    op.require_operands(inputs)
    return {**attrs, DECOMPOSITION: op.decomposition(inputs, attrs)}


class FluentBuilder(Emitter):
    def __init__(self, name: str = "graph", level: str = "graph") -> None:
        super().__init__()
        self.name = name
        self.level = level
        self.inputs: list[Value] = []

    def input(self, name: str, dtype: Any, shape: Iterable[Any] | None, format: str = "ND") -> Value:
        """Add an input. A dimension is an int, a symbol's name or None; a shape of None has an unknown rank."""
        if name in self.value_names.taken:
            raise GraphError(f"the name {name!r} is taken")
        self.inputs.append(Value(self.value_names.fresh(name), TensorType(dtype, shape, format)))
        return self.inputs[-1]

    def build(self, *outputs: Value, verify: bool = True, **named: Value) -> Graph:
        """The graph with these outputs. A keyword names its output: `build(logits=y)`."""
        for value in (*outputs, *named.values()):
            if not isinstance(value, Value):
                raise InputError(f"an output must be a value, not {type(value).__name__}")
        graph = Graph(self.name, tuple(self.inputs), tuple(self.nodes), (*outputs, *named.values()), self.level)
        if verify:
            verify_graph(graph)
        return name_outputs(graph, [value.name for value in outputs] + list(named))


def name_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """Give the outputs these names. An input, or a value that goes out twice, passes through an Identity."""
    if [value.name for value in graph.outputs] == list(names) and len(set(names)) == len(names):
        return graph
    inputs = {value.name for value in graph.inputs}
    emitter = Emitter([*graph.values, *names], [node.name for node in graph.nodes])
    renames = {value.name: name for value, name in zip(graph.outputs, names) if value.name == name}
    outputs: list[Value] = []
    given: set[str] = set()
    for value, name in zip(graph.outputs, names):
        if name in given or (name in inputs and name != value.name):
            name = emitter.value_names.fresh(name)
        given.add(name)
        if (value.name in inputs and value.name != name) or renames.setdefault(value.name, name) != name:
            copy = Value(emitter.value_names.fresh(name), value.type)
            emitter.append(Node(emitter.node_names.fresh(name), "Identity", (value,), (copy,)))
            renames[copy.name] = name
            value = copy
        outputs.append(value)
    for name in given & graph.values.keys() - renames.keys() - inputs:
        renames[name] = emitter.value_names.fresh(name)  # an inner value had the name
    extended = replace(graph, nodes=graph.nodes + tuple(emitter.nodes), outputs=tuple(outputs))
    return map_values(
        extended, lambda value: replace(value, name=renames[value.name]) if value.name in renames else value
    )
