"""A failing pair, cut down and ready to be saved for a bug report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape

from npulab.equiv import Verdict, check
from npulab.equiv.reducer import reduce_pair
from npulab.frontends.onnx import save_binary
from npulab.ir import Graph
from npulab.ir.formats.npug import save_npug
from npulab.support.errors import NpulabError, OutputError
from npulab.support.files import PathLike, write_text
from npulab.support.guard import require_folder, require_writable, writing


@dataclass(frozen=True, repr=False)
class Reduced:
    before: Graph
    after: Graph
    verdict: Verdict

    def save(self, folder: PathLike) -> None:
        """Write both graphs as .npug and, where ONNX can hold them, as .onnx; the inputs; and a report to paste."""
        save_report(folder, {"before": self.before, "after": self.after}, self.verdict, str(self))

    def __str__(self) -> str:
        return f"{self.verdict}\n\nbefore: {self.before}\n\nafter: {self.after}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return (
            self.verdict._repr_html_()
            + f"<pre>{escape(f'before: {self.before}')}\n{escape(f'after: {self.after}')}</pre>"
        )


def reduce(before: Graph, after: Graph, verdict: Verdict | None = None) -> Reduced:
    """Cut a pair that is different down to a few nodes and small shapes. Without a verdict it is checked first."""
    return Reduced(*reduce_pair(before, after, check(before, after) if verdict is None else verdict))


def report_files(graphs: Iterable[str]) -> list[str]:
    return [*(name + suffix for name in graphs for suffix in (".npug", ".onnx")), "counterexample.npz", "report.txt"]


def save_report(folder: PathLike, graphs: Mapping[str, Graph], verdict: Verdict | None, text: str) -> None:
    target = require_folder(folder)
    with writing(folder):
        target.mkdir(parents=True, exist_ok=True)
    require_writable(*(target / name for name in report_files(graphs)))
    for name, graph in graphs.items():
        save_npug(graph, target / f"{name}.npug")
        try:
            save_binary(graph, target / f"{name}.onnx", None)
        except OutputError:
            raise
        except NpulabError:  # ONNX cannot hold it
            continue
    if verdict is not None and verdict.counterexample is not None:
        verdict.save_counterexample(target / "counterexample.npz")
    write_text(target / "report.txt", f"{text}\n")
