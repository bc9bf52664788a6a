"""A text model down to tiles, with every pass checked: python benchmarks/tile_lowering.py MODEL.onnx [--tokens 128]

The inputs are taken to be input_ids, attention_mask and token_type_ids, as far as the model has them.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import npulab
from npulab.hw_model import Table


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def measure(path, tokens, chip, folder):
    graph = npulab.load(path)
    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    texts = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    feeds = {value.name: texts[value.name] for value in graph.inputs}
    shapes = {name: array.shape for name, array in feeds.items()}

    cpu = time.process_time()
    result, seconds = timed(npulab.optimize, graph, to="tile", chip=chip, shapes=shapes)
    print(
        Table(
            {"pass": step.name, "verdict": step.verdict.status, "seconds": round(step.seconds, 2)}
            for step in result.steps
            if step.changed or step.rolled_back
        )
    )
    print(f"down to tiles, every pass checked: {seconds:.1f} s ({time.process_time() - cpu:.1f} s of CPU)")
    print(f"rolled back: {[step.name for step in result.steps if step.rolled_back] or 'nothing'}")

    npulab.save(result.graph, folder / "tiled.npug")
    tiled = npulab.load(folder / "tiled.npug")
    cost = npulab.estimate(tiled, chip)
    kernels = [kernel for kernel in cost.kernels if kernel.op == "tile.Kernel"]
    share = sum(kernel.latency_us for kernel in kernels) / cost.latency_us
    print(f"{len(kernels)} of {len(cost.kernels)} kernels are tiled, with {share:.1%} of {cost.latency_us:,.0f} us")
    seen = npulab.observe_tiles(tiled, feeds)
    equal = sum((seen[k.name].peak_bytes, seen[k.name].moved_bytes) == (k.peak_bytes, k.path_bytes) for k in kernels)
    print(f"observed peak and moved bytes equal the estimate in {equal} of {len(kernels)}")

    session = onnxruntime.InferenceSession(path)
    session.run(None, feeds)
    expected, peer = timed(session.run, None, feeds)
    found, ours = timed(npulab.run, tiled, feeds, mode="memory")
    error = max(np.abs(a - b).max() for a, b in zip(found.values(), expected))
    print(
        f"one run in memory mode: {ours:.2f} s, {ours / peer:.0f} times onnxruntime's; largest difference {error:.1e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--chip", default="910b2")
    parser.add_argument("--cold", action="store_true", help="start with an empty compile cache")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.cold:
            os.environ["NPULAB_CACHE"] = folder
        measure(options.model, options.tokens, options.chip, Path(folder))


if __name__ == "__main__":
    main()
