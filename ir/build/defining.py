"""Defines an op by a function that builds its body from simpler ops."""

from __future__ import annotations

import inspect
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from npulab.ir.build.builder import FluentBuilder
from npulab.ir.core.definition import OPS, Trait, from_signature, register
from npulab.ir.core.graph import DECOMPOSITION, Graph, Value
from npulab.ir.core.limits import check_nesting
from npulab.ir.core.marks import MADE_FOR
from npulab.ir.ops.control import decomposed
from npulab.support.errors import InputError, ShapeError

# ONNX's own, and those of the IR's lower levels.
_RESERVED_DOMAINS = re.compile(r"ai\.onnx(\..*)?|kernel|tile|npulab")
# `b.op` takes these keywords for itself.
_RESERVED_ATTRIBUTES = ("name", "outputs", "after", "marks", DECOMPOSITION)
_DEPTH: ContextVar[int] = ContextVar("depth", default=0)


def is_free_domain(domain: str) -> bool:
    return bool(domain) and not _RESERVED_DOMAINS.fullmatch(domain)


def define_decomposed(name: str, build: Callable[..., Any]) -> None:
    """`build(b, *operands, **attributes)` gives the op's result, or a tuple of them.

    The same function may define its name again, as when a notebook's cell runs twice.
    """
    earlier = OPS[name].decomposition if name in OPS else None
    may_replace = isinstance(earlier, Decomposer) and (earlier.gives_way or _source(earlier.build) == _source(build))
    if name in OPS and not may_replace:
        by = f"by {'.'.join(_source(earlier.build))}" if isinstance(earlier, Decomposer) else "in npulab itself"
        raise InputError(f"the op {name} is defined already, {by}; give yours a name of its own")
    domain, _, own = name.rpartition(".")
    if not is_free_domain(domain) or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"an op's name has a domain of your own before it, as in my.npu.{own or 'Op'}, unlike {name!r}"
        )
    listed = list(inspect.signature(build).parameters.values())
    if not listed or listed[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise InputError(f"the function of {name} must take a builder first, and then the operands")
    for parameter in (parameters := listed[1:]):
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name in _RESERVED_ATTRIBUTES:
            raise InputError(
                f"{name} cannot have an attribute named {parameter.name!r}, which builders take for themselves"
            )
        if parameter.kind is not parameter.KEYWORD_ONLY and parameter.default not in (None, parameter.empty):
            raise InputError(f"{parameter.name!r} of {name} is an operand; to make it an attribute, put a * before it")
    record = from_signature(name, decomposed, parameters)
    OPS.pop(name, None)
    register(replace(record, traits=Trait.DECOMPOSED, decomposition=Decomposer(name, record.operands, build)))


def _source(function: Callable[..., Any]) -> tuple[str, str]:
    name = getattr(function, "__qualname__", type(function).__name__)
    if name.endswith("<lambda>"):  # which only its code tells from the next
        name += f" {zlib.crc32(repr((function.__code__.co_code, function.__code__.co_consts)).encode()):x}"
    return function.__module__, name


@dataclass(frozen=True)
class Decomposer:
    op: str
    operands: tuple[str, ...]
    build: Callable[..., Any]
    gives_way: ClassVar[bool] = False  # whether anyone may define the op anew

    def __call__(self, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> Graph:
        b = FluentBuilder(self.op)
        names = (self.operands[min(index, len(self.operands) - 1)] for index in range(len(inputs)))
        # A body sees its operands as the model does, whatever their layout.
        formal = [v and Value(b.value_names.fresh(name), v.type.origin or v.type) for name, v in zip(names, inputs)]
        b.inputs += filter(None, formal)
        check_nesting(_DEPTH.get())
        token = _DEPTH.set(_DEPTH.get() + 1)
        try:
            results = self.build(b, *formal, **attrs)
        finally:
            _DEPTH.reset(token)
        results = results if isinstance(results, tuple | list) and results else (results,)
        if strange := [result for result in results if not isinstance(result, Value)]:
            raise ShapeError(f"its function must return what b.op gives, not {type(strange[0]).__name__}")
        own = {*b.inputs, *(value for node in b.nodes for value in node.outputs)}
        for value in (*results, *(value for node in b.nodes for value in node.operands)):
            if value not in own and not value.is_constant:
                raise ShapeError(f"its function reads {value.name!r} of another graph; make that an operand")
        return replace(b.build(*results), marks={MADE_FOR: attrs})
