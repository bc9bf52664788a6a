"""Jit mode beside onnxruntime, and step mode beside onnx.reference: python benchmarks/run_speed.py MODEL.onnx ...

At batch 1, with 128 tokens or a 224 by 224 image. Each time is the median of a few rounds in which the engines take
turns. The first run is timed in a new process with an empty compile cache, and includes starting JAX.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import npulab


def feeds(graph):
    rng, arrays = np.random.default_rng(0), {}
    for value in graph.inputs:
        free = {2: (1, 128), 4: (1, 3, 224, 224)}.get(value.rank, (1,) * value.rank)
        shape = [size if isinstance(size, int) else default for size, default in zip(value.shape, free)]
        if value.dtype.kind == "f":
            arrays[value.name] = rng.normal(size=shape).astype(value.dtype)
        else:
            arrays[value.name] = (
                rng.integers(0, 30000, shape) if value.name == "input_ids" else np.ones(shape)
            ).astype(value.dtype)
    return arrays


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(engines, rounds, runs):
    """Each engine's milliseconds a run."""
    times = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.2)  # the last engine's threads go on spinning for a while
            engine()
            times[name].append(statistics.median(seconds(engine) for _ in range(runs)))
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def first_run(path):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--first", path]
        return float(subprocess.check_output(command, env=os.environ | {"NPULAB_CACHE": cache}))


def report(path):
    import onnxruntime
    from onnx.reference import ReferenceEvaluator

    cold, graph = first_run(path), npulab.load(path)
    inputs, session, reference = feeds(graph), onnxruntime.InferenceSession(path), ReferenceEvaluator(path)
    for mode in ("jit", "step"):
        for got, want in zip(npulab.run(graph, inputs, mode).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-3)
    fast = {"jit": lambda: npulab.run(graph, inputs, "jit"), "onnxruntime": lambda: session.run(None, inputs)}
    slow = {
        "step": lambda: npulab.run(graph, inputs),
        "wide": lambda: npulab.run(graph, inputs, wide=True),
        "onnx.reference": lambda: reference.run(None, inputs),
    }
    ms = race(fast, rounds=5, runs=7) | race(slow, rounds=3, runs=3)
    print(Path(path).stem)
    for ours, peer in ("jit", "onnxruntime"), ("step", "onnx.reference"):
        print(f"  {ours:5}{ms[ours]:7.1f} ms   {peer:15}{ms[peer]:7.1f} ms   ratio {ms[ours] / ms[peer]:.2f}")
    print(f"  wide {ms['wide']:7.1f} ms   first step run {cold:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--first", action="store_true", help="print only the seconds of the first run in step mode")
    arguments = parser.parse_args()
    for path in arguments.models:
        if arguments.first:
            graph = npulab.load(path)
            inputs = feeds(graph)
            print(seconds(lambda: npulab.run(graph, inputs)))  # noqa: B023
        else:
            report(path)


if __name__ == "__main__":
    main()
