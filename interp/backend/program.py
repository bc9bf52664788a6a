"""What is left of a graph to trace, once all that is known before it runs has been evaluated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npulab.interp.backend.guards import WATCH, Watch
from npulab.interp.backend.implementation import Call, Function, Tensor, apply
from npulab.interp.backend.xla import tracing
from npulab.ir import Array
from npulab.support.errors import ExecutionError


class StagedCall(NamedTuple):
    """`function(call, *operands)` gives a tuple. It is the op's own, unless a faster form has replaced that."""

    call: Call
    reads: tuple[str | None, ...]
    writes: tuple[str, ...]
    function: Function = apply
    # How an error names the node.
    label: str = ""


@dataclass(frozen=True)
class Program:
    steps: tuple[StagedCall, ...]
    known: Mapping[str, Array]
    outputs: tuple[str, ...]

    @staticmethod
    def of(steps: Sequence[StagedCall], known: Mapping[str, Array], outputs: Sequence[str]) -> Program:
        """The program without the arrays that it does not read."""
        read = [*(name for step in steps for name in step.reads if name is not None), *outputs]
        return Program(tuple(steps), {name: known[name] for name in read if name in known}, tuple(outputs))

    def __call__(
        self, known: Mapping[str, Tensor], inputs: Mapping[str, Tensor], watch: Watch | None = None
    ) -> list[Tensor]:
        env, watch = {**known, **inputs}, watch or Watch()
        outer, token = watch.place, WATCH.set(watch)
        try:
            with tracing():
                for call, reads, writes, function, label in self.steps:
                    watch.place = f"{outer}{label}: "
                    env.update(zip(writes, function(call, *(None if name is None else env[name] for name in reads))))
        except ExecutionError as error:
            raise ExecutionError(f"{label}: {error}") from None
        finally:
            watch.place = outer
            WATCH.reset(token)
        return [env[name] for name in self.outputs]
