"""The runtimes that `npulab check MODEL --runtime NAME` can put under test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from npulab.equiv import Verdict, check_dump
from npulab.equiv.runtime.outputs import Runtime
from npulab.files import path_and_format, save
from npulab.ir import Array, Graph
from npulab.support.errors import InputError


def runtime_named(name: str, model: str, graph: Graph) -> Runtime:
    if name == "onnxruntime":
        return OnnxRuntime(model, graph)
    from npulab.passes.pipeline import load_object

    runtime = load_object(name) if ":" in name else None
    if not callable(runtime):
        raise InputError(f"--runtime takes onnxruntime, or a function as FILE.py:NAME or module:NAME, not {name!r}")
    return runtime  # type: ignore[no-any-return]


class OnnxRuntime:
    """On the CPU, with its default optimizations. It reads an .onnx file itself, and others as npulab saves them."""

    def __init__(self, model: str, graph: Graph) -> None:
        self.graph = graph
        is_file = model.lower().endswith(".onnx")
        self._session = _session(path_and_format(model, "open")[0]) if is_file else self._showing(())

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return _run(self._session, feeds)

    def located(self, verdict: Verdict, precision: str | None = None) -> Verdict:
        """Runs a counterexample again with every value as an output, which makes a dump."""
        if verdict.counterexample is None or verdict.difference is None or verdict.difference.kind == "error":
            return verdict
        inner = [value.name for node in self.graph.nodes for value in node.outputs]
        try:
            tensors = _run(self._showing(inner), verdict.counterexample)
        except Exception:  # its errors have no common class, and the verdict stands without a place
            return verdict
        dumped = check_dump(self.graph, tensors, verdict.counterexample, precision=precision)
        if dumped.status == "equivalent":
            note = "with every value as an output no node is wrong, so look at the optimizations which that turns off"
            return replace(verdict, notes=(*verdict.notes, note))
        return replace(verdict, location=dumped.location)

    def _showing(self, names: Sequence[str]) -> Any:
        outputs = dict.fromkeys([*(value.name for value in self.graph.outputs), *names])
        with TemporaryDirectory() as folder:
            save(
                replace(self.graph, outputs=tuple(map(self.graph.values.__getitem__, outputs))), Path(folder, "m.onnx")
            )
            return _session(Path(folder, "m.onnx"))


def _session(path: Path) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise InputError("onnxruntime is not installed; it comes with the extra npulab[onnxruntime]") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what fails is raised too
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common class
        raise InputError(f"onnxruntime cannot load the model: {error}") from None


def _run(session: Any, feeds: Mapping[str, Array]) -> dict[str, Array]:
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, feeds)))
