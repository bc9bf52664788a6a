"""What an op is: operands, typed attributes, traits, one inference function, and perhaps a decomposition."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from npulab.ir.core.dtypes import as_dtype
from npulab.ir.core.graph import DECOMPOSITION, Attrs, Graph, Node, Value, freeze
from npulab.ir.core.marks import LEFT_OUT, STANDARD
from npulab.ir.core.types import TensorType
from npulab.support.errors import InputError, ShapeError

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
Inference: TypeAlias = Callable[..., TensorType | Sequence[TensorType]]
Decomposition: TypeAlias = Callable[[Sequence[Value | None], Mapping[str, Any]], Graph]
InferenceT = TypeVar("InferenceT", bound=Inference)


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()  # each result element comes from the same place in the broadcast operands
    COMMUTATIVE = auto()
    VIEW = auto()  # the same bytes as input 0 under another shape
    MOVEMENT = auto()  # copies elements and does no arithmetic
    FILL = auto()  # makes a tensor from a few scalars
    SHAPE_ONLY = auto()  # reads the shape of its input, never the elements
    REDUCTION = auto()
    NORMALIZATION = auto()  # Softmax and the norms
    MATMUL = auto()
    CONVOLUTION = auto()
    POOLING = auto()
    ATTENTION = auto()  # has the operands and attributes of ONNX's Attention
    DISCONTINUOUS = auto()  # a tiny change of a float operand can flip the result
    COLLECTIVE = auto()  # its result comes from the operands of all devices
    CONTROL = auto()  # runs the graphs that it holds
    DECOMPOSED = auto()  # means what the graph of simpler ops in its attribute `decomposition` computes


def _instance_of(kind: type) -> Callable[[Any], Any]:
    def read(item: Any) -> Any:
        if not isinstance(item, kind):
            raise TypeError
        return item

    return read


def _tuple_of(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda items: tuple(map(read, items))


# The annotations that an attribute may have, each with its reader. Any of them may end in "| None".
_READERS: dict[str, Callable[[Any], Any]] = {
    "int": operator.index,
    "float": float,
    "str": _instance_of(str),
    "Ints": _tuple_of(operator.index),
    "Floats": _tuple_of(float),
    "Strings": _tuple_of(_instance_of(str)),
    "DType": as_dtype,
    "Array": lambda item: freeze(np.asarray(item)),
    "Graph": _instance_of(Graph),
    "Any": lambda item: as_dtype(item) if isinstance(item, type) else freeze(item),  # as np.float16 is a type
}
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Attribute:
    kind: str
    default: Any


@dataclass(frozen=True, eq=False)
class OpDef:
    name: str
    infer: Inference
    operands: Strings
    required: int  # how many of the leading operands must be present
    variadic: bool  # the last operand repeats
    attributes: Mapping[str, Attribute]
    traits: Trait
    static: frozenset[int]  # operands whose values, not only shapes, fix the result's shape or the kernel's code
    outputs: int | None  # how many results a node has unless it asks for more; None for all that inference gives
    level: str  # the first level at which the op may appear
    standard: bool  # whether ONNX has it
    # Makes the op's body for given operands and attributes. Each node carries its own, and so needs no registry.
    decomposition: Decomposition | None = None

    def read_attrs(self, given: Mapping[str, Any]) -> Attrs:
        """Check attributes against their types, and fill in the defaults."""
        if self.name == ANY_DECOMPOSED:
            return freeze(given)  # type: ignore[no-any-return]
        if unknown := given.keys() - self.attributes.keys():
            raise ShapeError(f"no attribute {min(unknown)!r}; it has {', '.join(self.attributes) or 'none'}")
        attrs = {}
        for name, attribute in self.attributes.items():
            item = attribute.default if given.get(name) is None else given[name]
            if item is REQUIRED:
                raise ShapeError(f"the attribute {name!r} is missing")
            try:
                attrs[name] = None if item is None else _READERS[attribute.kind](item)
            except (TypeError, ValueError):
                raise ShapeError(f"the attribute {name!r} must be {attribute.kind}, not {item!r}") from None
        return Attrs(attrs)

    def require_operands(self, inputs: Sequence[Value | None]) -> None:
        if len(inputs) > len(self.operands) and not self.variadic:
            raise ShapeError(f"it takes at most {len(self.operands)} inputs, not {len(inputs)}")
        for index in range(self.required):
            if index >= len(inputs) or inputs[index] is None:
                raise ShapeError(f"input {index} ({self.operands[index]}) is missing")
        if (
            self.variadic
            and not self.traits & (Trait.CONTROL | Trait.DECOMPOSED)
            and None in inputs[len(self.operands) - 1 :]
        ):
            raise ShapeError(f"input {list(inputs).index(None)} is missing")

    def result_types(self, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
        """The type of every result that the op can give."""
        self.require_operands(inputs)
        types = self.infer(*inputs, **attrs)
        return (types,) if isinstance(types, TensorType) else tuple(types)


OPS: dict[str, OpDef] = {}
# The record of every node that carries a decomposition, whoever made that.
ANY_DECOMPOSED = "npulab.Decomposed"
# The attribute that lists which of an op's optional results a node gives. It is ours: ONNX leaves the others unnamed.
RESULTS = "results"


def define(
    name: str,
    traits: Trait = Trait.NONE,
    *,
    static: Sequence[str] = (),
    outputs: int | None = 1,
    level: str = "graph",
    standard: bool = True,
) -> Callable[[InferenceT], InferenceT]:
    """Define an op by its inference function.

    Positional parameters are the operands, and keyword-only ones the attributes. Their annotations are read as
    text, so a module that uses `Ints` and its kin needs `from __future__ import annotations`.
    """

    def decorate(infer: InferenceT) -> InferenceT:
        record = from_signature(name, infer, inspect.signature(infer).parameters.values())
        positions, is_standard = frozenset(map(record.operands.index, static)), standard and level == "graph"
        register(replace(record, traits=traits, static=positions, outputs=outputs, level=level, standard=is_standard))
        return infer

    return decorate


def from_signature(name: str, infer: Inference, parameters: Collection[inspect.Parameter]) -> OpDef:
    """A record without traits, whose operands are the positional parameters and whose attributes the keyword-only."""
    operands = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return OpDef(
        name=name,
        infer=infer,
        operands=tuple(p.name for p in operands),
        required=sum(p.default is REQUIRED and p.kind is not p.VAR_POSITIONAL for p in operands),
        variadic=any(p.kind is p.VAR_POSITIONAL for p in operands),
        attributes={p.name: Attribute(_kind(p.annotation), p.default) for p in parameters if p.kind is p.KEYWORD_ONLY},
        traits=Trait.NONE,
        static=frozenset(),
        outputs=None,
        level="graph",
        standard=False,
    )


def _kind(annotation: Any) -> str:
    text = str(getattr(annotation, "__name__", annotation)).removesuffix(" | None")
    return text if text in _READERS else "Any"


def register(record: OpDef) -> None:
    if record.name in OPS:
        raise InputError(f"the op {record.name} is defined already")
    OPS[record.name] = record


def find_definition(op: str, attrs: Mapping[str, Any]) -> OpDef | None:
    """The record that a node goes by, or None for an opaque one. A body that it carries counts, not its name."""
    record = OPS.get(op)
    if record is not None and record.decomposition is None:
        return record
    if DECOMPOSITION not in attrs:
        return None
    is_own = record is not None and record.standard and STANDARD in getattr(attrs[DECOMPOSITION], "marks", ())
    return _decomposed_with(record.traits) if record and is_own else OPS[ANY_DECOMPOSED]


@cache
def _decomposed_with(traits: Trait) -> OpDef:
    return replace(OPS[ANY_DECOMPOSED], traits=traits)


def definition_of(node: Node) -> OpDef | None:
    return find_definition(node.op, node.attrs)


def is_opaque(node: Node) -> bool:
    """Whether nothing is known of the op but its results' types."""
    return find_definition(node.op, node.attrs) is None


def unsupported_forms(node: Node) -> Sequence[str]:
    """What to tell a user who needs this node's meaning: its op, or those forms of it that a definition leaves out."""
    return node.marks.get(LEFT_OUT) or (f"op {node.op}",)


def has_trait(node: Node, traits: Trait) -> bool:
    """Whether the node's op has any of the traits. An opaque node has none."""
    record = find_definition(node.op, node.attrs)
    return record is not None and bool(record.traits._value_ & traits._value_)
