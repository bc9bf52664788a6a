"""What a region's structure says about the trials that it needs, and about which other regions it stands for."""

from __future__ import annotations

from npulab.equiv import tuning
from npulab.equiv.align.regions import Region
from npulab.equiv.numeric.terms import Operation, Side, Term
from npulab.ir import Trait, has_trait
from npulab.ir.tile_program.ops import KERNEL

_MOVES = Trait.MOVEMENT | Trait.VIEW
_WEIGHS = Trait.MATMUL | Trait.CONVOLUTION | Trait.NORMALIZATION


def is_plain(region: Region) -> bool:
    """Without a rounding op, a branch or a 16-bit float, a few values say much of what it does on others."""
    pair = region.pair
    terms = (term for step in pair.steps for term in (*step.reads, *step.results))
    is_narrow = any(term.is_real and term.value.dtype.itemsize < 4 for term in terms)
    return not (is_narrow or pair.can_flip or any(has_trait(step.node, Trait.CONTROL) for step in pair.steps))


def only_moves(region: Region) -> bool:
    """Whether it only copies floats to places that they do not sway. Any distinct values then show it all."""
    moved = set(region.read_for_values)
    if not (moved and is_plain(region) and all(term.is_real for term in moved)):
        return False
    for step in region.pair.steps:
        if not moved.isdisjoint(step.reads) and not has_trait(step.node, Trait.SHAPE_ONLY):
            if not has_trait(step.node, _MOVES) or step.results[0].value.dtype != step.reads[0].value.dtype:
                return False
            moved.update(step.results)
    return True


def form_without_weights(region: Region, side: Side) -> object:
    """Its form, whatever the elements are of the weights that both sides only multiply by or add."""
    pair = region.pair
    sources = {term: _moved_from(term) for step in pair.steps for term in step.reads if _is_weight(term)}
    old, new, otherwise = (
        {sources[term][0] for step in steps for term in step.reads if term in sources}
        for steps in (pair.old_steps, pair.new_steps, [step for step in pair.steps if not _is_linear(step)])
    )
    weights = dict.fromkeys(weight for weight, _ in sources.values() if weight not in (old ^ new) | otherwise)
    names = {weight: (index, weight.value.type) for index, weight in enumerate(weights)}
    return region.form(side, ((term, (names.get(weight, weight), how)) for term, (weight, how) in sources.items()))


def _is_weight(term: Term) -> bool:
    return term.data is not None and term.is_real and term.data.size > tuning.SMALL_CONSTANT


def _is_linear(step: Operation) -> bool:
    """A tiled kernel goes by the side that it was lowered from."""
    return step.node.op in ("Add", "Sub", "Mul", KERNEL) or has_trait(step.node, _WEIGHS)


def _moved_from(constant: Term) -> tuple[Term, object]:
    """The weight that a constant was reshaped, sliced or broadcast from, and how."""
    moves = []
    while (result := constant.folded_from) and (step := result.step) and has_trait(step.node, _MOVES):
        if not _is_weight(step.reads[0]):
            break
        moves.append((step.function, step.operands[1:], step.results.index(result)))
        constant = step.reads[0]
    return constant, tuple(moves)
