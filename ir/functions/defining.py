"""Defines one of ONNX's ops by a body. A file has it as a plain node, or as that body where its opset is too old."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npulab.ir.contrib.defining import Build, ContribDecomposer, record_of
from npulab.ir.core.definition import Trait, register
from npulab.ir.core.graph import Graph, Value, fingerprint
from npulab.ir.core.marks import STANDARD

_BODIES_AN_OP = 64


def standard(name: str, traits: Trait = Trait.NONE) -> Callable[[Build], Build]:
    """Like `contrib`. The operands and attributes are those of the op's newest schema."""

    def decorate(build: Build) -> Build:
        record = record_of(name, build, StandardDecomposer)
        register(replace(record, traits=record.traits | traits, standard=True))
        return build

    return decorate


@dataclass(frozen=True)
class StandardDecomposer(ContribDecomposer):
    """The layers of a model are alike, and share one body."""

    _bodies: dict[object, Graph] = field(default_factory=dict, compare=False, repr=False)
    gives_way = False

    def __call__(self, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> Graph:
        key = tuple(value and (value.type, repr(value.elements)) for value in inputs), fingerprint(attrs)
        if (body := self._bodies.get(key)) is None:
            if len(self._bodies) >= _BODIES_AN_OP:
                self._bodies.clear()
            body = super().__call__(inputs, attrs)
            body = self._bodies[key] = replace(body, marks={**body.marks, STANDARD: True})
        return body
