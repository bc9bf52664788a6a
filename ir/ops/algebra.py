"""Einsum and the determinant."""

from __future__ import annotations

import re

from npulab.ir import dims
from npulab.ir.core.definition import define
from npulab.ir.core.dtypes import FLOATS, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Dim, Shape
from npulab.ir.ops.rules import broadcast, common_dtype, conflict, require, same_dim

_TERM = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")


def einsum_terms(equation: str) -> tuple[list[str], str]:
    """The operands' subscripts and the result's, which an implicit equation leaves out."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(all(map(_TERM.fullmatch, [*terms, result])), f"cannot read the equation {equation!r}")
    if not arrow:
        result = "..." * ("..." in left) + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    letters = result.replace(".", "")
    require(len(set(letters) & set(left)) == len(letters), f"a letter of the result in {equation!r} is new, or repeats")
    return terms, result


@define("Einsum")
def einsum(*inputs: Value, equation: str) -> TensorType:
    dtype = common_dtype(*inputs, among=NUMBERS)
    terms, result = einsum_terms(equation)
    require(len(terms) == len(inputs), f"{equation!r} has {len(terms)} operands, not {len(inputs)}")
    sizes: dict[str, list[Shape]] = {}
    batches: list[Shape | None] = []
    for term, value in zip(terms, inputs):
        head, dots, tail = term.partition("...")
        shape = (None,) * len(head + tail) if value.shape is None else value.shape
        refusal = f"{term!r} does not fit {dims.spell(shape)}"
        require(len(shape) >= len(head + tail) if dots else len(shape) == len(head), refusal)
        if dots:
            batches.append(None if value.shape is None else shape[len(head) : len(shape) - len(tail)])
        own: dict[str, Dim] = {}
        for letter, size in (*zip(head, shape), *zip(tail[::-1], shape[::-1])):
            own[letter] = same_dim(own.get(letter), size, refusal)
        for letter, size in own.items():
            sizes.setdefault(letter, []).append((size,))
    merged = {letter: (broadcast(*found) or ())[0] for letter, found in sizes.items()}
    head, dots, tail = result.partition("...")
    batch = broadcast(*batches)
    require(dots or not batch, f"the result in {equation!r} needs the ellipsis too")
    if dots and batch is None:
        return TensorType(dtype, None)
    return TensorType(dtype, (*map(merged.get, head), *(batch or ()), *map(merged.get, tail)))


@define("Det")
def determinant(x: Value) -> TensorType:
    require(x.shape is None or (len(x.shape) >= 2 and not conflict(*x.shape[-2:])), f"{x.type} is not square")
    return TensorType(common_dtype(x, among=FLOATS), None if x.shape is None else x.shape[:-2])
