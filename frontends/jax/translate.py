"""Walks a jaxpr, and gives each equation to the rule for its primitive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal

from npulab.frontends.jax.views import View, Writer
from npulab.ir import Graph, Node, TensorType, Value
from npulab.ir.build.builder import name_outputs
from npulab.ir.core import dtypes
from npulab.ir.core.limits import check_nesting
from npulab.support.errors import ShapeError, UnsupportedError

Equation = Any
# None stands for a tensor of a type that the IR lacks, such as a random key.
Operands = Sequence[View | None]
Rule = Callable[..., View | Operands]
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}
# These only make a view, or hold a jaxpr whose equations are looked at one by one.
_NEVER_FOLDED: set[str] = set()
_LARGEST_FOLDED = 2**16
# Starts the names of the scopes that `from_flax` opens, each of which holds a layer's whole path.
LAYER = "layer:"


def rule(*primitives: str, folds: bool = True) -> Callable[[RuleT], RuleT]:
    """Register `function(translator, equation, *views)`, which gives a view for each result."""

    def register(function: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(primitives, function))
        _NEVER_FOLDED.update(() if folds else primitives)
        return function

    return register


def shape_of(equation: Equation) -> tuple[int, ...]:
    return tuple(equation.outvars[0].aval.shape)


def type_of(aval: Any) -> TensorType | None:
    dtype = getattr(aval, "dtype", None)
    return TensorType(dtype, aval.shape) if isinstance(dtype, np.dtype) and dtype in dtypes.CODES else None


class Translator(Writer):
    def __init__(self, outer: Translator | None = None) -> None:
        super().__init__(outer)
        self.missing: set[str] = outer.missing if outer else set()
        self.depth: int = outer.depth + 1 if outer else 0
        self.inputs: list[Value] = []
        # The equations that read each variable of the jaxpr that is being translated. None stands for its caller.
        self.readers: dict[Any, list[Equation | None]] = {}
        check_nesting(self.depth)

    def input(self, name: str, tensor_type: TensorType) -> Value:
        self.inputs.append(
            Value(self.emitter.value_names.fresh(name), TensorType(tensor_type.dtype, tensor_type.shape))
        )
        return self.inputs[-1]

    def held(self, array: Any, aval: Any, weight: str | None = None) -> View | None:
        contents = type_of(aval) if isinstance(array, jax.ShapeDtypeStruct) else array
        return View.of(self.constant(contents, aval.dtype, weight)) if type_of(aval) else None

    def zeros(self, aval: Any) -> View:
        return View.of(self.constant(np.zeros(aval.shape, aval.dtype)))

    def run(self, closed: Any, arguments: Operands) -> list[View | None]:
        """The results of a jaxpr. Equations that they do not need are left out."""
        jaxpr = getattr(closed, "jaxpr", closed)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, getattr(closed, "consts", ())):
            if isinstance(array, jax.core.Tracer):
                raise UnsupportedError("a function that closes over a traced value; convert it outside jit and grad")
            is_weight = var.aval.ndim and var.aval.dtype in dtypes.REALS
            env[var] = self.held(array, var.aval, "weight" if is_weight else None)

        def read(atom: Any) -> View | None:
            return self.held(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        outer, equations = self.scope, _needed(jaxpr)
        readers = _readers(equations, jaxpr.outvars)
        for equation in equations:
            self.scope, self.readers = _scope(equation, outer), readers
            env.update(zip(equation.outvars, self._results(equation, list(map(read, equation.invars))), strict=True))
        self.scope = outer
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Equation, operands: Operands) -> Operands:
        name, types = equation.primitive.name, [type_of(var.aval) for var in equation.outvars]
        is_typed = None not in operands and None not in types
        try:
            # Many ops take no empty tensor, and there is nothing to work out.
            if is_typed and types and not any(var.aval.size for var in equation.outvars):
                return [self.zeros(var.aval) for var in equation.outvars]
            if is_typed and self._is_foldable(equation, operands):
                return self._folded(equation, operands)
            if name not in RULES:
                hint = " (turn dropout off, with module.eval() or deterministic=True)" if name == "random_bits" else ""
                raise UnsupportedError(f"JAX primitive {name}{hint}")
            if is_typed or name in _CALLS:
                results = RULES[name](self, equation, *operands)
                return [results] if isinstance(results, View) else results
            strange = [var.aval for var in (*equation.invars, *equation.outvars) if not type_of(var.aval)]
            self.missing.update(f"element type {getattr(aval, 'dtype', aval)}" for aval in strange)
        except UnsupportedError as error:
            self.missing.update(error.missing)
        except ShapeError as error:
            self.missing.add(f"JAX primitive {name} ({error})")
        # Go on with stand-ins, so that all that is missing is named at once.
        return [View.of(self._stand_in(each)) if each else None for each in types]

    def _stand_in(self, wanted: TensorType) -> Value:
        return self.op("ConstantOfShape", np.array(wanted.shape, np.int64), value=np.zeros(1, wanted.dtype))

    def _is_foldable(self, equation: Equation, operands: Operands) -> bool:
        """Masks, positions and the like are worked out now. Weights are left as they are, under their names."""
        name = equation.primitive.name
        return (
            name not in _NEVER_FOLDED
            and not equation.effects
            and not any(word in name for word in ("random", "rng", "threefry", "callback"))
            and all(view and view.value.data is not None and view.value.name not in self.weights for view in operands)
            and all(var.aval.size <= _LARGEST_FOLDED for var in (*equation.invars, *equation.outvars))
            # Where all are scalars that are broadcast, the rule's result is smaller.
            and not (name in RULES and operands and all(v and v.scalar is not None and v.rank for v in operands))
        )

    def _folded(self, equation: Equation, operands: Operands) -> Operands:
        arrays = [
            np.broadcast_to(np.asarray(self.narrow(view, range(view.rank)).data), view.shape)
            for view in operands
            if view
        ]
        with jax.core.eval_context():
            results = equation.primitive.bind(*arrays, **equation.params)
        results = results if equation.primitive.multiple_results else [results]
        return [self.held(result, var.aval) for result, var in zip(results, equation.outvars)]

    def whole(self, views: Operands) -> list[Value]:
        """Each view in JAX's own layout."""
        if None in views:
            raise UnsupportedError([*self.missing, "a random key or a complex number as a result"])
        return [self.full(view) for view in views if view]

    def graph(self, name: str, outputs: Sequence[Value], names: Sequence[str] | None = None) -> Graph:
        """What was emitted, less the nodes that a later shortcut made needless."""
        made = {value.name for node in self.emitter.nodes for value in node.outputs}
        outputs = [value if value.name in made else self.op("Identity", value) for value in outputs]
        needed = {value.name for value in outputs}
        nodes: list[Node] = []
        for node in reversed(self.emitter.nodes):
            if any(value.name in needed for value in node.outputs):
                nodes.append(node)
                needed.update(value.name for value in node.operands)
        graph = Graph(name, tuple(self.inputs), tuple(reversed(nodes)), tuple(outputs))
        return name_outputs(graph, names or [self.emitter.value_names.fresh(f"{name}_result") for _ in outputs])


def _needed(jaxpr: Any) -> list[Equation]:
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        # A write to a Ref reaches the results by no variable.
        if not live.isdisjoint(equation.outvars) or equation.primitive.name in ("swap", "addupdate"):
            kept.append(equation)
            live.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return kept[::-1]


def _readers(equations: Sequence[Equation], results: Sequence[Any]) -> dict[Any, list[Equation | None]]:
    readers = defaultdict(list)
    for reader, atoms in (*((equation, equation.invars) for equation in equations), (None, results)):
        for var in {atom for atom in atoms if not isinstance(atom, Literal)}:
            readers[var].append(reader)
    return readers


def _scope(equation: Equation, outer: str) -> str:
    names = [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == "Scope"]
    if layers := [name.removeprefix(LAYER) for name in names if name.startswith(LAYER)]:
        return str(layers[-1])
    return ".".join(filter(None, [outer, *(name for name in names if "->" not in name)]))


_CALLS = ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
# Functions of jax.nn that are one op, each with the attributes that its arguments after x become.
_ACTIVATIONS = {
    "elu": ("Elu", "alpha"),
    "hard_silu": ("HardSwish",),
    "leaky_relu": ("LeakyRelu", "alpha"),
    "mish": ("Mish",),
    "soft_sign": ("Softsign",),
    "softplus": ("Softplus",),
}


@rule(*_CALLS, folds=False)
def _call(t: Translator, equation: Equation, *operands: View | None) -> View | Operands:
    closed = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    if (name := equation.params.get("name")) in _ACTIVATIONS and operands:
        (op, *attributes), (x, *rest) = _ACTIVATIONS[name], operands
        numbers = [None if view is None or view.rank else view.scalar for view in rest]
        fits = len(numbers) <= len(attributes) and None not in numbers
        # In other dtypes onnxruntime works Softplus out as log(exp(x) + 1), which overflows.
        among = (dtypes.FLOAT32, dtypes.BFLOAT16) if op == "Softplus" else dtypes.REALS
        if x and x.dtype in among and fits and _is_call_of(getattr(jax.nn, name), closed):
            value = x.value
            # The op makes NaN of an infinity, as jax 0.10 does. jax 0.12 gives the limit.
            if op == "Softsign" and jax.nn.soft_sign(np.inf) == 1:
                value = t.op("Clip", value, -(largest := min(float(dtypes.info(x.dtype).max), 2.0**64)), largest)
            return View(t.op(op, value, **dict(zip(attributes, numbers))), x.axes, x.shape)
    return t.run(closed, operands)


def _is_call_of(function: Callable[..., Any], closed: Any) -> bool:
    """A call's name proves nothing: the function keeps it under grad, and under a vmap that moves its axes."""
    jaxpr = getattr(closed, "jaxpr", closed)
    plain = jax.make_jaxpr(function)(*(var.aval for var in jaxpr.invars)).eqns[0].params["jaxpr"]
    return str(getattr(plain, "jaxpr", plain)) == str(jaxpr)


@rule("call_hi_primitive", folds=False)
def _expanded(t: Translator, equation: Equation, *operands: View) -> Operands:
    """jax 0.12 keeps functions such as searchsorted whole until it compiles them."""
    expand = partial(equation.primitive.to_lojax, **equation.params)
    return t.run(jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars)), operands)
