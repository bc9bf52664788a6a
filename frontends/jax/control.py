"""Rules for cond, while and scan, which become If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npulab.frontends.jax.translate import Equation, Operands, Translator, rule
from npulab.frontends.jax.views import View, sizes_of
from npulab.ir import Graph, TensorType, Value
from npulab.ir.core import dtypes
from npulab.support.errors import UnsupportedError


def _captures(views: Sequence[View]) -> list[Value]:
    """What a body must be handed. A constant goes into the body instead."""
    return [view.value for view in views if not view.value.is_constant]


def _inside(body: Translator, views: Sequence[View]) -> list[View]:
    return [
        view if view.value.is_constant else View(body.input("captured", view.value.type), view.axes, view.shape)
        for view in views
    ]


def _inputs(body: Translator, name: str, types: Sequence[TensorType]) -> list[View]:
    return [View.of(body.input(name, each)) for each in types]


@rule("cond", folds=False)
def _cond(t: Translator, equation: Equation, index: View, *operands: View) -> Operands:
    branches = equation.params["branches"]
    if index.scalar is not None:
        return t.run(branches[min(max(index.scalar, 0), len(branches) - 1)], operands)
    return _switch(t, branches, 0, index, operands)


def _switch(t: Translator, branches: Sequence[Any], first: int, index: View, operands: Sequence[View]) -> Operands:
    """Choose among the branches from `first` on, by halving them."""
    if len(branches) == 1:
        return t.run(branches[0], operands)
    half, shared = len(branches) // 2, [*operands, *[index] * (len(branches) > 2)]

    def branch(name: str, chosen: Sequence[Any], start: int) -> Graph:
        body = Translator(t)
        inner = _inside(body, shared)
        results = _switch(body, chosen, start, inner[-1] if len(chosen) > 1 else index, inner[: len(operands)])
        return body.graph(name, body.whole(results))

    number = t.full(index)
    cast = t.maker(number, "Cast")
    is_flag = cast and cast.operands[0].dtype == dtypes.BOOL and first + half == 1
    condition = cast.operands[0] if cast and is_flag else t.op("GreaterOrEqual", number, first + half)
    then_, else_ = branch("then", branches[half:], first + half), branch("else", branches[:half], first)
    return [View.of(each) for each in t.ops("If", condition, *_captures(shared), then_branch=then_, else_branch=else_)]


@rule("while", folds=False)
def _while(t: Translator, equation: Equation, *operands: View) -> Operands:
    test, advance, split = (equation.params[name] for name in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
    count = split + equation.params["body_nconsts"]
    fixed, start = operands[:count], t.whole(operands[count:])

    def goes_on(writer: Translator, constants: Sequence[View], state: Operands) -> Value:
        (flag,) = writer.whole(writer.run(test, [*constants[:split], *state]))
        if flag.rank:
            raise UnsupportedError("JAX primitive while under vmap")
        return flag

    body = Translator(t)
    _inputs(body, "round", [TensorType(dtypes.INT64, ()), TensorType(dtypes.BOOL, ())])
    carried, inner = _inputs(body, "carried", [value.type for value in start]), _inside(body, fixed)
    state = body.run(advance, [*inner[split:], *carried])
    graph = body.graph("body", [goes_on(body, inner, state), *body.whole(state)])
    captures, first = _captures(fixed), goes_on(t, fixed, operands[count:])
    return [
        View.of(each) for each in t.ops("Loop", None, first, *start, *captures, body=graph, num_captures=len(captures))
    ]


@rule("scan", folds=False)
def _scan(t: Translator, equation: Equation, *operands: View) -> Operands:
    params = equation.params
    if "ft_in" in params:  # as in jax 0.12
        fixed, start, walked = map(list, params["ft_in"].update(operands).unpack())
    else:
        first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
        fixed, start, walked = map(list, (operands[:first], operands[first:second], operands[second:]))
    if not params["length"]:  # which onnxruntime's Scan does not take
        return [*start, *(t.zeros(var.aval) for var in equation.outvars[len(start) :])]
    # Scan takes its length from its sequences, so it needs one.
    states, sequences = t.whole(start), t.whole(walked) or [t.constant(np.zeros(params["length"], np.int32))]
    body = Translator(t)
    carried = _inputs(body, "carried", [value.type for value in states])
    slices = _inputs(body, "slice", [TensorType(value.dtype, sizes_of(value)[1:]) for value in sequences])
    results = body.run(params["jaxpr"], [*_inside(body, fixed), *carried, *slices[: len(walked)]])
    attrs: dict[str, Any] = {"num_scan_inputs": len(sequences), "num_captures": len(_captures(fixed))}
    if params["reverse"]:
        attrs["scan_input_directions"] = [1] * len(sequences)
        attrs["scan_output_directions"] = [1] * (len(results) - len(states)) or None
    graph = body.graph("body", body.whole(results))
    return [View.of(each) for each in t.ops("Scan", *states, *sequences, *_captures(fixed), body=graph, **attrs)]
