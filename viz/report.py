"""One offline page about a run of passes, a diff or a dump."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from npulab.equiv import Verdict
from npulab.equiv.layers.dumps.verdict import DumpVerdict
from npulab.equiv.layers.graphs.result import Diff
from npulab.hw_model import Estimate, Table, cost_change
from npulab.ir import Array, Graph
from npulab.passes import PassError, PrecisionError, Result, Step
from npulab.passes.precision.report import KEPT_HEADER
from npulab.passes.summary import evidence, headline, idle_passes, spell_error, totals
from npulab.support.errors import InputError
from npulab.support.files import PathLike, write_text
from npulab.support.text import html_table, spell_bytes
from npulab.viz.change import draw_change
from npulab.viz.drawing import draw
from npulab.viz.figure import Plot
from npulab.viz.page import fitted, page, section, suffix_of, text, wide
from npulab.viz.plot_depth import plot_errors
from npulab.viz.plot_latency import plot_roofline, plot_timeline
from npulab.viz.plot_storage import plot_buffers, plot_memory

# By an outcome's first word.
_TONES = {
    "equivalent": "good",
    "within": "good",
    "unchanged": "faint",
    "skipped": "faint",
    "different": "bad",
    "failed": "bad",
}
_MOST_NOTES, _MOST_ROWS, _MOST_NODES = 20, 12, 14


class _State(NamedTuple):
    graph: Graph
    cost: Estimate | None

    @property
    def figures(self) -> tuple[float | None, ...]:
        nodes, cost = len(self.graph.nodes), self.cost
        return (nodes, cost.latency_us, cost.peak_bytes["gm"], _traffic(cost)) if cost else (nodes, None, None, None)


_COLUMNS: dict[str, Callable[[float], str]] = {
    "nodes": "{:,.0f}".format,
    "latency": "{:,.1f} us".format,
    "peak memory": spell_bytes,
    "bytes moved": spell_bytes,
}
# What a narrow window leaves out.
_MINOR = ("peak memory", "bytes moved", "time")


def save_report(
    outcome: Result | PassError | Diff | DumpVerdict, path: PathLike, *, written: Sequence[PathLike] = ()
) -> None:
    """Write what `optimize` gave or raised, or what `diff` or `check_dump` gave, as one offline .html page.

    A page about passes also names the files in `written`, as those that the run saved.
    """
    if not isinstance(outcome, Result | PassError | Diff | DumpVerdict):
        kind = type(outcome).__name__
        raise InputError(f"save_report takes what optimize gives or raises, a diff, or a dump's verdict, not {kind}")
    suffix_of(path, ".html")
    if isinstance(outcome, Diff | DumpVerdict):
        title = "Errors by layer"
        every_row = section("rows", f"<b>All {len(outcome.layers):,} rows</b>", wide(outcome.layers._repr_html_()))
        parts = [f"<h1>{title}</h1>", _image(title, plot_errors(outcome)), wide(outcome._repr_html_()), every_row]
        return write_text(path, page(title, parts))
    result, failure = (outcome.result, outcome) if isinstance(outcome, PassError) else (outcome, None)
    states = [_State(result.original, result.original_estimate), *(_State(s.graph, s.estimate) for s in result.steps)]
    title = f"Passes on {result.original.name}"
    facts = [] if failure else totals(result)
    facts += [("wrote", ", ".join(map(str, written)))] * bool(written)
    parts = [f"<h1>{text(title)}</h1>", _banner(result, failure), _facts(facts)]
    parts += [f"<p>{_sentence(note)}</p>" for note in result.notes]
    parts += ["<h2>Passes</h2>", wide(_table(result, failure, states))]
    parts += [f'<p class="faint">{_sentence(idle)}</p>' for idle in [idle_passes(result)] if idle]
    parts += [f'<p class="faint">{text(_footnote(result))}</p>']
    parts += _failure(failure) if failure else []
    parts += ["<h2>The conversion</h2>", wide(result.precision._repr_html_())] if result.precision else []
    told = [_step(number, step, states[number].cost) for number, step in enumerate(result.steps) if _has_story(step)]
    parts += ["<h2>What each pass did</h2>", *told] if told else []
    parts += [f"<h2>The last{' good' * bool(failure)} graph</h2>", *_last(states[-1])]
    write_text(path, page(title, parts))


def _traffic(cost: Estimate) -> int:
    return sum(
        size * kernel.runs for kernel in cost.kernels for path, size in kernel.path_bytes.items() if "gm" in path
    )


def _has_story(step: Step) -> bool:
    return step.changed or step.rolled_back or bool(step.notes)


def _tone(outcome: str) -> str:
    return _TONES.get(outcome.split()[0], "doubt")


def _sentence(note: str) -> str:
    """As HTML. A browser would break an option at its hyphens."""
    return re.sub(r"--[a-z-]+", r"<code>\g<0></code>", text(f"{note[0].upper()}{note[1:]}."))


def _banner(result: Result, failure: PassError | None) -> str:
    if failure:
        is_doubt = failure.verdict is not None and failure.verdict.status == "inconclusive"
        tone, head, rest = "doubt" if is_doubt else "bad", "stopped", str(failure)
    else:
        head, rest = headline(result).split(": ", 1)
        tone = "doubt" if any(step.rolled_back for step in result.steps) else _tone(head)
    return f'<p class="banner {tone}"><b>{head.capitalize()}</b>: {text(rest)}</p>'


def _facts(facts: Sequence[tuple[str, str]]) -> str:
    rows = (f'<tr><th align="left">{label}</th><td>{text(fact)}</td></tr>' for label, fact in facts)
    return wide(f"<table>{''.join(rows)}</table>") if facts else ""


def _footnote(result: Result) -> str:
    said = "A verdict is reached by proof, by test, or by both: proofs of changed regions, and a test of the rest. "
    said += "The error is the largest difference on ordinary inputs, as a share of the largest value"
    said += "; that of the conversion is the relative L2 error" * bool(result.precision)
    if (cost := result.original_estimate) is None:
        return f"{said}. The original has no estimate: {result._start.cost}."
    inputs = cost.graph.inputs
    shapes = ", ".join(f"{value.name}: {value.type}" for value in inputs[:4]) + ", ..." * (len(inputs) > 4)
    return (
        f"{said}. Bytes and latency are estimates for {cost.chip.name}, at {shapes or 'no inputs'}. "
        "Peak memory includes the weights, and the bytes moved are those between global memory and the cores."
    )


def _table(result: Result, failure: PassError | None, states: Sequence[_State]) -> str:
    rows = [_row("(original)", "", None, states[0], states[0], "")]
    for number, step in enumerate(result.steps):
        if step.outcome == "unchanged":
            continue
        name = f'<a href="#step-{number}">{text(step.name)}</a>' if _has_story(step) else text(step.name)
        verdict = step.verdict if step.changed else None
        rows.append(_row(name, step.outcome, verdict, states[number], states[number + 1], f"{step.seconds:.2f} s"))
    if failure:
        verdict = None if isinstance(failure, PrecisionError) else failure.verdict
        status: str = "failed" if verdict is None or verdict else verdict.status
        name = f'<a href="#failure">{text(failure.pass_name)}</a>'
        rows.append(f'<tr><td>{name}</td><td class="{_tone(status)}" colspan="12">{status}</td></tr>')
    head = '<th align="left">pass</th><th align="left">verdict</th><th align="left" class="minor">by</th>'
    head += _number("error", "error", "th")
    head += "".join(f'{_number(name, name, "th")}<th class="change"></th>' for name in _COLUMNS)
    return f"<table><thead><tr>{head}{_number('time', 'time', 'th')}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _row(name: str, outcome: str, verdict: Verdict | None, old: _State, new: _State, time: str) -> str:
    cells = [f'<td>{name}</td><td class="{outcome and _tone(outcome)}">{outcome}</td>']
    cells += [f'<td class="minor">{evidence(verdict)}</td>', _number("error", spell_error(verdict))]
    for (column, spell), was, now in zip(_COLUMNS.items(), old.figures, new.figures):
        change = 0 if was is None or now is None else now - was
        said = "" if spell(abs(change)) == spell(0) else ("+" if change > 0 else "&minus;") + spell(abs(change))
        cells.append(_number(column, "-" if now is None else spell(now)))
        cells.append(f'<td class="change {"doubt" if change > 0 else "good"}">{said}</td>')
    return f"<tr>{''.join(cells)}{_number('time', time)}</tr>"


def _number(column: str, content: str, tag: str = "td") -> str:
    return f'<{tag} class="number{" minor" * (column in _MINOR)}">{content}</{tag}>'


def _failure(failure: PassError) -> Iterator[str]:
    yield f'<h2 id="failure">Why {text(failure.pass_name)} failed</h2>'
    if failure.verdict is None or failure.verdict:
        yield f"<p>It {text(failure.reason)}</p>"
    if failure.verdict is not None:
        yield wide(failure.verdict._repr_html_())
        if inputs := failure.verdict.counterexample:
            rows = [(name, f"{array.dtype}{list(array.shape)}", _start_of(array)) for name, array in inputs.items()]
            yield wide(html_table(("counterexample", "type", "values"), rows[:_MOST_ROWS]))
    if failure.rejected is not None:
        yield fitted(draw_change(failure, limit=_MOST_NODES).svg)


def _start_of(array: Array) -> str:
    return ", ".join(map(str, array.flat[:8])) + ", ..." * (array.size > 8)


def _step(number: int, step: Step, cost_before: Estimate | None) -> str:
    parts = []
    if step.verdict is not None and not step.precision and (step.changed or step.rolled_back):
        parts.append(wide(step.verdict._repr_html_()))
    if step.precision and step.precision.kept:
        parts.append(wide(html_table(KEPT_HEADER, (each.row for each in step.precision.kept))))
    elif step.notes:
        more = [f"and {len(step.notes) - _MOST_NOTES:,} more notes"] * (len(step.notes) > _MOST_NOTES)
        parts.append(f"<ul>{''.join(f'<li>{text(note)}</li>' for note in (*step.notes[:_MOST_NOTES], *more))}</ul>")
    if step.changed and cost_before and step.estimate:
        *moved, _ = cost_change(cost_before, step.estimate)
        rows = Table({name.replace("_", " "): cell for name, cell in row.items()} for row in moved[:_MOST_ROWS])
        parts += [wide(rows._repr_html_())] if moved else []
    if step.changed or step.rolled_back:
        doubt = step.verdict if step.rolled_back else None
        parts.append(fitted(draw_change(step.before, step.rejected or step.graph, doubt, limit=_MOST_NODES).svg))
    counts = f"{len(step.before.nodes):,} to {len(step.graph.nodes):,} nodes"
    summary = f'<b>{text(step.name)}</b> <span class="{_tone(step.outcome)}">{step.outcome}</span>, {counts}'
    return section(f"step-{number}", summary, "".join(parts))


def _last(state: _State) -> Iterator[str]:
    yield section("graph", "<b>Picture</b>", wide(draw(state.graph).svg))
    if state.cost is not None:
        yield section("estimate", "<b>Estimate</b>, and how far to trust it", wide(state.cost._repr_html_()))
        plots: dict[str, Callable[[Estimate], Plot]] = {
            "Roofline": plot_roofline,
            "Pipes": plot_timeline,
            "Memory plan": plot_memory,
            "Buffers": plot_buffers,
        }
        for name, plot in plots.items():
            yield _image(name, plot(state.cost))


def _image(name: str, plot: Plot) -> str:
    content = base64.b64encode(plot.encoded("svg", 150)).decode()
    return f'<p><img alt="{name}" src="data:image/svg+xml;base64,{content}"></p>'
