"""A node on its way between an ONNX opset and the IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.ir import Emitter, Value


@dataclass
class Draft:
    name: str
    op: str
    opset: int
    inputs: list[Value | None]
    attrs: dict[str, Any]
    outputs: list[str | None]
    emitter: Emitter

    @property
    def x(self) -> Value:
        assert self.inputs[0] is not None
        return self.inputs[0]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def put(self, index: int, value: Value | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def constant(self, role: str, content: Any, dtype: Any = "int64") -> Value:
        with np.errstate(over="ignore"):
            return self.emitter.constant(content, dtype, name=f"{self.name}/{role}")

    def helper(self, op: str, *inputs: Value | None, **attrs: Any) -> Value:
        """A further node, named after this one."""
        return self.emitter.add(op, inputs, attrs, name=f"{self.name}/{op}").output

    def become(self, op: str, *inputs: Value | None, **attrs: Any) -> None:
        self.op, self.inputs, self.attrs = op, list(inputs), attrs


def known_numbers(value: Value | None) -> tuple[Any, ...] | None:
    """The elements of a small tensor, if every one is known before the graph runs."""
    if value is None:
        return None
    elements = value.elements if value.data is None else tuple(value.data.ravel().tolist())
    return elements if elements is not None and all(isinstance(e, int | float) for e in elements) else None
