"""Values, nodes and graphs. All are immutable, so snapshots share whatever a pass left alone."""

from __future__ import annotations

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn, final

import numpy as np

from npulab.ir.core.dtypes import Array, DType, frozen_copy
from npulab.ir.core.marks import DEFAULTS, GUESSED, NO_TASK, OFFSET
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.dims import Shape, SymDim

LEVELS = ("graph", "device", "kernel", "tile")
# The attribute in which a node of a user's op, or of an ONNX function, carries its body.
DECOMPOSITION = "decomposition"


class Attrs(dict[str, Any]):
    """A dict that cannot change. `attrs | {"axis": 0}` gives a plain, changed copy."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a graph cannot be changed in place; make a new node with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Attrs, (dict(self),)


NOTHING = Attrs()


def freeze(item: Any) -> Any:
    """An attribute or a mark in its immutable form."""
    if isinstance(item, Attrs | str | int):
        return item
    if isinstance(item, Mapping):
        return Attrs({key: freeze(part) for key, part in item.items()}) if item else NOTHING
    if isinstance(item, list | tuple):
        return tuple(map(freeze, item))
    if isinstance(item, np.ndarray) and item.flags.writeable:
        return frozen_copy(item)
    return item.item() if isinstance(item, np.generic) else item


def fingerprint(item: Any) -> Any:
    """A hashable stand-in for an attribute: equal only where the two mean the very same."""
    if isinstance(item, Mapping):
        return tuple((key, fingerprint(item[key])) for key in sorted(item))
    if isinstance(item, tuple):
        return tuple(map(fingerprint, item))
    if isinstance(item, np.ndarray):
        content = np.ascontiguousarray(item).reshape(-1).view(np.uint8)
        return item.dtype.name, item.shape, hashlib.sha1(content.data, usedforsecurity=False).digest()
    if isinstance(item, Graph):
        return item.digest
    return item.hex() if isinstance(item, float) else item.name if isinstance(item, np.dtype) else item


@final
@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Value:
    """A tensor, known by its name within one graph. A constant has no producer, and holds `data` or lacks it."""

    name: str
    type: TensorType
    data: Array | None = None
    # What passes recorded about the value, such as its offset in memory.
    marks: Mapping[str, Any] = field(default_factory=lambda: NOTHING)
    # Of a constant without data, what tells it from every other.
    identity: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "marks", freeze(self.marks))
        if self.data is not None:
            object.__setattr__(self, "data", freeze(self.data))

    @staticmethod
    def of(name: str, array: Any) -> Value:
        """A constant. A read-only array is shared; anything else is copied. A type gives one without data."""
        if isinstance(array, TensorType):
            return Value(name, TensorType(array.dtype, array.static_shape), identity=uuid.uuid4().hex)
        data = array if isinstance(array, np.ndarray) and not array.flags.writeable else frozen_copy(array)
        elements = data.ravel().tolist() if data.size <= MAX_CARRIED else None
        return Value(name, TensorType(data.dtype, data.shape, elements=elements), data)

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.identity is not None

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int | None:
        return self.type.rank

    @property
    def elements(self) -> tuple[Any, ...] | None:
        return self.type.elements

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


class Origin(NamedTuple):
    """Where a node came from: the function or fused kernel that held it, or the node of which it is a changed copy."""

    node: str
    op: str
    inner: str  # its own name in there; empty for a copy


@final
@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Node:
    """One op. An absent optional input is None. A graph in `attrs` sees only what the node hands to it."""

    name: str
    op: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=lambda: NOTHING)
    # Control edges: the names of nodes that must run first.
    after: tuple[str, ...] = ()
    # What passes recorded about the node, such as `_no_task` or its schedule.
    marks: Mapping[str, Any] = field(default_factory=lambda: NOTHING)
    origin: Origin | None = None

    # The first ONNX opset, from the given one on, that can spell a node, and in how many nodes. The package sets it.
    onnx_spelling: ClassVar[Callable[[Node, int], tuple[int, int] | None]]

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs", "after"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "attrs", freeze(self.attrs))
        object.__setattr__(self, "marks", freeze(self.marks))

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are present."""
        return tuple(value for value in self.inputs if value is not None)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: item for name, item in self.attrs.items() if isinstance(item, Graph)}

    @property
    def decomposition(self) -> Graph | None:
        """The op's meaning in simpler ops, with an input for each operand that is present."""
        return self.attrs.get(DECOMPOSITION)

    def __repr__(self) -> str:
        return f"{self.op} node {self.name!r}"


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in the order in which they run. Nothing is checked here: that is the job of `verify`."""

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    level: str = "graph"
    # Control edges into the graph's end: nodes that must run though no output needs them.
    after: tuple[str, ...] = ()
    # What front ends and passes recorded about the graph, such as the source's opset.
    marks: Mapping[str, Any] = field(default_factory=lambda: NOTHING)

    # How a notebook draws a graph. The package sets it, since the IR knows nothing of pictures.
    _repr_svg_: ClassVar[Callable[[Graph], str]]

    def __post_init__(self) -> None:
        for name in ("inputs", "nodes", "outputs", "after"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "marks", freeze(self.marks))

    @cached_property
    def constants(self) -> Mapping[str, Value]:
        read = [value for node in self.nodes for value in node.operands]
        return Attrs({value.name: value for value in (*read, *self.outputs) if value.is_constant})

    @property
    def defaults(self) -> Mapping[str, Array]:
        """For each input that may be left out, the array that it then takes."""
        return self.marks.get(DEFAULTS, NOTHING)  # type: ignore[no-any-return]

    @cached_property
    def values(self) -> Mapping[str, Value]:
        made = [value for node in self.nodes for value in node.outputs]
        return Attrs({value.name: value for value in (*self.inputs, *self.constants.values(), *made)})

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        """A value's name to the node that makes it."""
        return Attrs({value.name: node for node in self.nodes for value in node.outputs})

    @cached_property
    def consumers(self) -> Mapping[str, tuple[Node, ...]]:
        """A value's name to the nodes that read it, once for each read."""
        readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.operands:
                readers[value.name].append(node)
        return Attrs({name: tuple(readers[name]) for name in self.values})

    @cached_property
    def pinned(self) -> frozenset[str]:
        """The names of nodes that no pass may delete: the ends of control edges, those that addresses rely on, and
        those whose types are guessed.
        """
        placed = (
            node.name
            for node in self.nodes
            if node.op == "TensorMove" or node.marks.get(NO_TASK) or GUESSED in node.marks
        )
        return frozenset(self.after).union(placed, *((node.name, *node.after) for node in self.nodes if node.after))

    @property
    def has_plan(self) -> bool:
        """Whether the graph records where its values lie."""
        return any(OFFSET in value.marks for value in self.values.values())

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The symbolic dimensions of the inputs, in order of appearance."""
        sizes = [size for value in self.inputs for size in value.shape or () if isinstance(size, SymDim)]
        return tuple(dict.fromkeys(name for size in sizes for name in sorted(size.symbols)))

    @cached_property
    def digest(self) -> bytes:
        """A hash of the structure, types, constants and marks. Names play no part."""
        numbers = {name: number for number, name in enumerate(self.values)}
        order = {node.name: number for number, node in enumerate(self.nodes)}

        def ports(values: tuple[Value | None, ...]) -> list[int | None]:
            return [value and numbers.get(value.name) for value in values]

        values = [
            (str(value.type), value.identity, fingerprint((value.data, value.marks))) for value in self.values.values()
        ]
        nodes = [
            (node.op, ports(node.inputs), ports(node.outputs), fingerprint((node.attrs, node.marks)))
            for node in self.nodes
        ]
        waits = [[order.get(name) for name in holder.after] for holder in (*self.nodes, self)]  # type: ignore[attr-defined]
        whole = self.level, len(self.inputs), values, nodes, waits, ports(self.outputs), fingerprint(self.marks)
        return hashlib.sha256(repr(whole).encode()).digest()

    def node(self, name: str) -> Node:
        return self._nodes_by_name[name]

    @cached_property
    def _nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()

    def __str__(self) -> str:
        from npulab.ir.core.printer import print_graph

        return print_graph(self)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes at the {self.level} level>"
