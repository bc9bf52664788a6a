"""Ops of the user's own: a name, a body that is the op's meaning, and perhaps a JAX kernel and a cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from npulab.ir import OPS, Emitter, GraphBuilder, Node
from npulab.ir.build.builder import name_outputs
from npulab.ir.build.defining import define_decomposed
from npulab.ir.core.graph import DECOMPOSITION
from npulab.support.errors import InputError
from npulab.support.workers import SENT_ALONG

if TYPE_CHECKING:
    from npulab.equiv import Verdict
    from npulab.hw_model import Chip

Function = TypeVar("Function", bound=Callable[..., Any])

# How often this process has itself defined each name. A worker that imports a definition counts as its sender did.
_EDITIONS: Counter[str] = Counter()


def define_op(name: str) -> Callable[[Callable[..., Any]], Op]:
    """Define an op, such as "my.npu.Gated", by a function `(b, *operands, **attributes)` that builds its body.

    Builders and passes then make it by its name. Keyword-only parameters are its attributes, and an operand whose
    default is None may be left out.
    """
    if not isinstance(name, str):
        raise InputError('define_op takes the op\'s name, as in @npulab.define_op("my.npu.Gated")')
    return partial(Op, name)


@dataclass(frozen=True)
class _Definition:
    """What an op means now. A worker gets a copy, which takes effect there as it is unpickled."""

    name: str
    body: Callable[..., Any]
    edition: int
    kernel: Callable[..., Any] | None = None
    cost: Callable[[Node, Chip], float] | None = None

    def take_effect(self) -> _Definition:
        earlier: _Definition | None = SENT_ALONG.get(self.name)
        define_decomposed(self.name, self.body)
        SENT_ALONG[self.name] = self
        if self.kernel or (earlier and earlier.kernel):
            from npulab.interp.jit.decomposed import OWN_KERNELS

            OWN_KERNELS.pop(self.name, None)
            OWN_KERNELS.update({self.name: self.kernel} if self.kernel else {})
        if self.cost:
            from npulab.hw_model.workloads.decomposed import use_own_cost

            use_own_cost(self.name, self.cost)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.name, self.body, self.edition, self.kernel, self.cost)


def _received(*fields: Any) -> _Definition:
    return _Definition(*fields).take_effect()


class Op:
    """What `define_op` gives. `op(b, x, ...)` is `b.op(op.name, x, ...)`."""

    def __init__(self, name: str, body: Callable[..., Any]) -> None:
        earlier: _Definition | None = SENT_ALONG.get(name)
        self.name, self._edition, self.__doc__ = name, _EDITIONS[name], body.__doc__
        # A kernel was written for the earlier body, and goes with it.
        _Definition(name, body, self._edition, cost=earlier.cost if earlier else None).take_effect()
        _EDITIONS[name] += 1

    def __call__(self, builder: Emitter, /, *operands: Any, **attributes: Any) -> Any:
        if not isinstance(builder, Emitter):
            raise InputError(f"{self.name} adds a node, so it takes a builder first; npulab.run runs a graph")
        return builder.op(self._definition().name, *operands, **attributes)

    def kernel(self, function: Function) -> Function:
        """Give jit mode and `to_jax` a JAX function `(*operands, **attributes)` to run in place of the body."""
        replace(self._definition(), kernel=function).take_effect()
        return function

    def cost(self, rule: Function) -> Function:
        """Price the op by `rule(node, chip)`, in microseconds with its launch. The node's shapes are all fixed."""
        replace(SENT_ALONG[self.name], cost=rule).take_effect()
        return rule

    def check_kernel(self, *examples: Any, **attributes: Any) -> Verdict:
        """Compare the kernel with the body, for operands of the examples' shapes and dtypes and for these attributes.

        An example is an array or a `jax.ShapeDtypeStruct`. Its values play no part: the checker finds its own.
        """
        from npulab.equiv import check
        from npulab.frontends.jax import from_jax
        from npulab.interp import running

        if (kernel := self._definition().kernel) is None:
            raise InputError(f"{self.name} has no kernel; give it one with @op.kernel")
        examples = tuple(each if each is None or hasattr(each, "dtype") else np.float32(each) for each in examples)
        b, names = GraphBuilder(self.name), OPS[self.name].operands
        formal = {f"{names[-1]}{at}" if at >= len(names) else names[at]: each for at, each in enumerate(examples)}
        operands = [None if each is None else b.input(name, each.dtype, each.shape) for name, each in formal.items()]
        node = b.add(self.name, operands, attributes)
        given = {name: each for name, each in formal.items() if each is not None}
        settings = {name: item for name, item in node.attrs.items() if name != DECOMPOSITION}
        with running():
            traced = from_jax(lambda **arrays: kernel(*map(arrays.get, formal), **settings), **given)
        reference = b.build(*node.outputs)
        if len(traced.outputs) == len(node.outputs):
            traced = name_outputs(traced, [value.name for value in node.outputs])
        return check(reference, traced)

    def _definition(self) -> _Definition:
        current: _Definition = SENT_ALONG[self.name]
        if current.edition != self._edition:
            raise InputError(f"{self.name} has been defined again since; use what that definition gave")
        return current

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sent_with": SENT_ALONG[self.name]}

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(OPS[self.name].operands)})>"
