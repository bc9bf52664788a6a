"""Pairs the candidate's values with the reference's, whatever they are called.

The candidate runs in order, and goes on from each matched value with the reference's numbers. So a value is sought with
the error of one layer in it, however deep it lies and whatever went wrong before. Where a match proves false, the run
goes back to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from npulab.equiv.layers.graphs.flattening import Flattened
from npulab.equiv.layers.graphs.matched import Matched
from npulab.equiv.layers.graphs.reference import Handed, Match, Reference
from npulab.equiv.layers.graphs.retracting import Retractor
from npulab.equiv.layers.graphs.seeking import Seeker, attempt
from npulab.equiv.layers.recompute import Recomputation
from npulab.ir import Array


def match_values(
    reference: Reference,
    candidate: Flattened,
    feeds: Mapping[str, Array],
    ports: Mapping[str, str],
    progress: Callable[[str], None],
) -> dict[str, Match]:
    """`ports` has the reference's name for each input and output of the candidate. Call it inside `running()`."""
    seeker, matched = (
        Seeker(reference, candidate, feeds, ports),
        Matched(candidate.graph, ports, Handed(reference, feeds)),
    )
    names, run, turn = list(seeker.plan.turns), Recomputation(seeker.plan, matched.handed, shapes=seeker.shapes), 0
    # The values that stand for nothing, though they look as if they did.
    barred: set[str] = set()
    while turn < len(names):
        name, turn = names[turn], turn + 1
        progress(f"matching value {turn:,} of {len(names):,}")
        if (array := attempt(run, name)) is not None:
            seeker.shapes[name] = array.shape
        if name in barred:
            continue
        found = seeker.seek(name, array, matched.names)
        if false := Retractor(seeker, matched).false_matches(name, found):
            barred |= {each for each in false if each in seeker.strict or matched.found[each].is_counterpart}
            seeker.strict |= false
            turn = min(seeker.plan.turns[each] for each in false)
            matched = matched.without(set(names[turn:]))
            run = Recomputation(seeker.plan, matched.handed, shapes=seeker.shapes)
        elif found and array is not None and array.size == math.prod(reference.shapes[found.match.name]):
            matched.add(name, found)
            matched.handed.hand(name, found.match, array, name in seeker.masks)
    return {name: found.match for name, found in matched.found.items()}
