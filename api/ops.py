"""Ops of the user's own: a name, a body that is the op's meaning, and perhaps a JAX kernel and a cost."""

from __future__ import annotations

from collections.abc import Callable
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


def define_op(name: str) -> Callable[[Callable[..., Any]], Op]:
    """Define an op, such as "my.npu.Gated", by a function `(b, *operands, **attributes)` that builds its body.

    Builders and passes then make it by its name. Keyword-only parameters are its attributes, and an operand whose
    default is None may be left out.
    """
    if not isinstance(name, str):
        raise InputError('define_op takes the op\'s name, as in @npulab.define_op("my.npu.Gated")')
    return partial(Op, name)


class Op:
    """What `define_op` gives. `op(b, x, ...)` is `b.op(op.name, x, ...)`."""

    def __init__(
        self,
        name: str,
        body: Callable[..., Any],
        kernel: Callable[..., Any] | None = None,
        cost: Callable[[Node, Chip], float] | None = None,
    ) -> None:
        define_decomposed(name, body)
        earlier: Op | None = SENT_ALONG.get(name)
        self.name, self._body, self.__doc__ = name, body, body.__doc__
        self._kernel: Callable[..., Any] | None = None
        self._cost: Callable[[Node, Chip], float] | None = earlier._cost if earlier else None
        self._was_sent = False
        SENT_ALONG[name] = self
        if kernel or (earlier and earlier._kernel):  # one that was written for the earlier body goes with it
            self._use_kernel(kernel)
        if cost:
            self.cost(cost)

    def __call__(self, builder: Emitter, /, *operands: Any, **attributes: Any) -> Any:
        if not isinstance(builder, Emitter):
            raise InputError(f"{self.name} adds a node, so it takes a builder first; npulab.run runs a graph")
        if not self._has_body_of(SENT_ALONG[self.name]):
            raise InputError(f"{self.name} has been defined again since; use what that definition gave")
        return builder.op(self.name, *operands, **attributes)

    def kernel(self, function: Function) -> Function:
        """Give jit mode and `to_jax` a JAX function `(*operands, **attributes)` to run in place of the body."""
        self._use_kernel(function)
        return function

    def cost(self, rule: Function) -> Function:
        """Price the op by `rule(node, chip)`, in microseconds with its launch. The node's shapes are all fixed."""
        from npulab.hw_model.workloads.decomposed import use_own_cost

        use_own_cost(self.name, rule)
        self._cost = rule
        return rule

    def check_kernel(self, *examples: Any, **attributes: Any) -> Verdict:
        """Compare the kernel with the body, for operands of the examples' shapes and dtypes and for these attributes.

        An example is an array or a `jax.ShapeDtypeStruct`. Its values play no part: the checker finds its own.
        """
        from npulab.equiv import check
        from npulab.frontends.jax import from_jax
        from npulab.interp import running

        if (kernel := self._kernel) is None:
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

    def _use_kernel(self, function: Callable[..., Any] | None) -> None:
        from npulab.interp.jit.decomposed import OWN_KERNELS

        self._kernel = function
        OWN_KERNELS.pop(self.name, None)
        OWN_KERNELS.update({self.name: function} if function else {})

    def _has_body_of(self, other: Op) -> bool:
        """A worker gets a copy of the body, and may share the sender's process or import the original too."""
        if self._was_sent or other._was_sent:
            return getattr(self._body, "__code__", None) == getattr(other._body, "__code__", None)
        return self._body is other._body

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.name, self._body, self._kernel, self._cost), {"_was_sent": True}

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(OPS[self.name].operands)})>"
