"""Runs an implementation one JAX primitive at a time, each on a program that all ops share, and all small shapes too.

Tracing takes a tenth of the time of compiling, and for small tensors that is the whole cost. XLA also gets no chance to
fuse away a rounding. Data moves on the host. An implementation with a rarer primitive is compiled whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from npulab.interp.backend.flat import LARGE, in_chunks, in_rows
from npulab.interp.backend.implementation import Call, Function, Tensor, unguarded
from npulab.interp.backend.product import product
from npulab.interp.backend.windows import padded, patches
from npulab.interp.backend.xla import Signature, on_xla, signature_of, tracing
from npulab.ir import Array, DType
from npulab.ir.core import dtypes
from npulab.ir.ops.conv import Slide

# Past this an implementation is better off as one program of its own.
_MOST_PRIMITIVES = 150

_ELEMENTWISE = {
    "abs", "add", "add_any", "and", "ceil", "clamp", "cos", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor",
    "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg",
    "not", "or", "pow", "rem", "round", "rsqrt", "sign", "sin", "sqrt", "square", "sub", "tanh", "xor",
}  # fmt: skip


class _Primitive(NamedTuple):
    primitive: Any
    params: tuple[tuple[str, Any], ...]


def _bind(static: _Primitive, *operands: Tensor) -> tuple[Tensor]:
    return (static.primitive.bind(*operands, **dict(static.params)),)


def _alone(equation: Any) -> Function:
    static = _Primitive(equation.primitive, tuple(equation.params.items()))
    return lambda *operands: on_xla(_bind, static, *operands)[0]


def _elementwise(equation: Any) -> Function:
    static, result = _Primitive(equation.primitive, tuple(equation.params.items())), equation.outvars[0].aval
    return lambda *operands: in_chunks(_bind, static, operands, result.shape, result.dtype)


def _neutral(name: str, dtype: DType) -> Array:
    if name in ("reduce_sum", "reduce_or", "reduce_prod", "reduce_and"):
        return np.asarray(name in ("reduce_prod", "reduce_and"), dtype)
    ends = (-math.inf, math.inf) if dtype in dtypes.FLOATS else (False, True)
    if dtype in dtypes.INTEGERS:
        ends = dtypes.info(dtype).min, dtypes.info(dtype).max
    return np.asarray(ends[name.endswith("min")], dtype)


def _reduction(equation: Any) -> Function:
    (source,), result, axes = (each.aval for each in equation.invars), equation.outvars[0].aval, equation.params["axes"]
    if source.size >= LARGE:
        return _alone(equation)
    order = [*(axis for axis in range(source.ndim) if axis not in axes), *axes]
    rows = result.size, math.prod(source.shape[axis] for axis in axes)
    static = _Primitive(equation.primitive, tuple((equation.params | {"axes": (1,)}).items()))
    neutral = _neutral(equation.primitive.name, source.dtype)
    return lambda x: in_rows(_bind, static, x.transpose(order).reshape(rows), neutral, result.dtype).reshape(
        result.shape
    )


def _window_sum(equation: Any) -> Function:
    params, shape = equation.params, equation.outvars[0].aval.shape
    if set(params["base_dilation"]) != {1} or math.prod(shape + params["window_dimensions"]) > 2 * LARGE:
        return _alone(equation)
    fields = zip(params["window_dimensions"], params["window_strides"], params["window_dilation"])
    window = [Slide._make((*field, *ends, size)) for field, ends, size in zip(fields, params["padding"], shape)]
    return lambda x: in_rows(_row_sums, None, patches(x, window).T, np.zeros((), x.dtype), x.dtype).reshape(shape)


def _row_sums(_: None, rows: Tensor) -> tuple[Tensor]:
    return (rows.sum(1, rows.dtype),)


def _dot(equation: Any) -> Function | None:
    (a, b), result = (each.aval for each in equation.invars), equation.outvars[0].aval
    if not a.dtype == b.dtype == result.dtype != dtypes.BOOL:
        return None
    summed, batched = equation.params["dimension_numbers"]

    def stacked(x: Array, side: int) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batched[side])]
        groups = (batched[1], summed[1], free) if side else (batched[0], free, summed[0])
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    return lambda a, b: product(stacked(a, 0), stacked(b, 1)).reshape(result.shape)


def _gather(equation: Any) -> Function:
    params, shape = equation.params, equation.outvars[0].aval.shape
    numbers, grid = params["dimension_numbers"], np.indices(shape, sparse=True)
    batches = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]

    def gather(x: Array, starts: Array) -> Array:
        kept = [at for at in range(x.ndim) if at not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)]
        walked = [*numbers.offset_dims, *(batches[axis] for axis in numbers.start_indices_batching_dims)]
        places: dict[int, Any] = {at: grid[axis] for at, axis in zip([*kept, *numbers.operand_batching_dims], walked)}
        inside = np.ones((), bool)
        for column, at in enumerate(numbers.start_index_map):
            start = np.expand_dims(starts[..., column], numbers.offset_dims)
            clipped = start.clip(0, x.shape[at] - params["slice_sizes"][at])
            places[at], inside = places.get(at, 0) + clipped, inside & (clipped == start)
        found = np.broadcast_to(x[tuple(places.get(at, 0) for at in range(x.ndim))], shape)
        fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        return np.where(inside, found, np.asarray(params["fill_value"], x.dtype)) if fills else found

    return gather


def _select(which: Array, *cases: Array) -> Array:
    return np.where(which, cases[1], cases[0]) if which.dtype == dtypes.BOOL else np.choose(which, cases, mode="clip")


def _on_host(equation: Any) -> Function | None:
    params, result = equation.params, equation.outvars[0].aval
    shape = result.shape

    def spread(x: Array, axes: Sequence[int]) -> Array:
        return np.broadcast_to(x.reshape([dict(zip(axes, x.shape)).get(at, 1) for at in range(len(shape))]), shape)

    match equation.primitive.name:
        case "copy" | "stop_gradient" | "squeeze":
            return lambda x: x.reshape(shape)
        case "reshape" if params["dimensions"] is None:
            return lambda x: x.reshape(shape)
        case "broadcast_in_dim":
            return lambda x: spread(x, params["broadcast_dimensions"])
        case "iota":
            return lambda: spread(np.arange(shape[params["dimension"]]).astype(result.dtype), [params["dimension"]])
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
        case "rev":
            return lambda x: np.flip(x, params["dimensions"])
        case "slice":
            steps = params["strides"] or [1] * len(shape)
            return lambda x: x[(*map(slice, params["start_indices"], params["limit_indices"], steps), ...)]
        case "concatenate":
            return lambda *parts: np.concatenate(parts, params["dimension"])
        case "stack":
            return lambda *parts: np.stack(parts, params["axis"])
        case "pad" if not any(inner for *_, inner in params["padding_config"]):
            return lambda x, fill: padded(x, [amounts[:2] for amounts in params["padding_config"]], fill)
        case "select_n":
            return _select
        case "convert_element_type":
            # What an overflowing float becomes as an integer is XLA's to say.
            truncates = equation.invars[0].aval.dtype in dtypes.FLOATS and result.dtype in dtypes.INTEGERS
            return _elementwise(equation) if truncates else lambda x: x.astype(result.dtype, copy=False)
    return None


def _piece(equation: Any) -> Function | None:
    name = equation.primitive.name
    if name in _ELEMENTWISE:
        return _elementwise(equation)
    if name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_or", "reduce_and", "argmax", "argmin"):
        return _reduction(equation)
    return {"dot_general": _dot, "gather": _gather, "reduce_window_sum": _window_sum}.get(name, _on_host)(equation)


class _Recipe:
    """A flat list of steps over numbered slots. A step with no function stands for an unknown primitive."""

    def __init__(self, closed: Any) -> None:
        self.slots: list[Any] = [None] * len(closed.jaxpr.invars)
        self.steps: list[tuple[Any, list[int], int]] = []
        self.results = self._inline(closed, range(len(self.slots)))
        self.last_reader = {read: write for _, reads, write in self.steps for read in reads if read not in self.results}

    def _slot(self, content: Any = None) -> int:
        self.slots.append(content)
        return len(self.slots) - 1

    def _inline(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        env = dict(zip(closed.jaxpr.invars, arguments))
        env.update((var, self._slot(np.asarray(data))) for var, data in zip(closed.jaxpr.constvars, closed.consts))

        def read(atoms: Sequence[Any]) -> Iterator[int]:
            for atom in atoms:
                dtype = atom.aval.dtype
                yield self._slot(np.asarray(atom.val, dtype)) if isinstance(atom, Literal) else env[atom]

        for equation in closed.jaxpr.eqns:
            reads = list(read(equation.invars))
            if inner := {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name):
                writes = self._inline(equation.params[inner], reads)
            else:
                writes = [self._slot() for _ in equation.outvars]
                self.steps.append((_piece(equation), reads, writes[0]))
            env.update(zip(equation.outvars, writes))
        return list(read(closed.jaxpr.outvars))

    def __call__(self, *operands: Array | None) -> tuple[Array, ...]:
        slots: list[Any] = [operand for operand in operands if operand is not None]
        slots += self.slots[len(slots) :]
        for function, reads, write in self.steps:
            slots[write] = np.asarray(function(*[slots[read] for read in reads]))
            for read in reads:
                if self.last_reader.get(read) == write:
                    slots[read] = None
        return tuple(slots[result] for result in self.results)


@lru_cache(maxsize=4096)
def _runner(call: Call, signature: Signature) -> Function:
    abstract = [each and jax.ShapeDtypeStruct(*each) for each in signature]
    with tracing():
        recipe = _Recipe(jax.make_jaxpr(partial(unguarded, call))(*abstract))
    if len(recipe.steps) <= _MOST_PRIMITIVES and all(function for function, _, _ in recipe.steps):
        return recipe
    return partial(on_xla, unguarded, call)


def run_traced(call: Call, operands: Sequence[Array | None]) -> tuple[Array, ...]:
    """Step mode's way with any traceable op. Only shapes choose the way, so the bits never depend on history."""
    traced = [None if index in call.statics else operand for index, operand in enumerate(operands)]
    results: tuple[Array, ...] = _runner(call, signature_of(traced))(*traced)
    return results
