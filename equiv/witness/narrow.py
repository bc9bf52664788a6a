"""Narrows a region that differs. After a fault nothing matches any more, so a region may run on to the outputs."""

from __future__ import annotations

from collections.abc import Callable

from npulab.equiv import tuning
from npulab.equiv.align.regions import Alignment
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.numeric.band import relative_error
from npulab.equiv.numeric.judge import Finding
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Term, cone
from npulab.ir.core.graph import fingerprint


def narrowest(
    alignment: Alignment, pair: Pair, sample: Sample, differs: Callable[[Pair], Finding | None]
) -> tuple[Pair, Finding] | None:
    """The earliest two values inside the pair that stand in the same place, and differ already."""
    ends = pair.before[0], pair.after[0]
    candidates = _under_the_same_ops(ends, set(pair.leaves))
    old_values = {term for step in pair.old_steps for term in step.results}
    for step in pair.new_steps:
        for new in step.results:
            own = alignment.after.values.get(alignment.origins.get(new, new))
            old = own and alignment.before.terms.get(own.name)
            if old and old in old_values and (_same_op(old, new) or _are_alike(old, new, sample)):
                candidates.add((old, new))
    candidates -= {
        (old, new) for old, new in candidates if new in alignment.before.values and _is_beside(old, new, pair)
    }
    for old, new in sorted(candidates - {ends}, key=lambda each: (each[0].order, each[1].order))[: tuning.NARROWINGS]:
        narrow = Pair([old], [new], pair.leaves)
        if (finding := differs(narrow)) and finding.difference.kind != "signature":
            return narrow, finding
    return None


def _are_alike(old: Term, new: Term, sample: Sample) -> bool:
    """A fused op keeps the name of the value that it replaces. Names can also meet by chance, but then not numbers."""
    try:
        return relative_error(sample[old], sample[new]) < tuning.RUINED
    except RejectedError:
        return False


def _is_beside(old: Term, new: Term, pair: Pair) -> bool:
    """Whether a value of the first graph is read in the place of another that does not stem from it.

    Both are right, so the fault is their reader's.
    """
    return not any(new in step.reads for step in cone([old], pair.leaves.__contains__)[0])


def _under_the_same_ops(ends: tuple[Term, Term], leaves: set[Term]) -> set[tuple[Term, Term]]:
    """Peel equal ops off both ends. Where one has a new constant too, the other operands need not correspond."""
    found, pending = {ends}, [ends]
    while pending:
        old, new = pending.pop()
        if old.step and new.step and leaves.isdisjoint((old, new)) and _same_op(old, new):
            unlike = [(a, b) for a, b in zip(old.step.operands, new.step.operands) if a and b and a is not b]
            if all(a.data is None and b.data is None for a, b in unlike if a.is_real):
                fresh = {(a, b) for a, b in unlike if a.data is None and b.data is None} - found
                found |= fresh
                pending += fresh
    return found


def _same_op(old: Term, new: Term) -> bool:
    a, b = (term.step and (term.step.node.op, fingerprint(term.step.node.attrs)) for term in (old, new))
    return a is not None and a == b
