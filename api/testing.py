"""Assertions for your own tests."""

from __future__ import annotations

from typing import Any

from npulab.equiv import Verdict, check
from npulab.files import load
from npulab.ir import Graph
from npulab.passes import PassError, optimize
from npulab.passes.pipeline import PassLike
from npulab.support.text import printable

__all__ = ["assert_equivalent", "assert_preserves"]

_MOST_SHOWN = 16


def assert_equivalent(a: Any, b: Any, **options: Any) -> Verdict:
    """Fail unless `check` finds two graphs, files or ModelProtos equivalent. Inconclusive fails too.

    `b` may also be a runtime: a function from a dict of inputs to the outputs.
    """
    __tracebackhide__ = True
    verdict = check(_as_graph(a), b if callable(b) else _as_graph(b), **options)
    if verdict.status != "equivalent":
        subject = "the runtime is" if callable(b) else "the graphs are"
        raise AssertionError(f"{subject} not shown equivalent\n{_explain(verdict)}")
    return verdict


def assert_preserves(a_pass: PassLike, graph: Any, *, must_change: bool = False, **options: Any) -> Graph:
    """Fail unless a pass keeps its promises on a graph, and give its result. Options are those of `optimize`.

    With `must_change`, a pass that leaves the graph alone fails too, since such a test shows nothing.
    """
    __tracebackhide__ = True
    before = _as_graph(graph)
    try:
        after = optimize(before, [a_pass], **{**options, "strict": True, "check": True}).graph
    except PassError as error:
        if error.verdict is None:
            raise AssertionError(printable(error)) from error
        raise AssertionError(f"{printable(error)}\n{_explain(error.verdict)}") from None
    if must_change and after.digest == before.digest:
        raise AssertionError("the pass left the graph unchanged")
    return after


def _as_graph(source: Any) -> Graph:
    return source if isinstance(source, Graph) else load(source)


def _explain(verdict: Verdict) -> str:
    lines = [str(verdict)]
    for name, array in (verdict.counterexample or {}).items():
        shown = f" = {array.tolist()}" if array.size <= _MOST_SHOWN else ""
        lines.append(printable(f"  input     {name}: {array.dtype.name}{list(array.shape)}{shown}"))
    return "\n".join(lines)
