"""Nodes left by npulab and by the ONNX optimizers: python benchmarks/optimizer_nodes.py MODEL.onnx ...

Every tool runs with its defaults and keeps symbolic shapes. The count is that of the saved model, with its own
functions inlined. `error` is npulab's largest difference from the original in onnxruntime, over its largest output.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import onnxscript.optimizer
import onnxsim
import onnxslim

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.ir import input_shapes

TOOLS = {
    "npulab": lambda model: to_onnx(npulab.optimize(npulab.load(model), check=False).graph),
    "onnxslim": onnxslim.slim,
    "onnxsim": lambda model: onnxsim.simplify(model)[0],
    "onnxscript": onnxscript.optimizer.optimize,
}


def count(model):
    nodes = (onnx.inliner.inline_local_functions(model) if model.functions else model).graph.node
    return f"{len(nodes)}{'*' if any(node.domain not in ('', 'ai.onnx') for node in nodes) else ''}"


def error(path, optimized):
    graph, rng = npulab.load(path), np.random.default_rng(0)
    shapes = input_shapes(graph, None, default=2)
    feeds = {
        value.name: (
            rng.standard_normal(shapes[value.name]) if value.dtype.kind == "f" else np.ones(shapes[value.name])
        )
        for value in graph.inputs
    }
    feeds = {name: array.astype(graph.values[name].dtype) for name, array in feeds.items()}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # or it fuses both alike
    models = path, optimized.SerializeToString()
    results = [onnxruntime.InferenceSession(model, options).run(None, feeds) for model in models]
    return max(np.abs(a - b).max() / np.abs(a).max() for a, b in zip(*results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    args = parser.parse_args()
    print(f"{'model':30}{'as given':>10}" + "".join(f"{tool:>18}" for tool in args.tools) + f"{'error':>10}")
    for path in args.models:
        row, gap = f"{path.stem:30}{count(onnx.load(path)):>10}", ""
        for tool in args.tools:
            model, start = onnx.load(path), time.perf_counter()
            model = TOOLS[tool](model)
            row += f"{f'{count(model)} ({time.perf_counter() - start:.1f} s)':>18}"
            if tool == "npulab":
                gap = f"{error(path, model):10.1e}"
        print(row + gap, flush=True)
    print("A * marks a model with ops that are not standard.")


if __name__ == "__main__":
    main()
