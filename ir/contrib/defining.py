"""What sets an op of onnxruntime apart from a user's: optional results, forms left out, and how it is saved."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.build.defining import Decomposer
from npulab.ir.core.definition import Ints, OpDef, Trait, from_signature, register
from npulab.ir.core.graph import Graph, Value
from npulab.ir.core.marks import CONTRIB
from npulab.ir.ops.control import decomposed
from npulab.ir.ops.rules import require
from npulab.support.errors import UnsupportedError

Build = TypeVar("Build", bound=Callable[..., Any])


def contrib(name: str, domain: str = "com.microsoft") -> Callable[[Build], Build]:
    """Define an op by its body. An operand that is annotated `Value | None` may be absent, wherever it stands."""

    def decorate(build: Build) -> Build:
        register(record_of(f"{domain}.{name}".lstrip("."), build, ContribDecomposer))
        return build

    return decorate


def record_of(op: str, build: Callable[..., Any], kind: type[ContribDecomposer]) -> OpDef:
    parameters = list(inspect.signature(build).parameters.values())[1:]
    record = from_signature(op, decomposed, parameters)
    needed = tuple(each.annotation == "Value" for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    decomposer, required = kind(op, record.operands, build, needed), (*needed, False).index(False)
    return replace(record, required=required, traits=Trait.DECOMPOSED, decomposition=decomposer)


@dataclass(frozen=True)
class ContribDecomposer(Decomposer):
    needed: tuple[bool, ...]
    gives_way = True

    def __call__(self, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> Graph:
        inputs = [*inputs, *[None] * (len(self.needed) - len(inputs))]
        for index, is_needed in enumerate(self.needed):
            require(inputs[index] or not is_needed, f"input {index} ({self.operands[index]}) is missing")
        try:
            body = without_dead_nodes(super().__call__(inputs, attrs))
        except UnsupportedError as error:
            raise UnsupportedError(f"op {self.op} with {form}" for form in error.missing) from None
        return replace(body, marks={**body.marks, CONTRIB: True})


def refuse(**forms: object) -> None:
    """Name each operand or attribute that is set, though the body leaves its meaning out."""
    if found := [name for name, is_set in forms.items() if is_set]:
        raise UnsupportedError(found)


def rank_of(value: Value) -> int:
    """For an op whose meaning depends on the rank."""
    if value.rank is None:
        raise UnsupportedError(f"an operand {value.name} of unknown rank")
    return value.rank


def picked(results: Ints, *values: Value | None) -> list[Value]:
    """The results at those places. None stands for one that this form of the op does not give."""
    require(results and list(results) == sorted(set(results)) and results[0] >= 0, "results must list places in order")
    require(results[-1] < len(values), f"it has {len(values)} outputs, not {results[-1] + 1}")
    if lacking := [f"output {index}" for index in results if values[index] is None]:
        raise UnsupportedError(lacking)
    return [value for index in results if (value := values[index])]
