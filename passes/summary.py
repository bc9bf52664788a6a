"""A pipeline's result as people read it: the passes that did something, and then what came of it all."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from npulab.equiv import Verdict
from npulab.equiv.tuning import LARGE_ACCURACY_LOSS
from npulab.hw_model import Estimate
from npulab.support.text import fits, html_table, labelled, printable, spell_bytes, text_table

if TYPE_CHECKING:
    from npulab.passes.result import Result, Step

_SIDES = {"pass": "l", "nodes": "r", "verdict": "l", "by": "l", "error": "r", "est. us": "r", "memory": "r"}
_NOTES_A_STEP = 5


def as_text(result: Result) -> str:
    if not fits(table := text_table(*_cells(result))):
        table = text_table(*_cells(result, without="memory"))  # the totals have it
    blocks = ["\n".join([table, *map(printable, _remarks(result))])]
    blocks += [str(result.precision)] if result.precision else []
    blocks += [] if result.stopped else [labelled(headline(result), totals(result))]
    return "\n\n".join(blocks)


def as_html(result: Result) -> str:
    remarks = [(remark,) for remark in _remarks(result)]
    tables = html_table(*_cells(result)) + (html_table(("notes",), remarks) if remarks else "")
    tables += result.precision._repr_html_() if result.precision else ""
    return tables + ("" if result.stopped else html_table(headline(result).split(": ", 1), totals(result)))


def headline(result: Result) -> str:
    """The outcome, a colon, and what it means."""
    verdict, undone = result.verdict, sum(step.rolled_back for step in result.steps)
    if verdict is None:
        return "not checked: the results before and after were not compared"
    if result.graph is result.original:
        said = "unchanged: the graph is as it was"
    elif not verdict:
        said = f"{verdict.status}: the last graph against the first; {verdict.reason}"
    elif converted := next((step for step in result.steps if step.precision and step.changed), None):
        said = f"{converted.outcome}: the relative L2 error against the original is {spell_error(verdict)}"
    else:
        said = f"equivalent: the last graph agrees with the first, with an error of {spell_error(verdict)}"
    return said + f"; {undone} rolled back" * bool(undone)


def totals(result: Result) -> list[tuple[str, str]]:
    rows = [("nodes", f"{len(result.original.nodes):,} to {len(result.graph.nodes):,}")]
    first = result.original_estimate
    if last := result.steps[-1].estimate if result.steps else first:
        time, memory = (f"{each} to " * bool(each) for each in _cost_cells(first))
        # `cost` compiles the graph first, so the two commands would seem to disagree.
        basis = ", without a compiler's own fusions" * (result.graph.level == "graph")
        rows.append(("latency", f"{time}{last.latency_us:,.1f} us on {last.chip.name}{basis}"))
        low, high = last.interval_us
        rows += [("trust", f"80% interval {low:,.1f} to {high:,.1f} us; {_trust(last)}")] if last.latency_us else []
        rows.append(("memory", f"{memory}{spell_bytes(last.peak_bytes['gm'])} at the peak, with the weights"))
    checked = [step.verdict for step in result.steps if step.changed and step.verdict and not step.precision]
    rows += [("proved", _how_much_is_proved(checked))] if checked else []
    if any(step.verdict is not None and step.verdict.made_up_weights for step in result.steps):
        distinct = sum(each.coverage.distinct_regions for each in checked)
        rows.append(("weights", f"none, so {distinct:,} distinct regions were checked on made-up weights"))
    checks = " and their checks" * (result.verdict is not None)
    return [*rows, ("time", f"{sum(step.seconds for step in result.steps):.1f} s in the passes{checks}")]


def evidence(verdict: Verdict | None) -> str:
    """What a verdict rests on: a proof, a test, or proofs of regions and a test of what they leave open."""
    if not verdict:
        return ""
    return "proof" if verdict.proved else "both" if verdict.coverage.proved_regions else "test"


def spell_error(verdict: Verdict | None) -> str:
    return "" if verdict is None else f"{verdict.error:.1e}" if verdict.error else "0"


def idle_passes(result: Result, named: float = math.inf) -> str:
    """One line for all that left the graph alone, of which so many are named."""
    names = [step.name for step in result.steps if step.outcome == "unchanged"]
    listed = f": {', '.join(names)}" * (len(names) <= named)
    return f"unchanged by {len(names)} {'passes' if names[1:] else 'pass'}{listed}" * bool(names)


def _how_much_is_proved(verdicts: list[Verdict]) -> str:
    passes, regions = sum(each.proved for each in verdicts), sum(each.coverage.regions for each in verdicts)
    proved = sum(each.coverage.proved_regions for each in verdicts)
    if not passes and not proved:
        return "nothing; every change was tested"
    shares = [f"{passes} of {len(verdicts)} {'passes' if verdicts[1:] else 'pass'}"] * bool(passes)
    shares += [f"{proved:,} of {regions:,} changed regions"] * bool(proved)
    return " and ".join(shares) + "; the rest were tested" * (proved < regions)


def _trust(cost: Estimate) -> str:
    times = dict.fromkeys(("measured", "extrapolated", "guessed"), 0.0)
    for kernel in cost.kernels:
        times[kernel.trust.level] += kernel.latency_us
    return ", ".join(f"{time / cost.latency_us:.0%} {level}" for level, time in times.items() if time)


def _cells(result: Result, without: str = "") -> tuple[list[str], list[tuple[object, ...]], str]:
    """The header, rows and alignment of the columns that hold something."""
    columns = zip(_SIDES, zip(*_rows(result)))
    shown = {name: cells for name, cells in columns if name != without and any(cell != "" for cell in cells)}
    return list(shown), list(zip(*shown.values())), "".join(map(_SIDES.__getitem__, shown))


def _rows(result: Result) -> Iterator[tuple[object, ...]]:
    yield "(original)", len(result.original.nodes), "", "", "", *_cost_cells(result.original_estimate)
    for step in result.steps:
        if step.outcome not in ("unchanged", "skipped"):
            verdict = step.verdict if step.changed else None
            checked = "rolled back" if step.rolled_back else step.outcome, evidence(verdict), spell_error(verdict)
            yield step.name, len(step.graph.nodes), *checked, *_cost_cells(step.estimate)


def _cost_cells(cost: Estimate | None) -> tuple[str, str]:
    return (f"{cost.latency_us:,.1f}", spell_bytes(cost.peak_bytes["gm"])) if cost else ("", "")


def _unpriced(result: Result) -> str:
    """Why the first graph has no estimate, or else the last."""
    first, last = result._start.cost, result.steps[-1]._end.cost if result.steps else None
    if not isinstance(first, str):
        return f"no estimate for the last graph: {last}" * isinstance(last, str)
    if isinstance(last, Estimate):
        return f"no estimate for the original: {first}"
    if result.precision and result.precision.latency_us is not None:
        return f"only the conversion has an estimate, at its largest sample: {first}"
    return f"no estimate: {first}"


def _remarks(result: Result) -> list[str]:
    of_steps = [f"{step.name}: {each}" for step in result.steps if not step.precision for each in _remarks_on(step)]
    return list(filter(None, [idle_passes(result, named=4), _unpriced(result), *of_steps, *result.notes]))


def _remarks_on(step: Step) -> Iterator[str]:
    yield from step.notes[:_NOTES_A_STEP]
    if (hidden := len(step.notes) - _NOTES_A_STEP) > 0:
        yield f"and {hidden} more notes"
    if (verdict := step.verdict) is not None and step.rolled_back:
        yield f"{step.outcome}: {verdict.reason}" + (f"; at {verdict.location}" if verdict.location else "")
    if verdict is not None and verdict.accuracy_loss >= LARGE_ACCURACY_LOSS:
        yield f"the result is {verdict.accuracy_loss:,.0f} times less accurate"
