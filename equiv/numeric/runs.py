"""The ways in which a pair is run, beside the plain one: traced, wide, perturbed and watched."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.control import Run, run_metered
from npulab.equiv.numeric.terms import Operation, Runner, Term, declared
from npulab.interp.step.nodes import read_constant, widen
from npulab.ir import Array, Node, Trait, Value, has_trait
from npulab.ir.analysis.inference import map_values
from npulab.ir.analysis.unspecified import why_unspecified
from npulab.ir.core import dtypes

# A node that gave elements; or a node and the digest of a graph within it that ran.
Executed: TypeAlias = tuple[Node, bytes | None]
# So many elements stay in the processor's cache through a dozen passes.
_CACHED = 2**13


class Traced:
    """A run in the declared dtypes that records what was executed."""

    def __init__(self, run: Runner = declared) -> None:
        self.run = run
        self.executed: set[Executed] = set()

    def __call__(self, step: Operation, operands: list[Array | None]) -> Sequence[Array]:
        has_paths = has_trait(step.node, Trait.CONTROL)
        run = run_metered(step.node, operands) if has_paths else Run(self.run(step, operands))
        self.executed.update((step.node, digest) for digest in run.bodies)
        if any(array.size for array in run.results):
            self.executed.add((step.node, None))
        return run.results


def wide(step: Operation, operands: list[Array | None]) -> Sequence[Array]:
    """Every float is float64."""
    if step.node.op == "Gather" and operands[0] is not None and operands[0].dtype != dtypes.FLOAT64:
        return [widen(array) for array in declared(step, operands)]  # spares widening a whole embedding table
    arrays = [
        None
        if term is None or array is None
        else read_constant(term.value, True)
        if array is term.data
        else widen(array)
        for term, array in zip(step.operands, operands)
    ]
    return run_metered(step.node, arrays, True).results


class Perturbed:
    """A wide run in which all that was rounded is rounded another way. Runs 2n and 2n+1 go opposite ways."""

    def __init__(
        self, number: int, constants: Collection[Term], rounded_steps: Collection[Operation], within: Collection[Value]
    ) -> None:
        """`within` are the constants to nudge in the bodies of branches and loops."""
        self.number = number
        self.constants = constants
        self.rounded_steps = rounded_steps
        self.within = within

    def __call__(self, step: Operation, operands: list[Array | None]) -> Sequence[Array]:
        if step.node.op == "Gather" and step.reads[0] in self.constants and step.reads[0].value.type.size > _CACHED:
            return [self._nudge(rows) for rows in declared(step, operands)]  # spares a whole embedding table
        arrays = [None if array is None else self._operand(term, array) for term, array in zip(step.operands, operands)]
        if step not in self.rounded_steps:
            return wide(step, arrays)
        if step.node.subgraphs:  # no nudge reaches the attributes in there, or a kernel's constants
            results = wide(replace(step, node=self._with_nudged_bodies(step.node)), arrays)
            return [self._coarse(array, tuning.FLOAT32_BITS) for array in results]
        return wide(replace(step, node=_with_nudged_attributes(step.node, self.number % 4)), arrays)

    def _with_nudged_bodies(self, node: Node) -> Node:
        """A loop applies a rounded constant once a round, so its error adds up."""
        if not (self.within and has_trait(node, Trait.CONTROL)):
            return node

        def nudged(value: Value) -> Value:
            return (
                replace(value, data=self._nudge(value.data))
                if value.data is not None and value in self.within
                else value
            )

        bodies = {name: map_values(body, nudged) for name, body in node.subgraphs.items()}
        bodies = {
            name: replace(body, nodes=tuple(map(self._with_nudged_bodies, body.nodes))) for name, body in bodies.items()
        }
        return replace(node, attrs={**node.attrs, **bodies})

    def _operand(self, term: Term | None, array: Array) -> Array:
        if term in self.constants:
            return self._nudge(array)
        return array if term and term.data is not None else self._coarse(array, tuning.FLOAT64_BITS)

    def _nudge(self, constant: Array) -> Array:
        limits, numbers = dtypes.info(constant.dtype), constant.reshape(-1)
        # Numbers a power of two apart were rounded alike, so they move alike, and their ratio stays exact.
        seed = zlib.crc32(np.frexp(numbers[:16].astype(np.float64))[0].tobytes())
        bits = np.random.default_rng([self.number // 2, seed]).integers(0, 2, numbers.size, np.int8)
        # It stays short, so that its products with small integers stay exact.
        spare, nudged = np.uint64(2 ** max(48 - limits.nmant, 0) - 1), np.empty(numbers.size)
        for part in (slice(start, start + _CACHED) for start in range(0, numbers.size, _CACHED)):
            exact, signs = numbers[part].astype(np.float64), (bits[part] ^ (self.number % 2)) * 2 - 1
            spacing = np.maximum(np.abs(exact) * float(limits.eps), float(limits.smallest_subnormal))
            short = ((exact + signs * tuning.NUDGE * spacing).view(np.uint64) & ~spare).view(np.float64)
            nudged[part] = np.where(np.isfinite(exact) & (exact != 0), short, exact)
        return nudged.reshape(constant.shape)

    def _coarse(self, array: Array, bits: int) -> Array:
        """Round towards or away from zero. Short numbers stay exact, and equal ones equal, so ties survive."""
        if array.dtype != dtypes.FLOAT64:
            return array
        low = np.uint64(2 ** (bits + self.number // 2 % 3) - 1)
        pattern = array.view(np.uint64)
        coarse = np.asarray((pattern + low if self.number % 2 else pattern) & ~low).view(np.float64)
        return np.where(np.isfinite(coarse) & np.isfinite(array), coarse, array)


@lru_cache(maxsize=1024)
def _with_nudged_attributes(node: Node, number: int) -> Node:
    """Attributes are compiled in, so these take only four ways."""
    signs = ((1, 1), (-1, -1), (1, -1), (-1, 1))[number]
    names = enumerate(_rounded_attributes(node))
    nudged = {name: node.attrs[name] * (1 + signs[place % 2] * tuning.NUDGE * 2.0**-23) for place, name in names}
    return replace(node, attrs={**node.attrs, **nudged})


def _rounded_attributes(node: Node) -> list[str]:
    return [
        name for name, item in node.attrs.items() if isinstance(item, float) and may_be_rounded(np.array([item], "f"))
    ]


def may_be_rounded(constant: Array) -> bool:
    """Whether a constant can be the rounded result of a fold. Short numbers like 0.5, and whole ones, are exact."""
    if constant.dtype not in dtypes.REALS:
        return False
    bits = dtypes.info(constant.dtype).nmant + 1

    def has_long_numbers(part: Array) -> bool:
        numbers = part[np.isfinite(part)].astype(np.float64)
        is_short = np.ldexp(np.frexp(numbers)[0], bits // 3) % 1 == 0
        return not (is_short | ((numbers % 1 == 0) & (np.abs(numbers) <= 2.0**bits))).all()

    return has_long_numbers(constant.flat[:64]) or has_long_numbers(constant)


def holds_rounded_numbers(step: Operation) -> bool:
    """Whether the step has constants of its own, in its attributes or in the graphs that it holds."""
    if step.is_discontinuous and not has_trait(step.node, Trait.CONTROL):
        return False
    return bool(_rounded_attributes(step.node) or step.node.subgraphs)


class Watched:
    """A run in the declared dtypes that records where finite operands gave something else."""

    def __init__(self) -> None:
        self.overflows: list[Operation] = []
        # A float that its integer type cannot hold has no defined result, nor has the mean of nothing.
        self.undefined: list[Operation] = []

    def __call__(self, step: Operation, operands: list[Array | None]) -> Sequence[Array]:
        results = declared(step, operands)
        arrays = [array for array in operands if array is not None]
        if not all(map(_is_finite, results)) and all(map(_is_finite, arrays)):
            self.overflows.append(step)
        is_from_nothing = not all(array.size for array in arrays) and any(array.size for array in results)
        if (step.node.op == "Cast" or is_from_nothing) and why_unspecified(step.node, operands):
            self.undefined.append(step)
        return results


def _is_finite(array: Array) -> bool:
    return array.dtype not in dtypes.FLOATS or bool(np.isfinite(array).all())
