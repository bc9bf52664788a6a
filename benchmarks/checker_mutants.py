"""The share of deliberate faults that the checker catches: python benchmarks/checker_mutants.py [MODEL ...]

Without models it mutates the built-in demos and the originals of the test pairs. onnxruntime, with its optimizer
off, says which mutants are faults: those that it shows to differ on the checker's counterexample or on one of 40
inputs of its own. Those that lose too little accuracy to be different, and get a warning, are counted apart.
"""

import argparse
import collections
import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import npulab
from npulab.fuzz.mutants import KINDS, mutants
from npulab.ir import input_shapes

PAIRS = Path(__file__).parent.parent / "tests" / "pairs"
onnxruntime.set_default_logger_severity(4)


def session(graph):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        npulab.save(graph, path := Path(folder) / "model.onnx")
        return onnxruntime.InferenceSession(path, options)


def shows_difference(original, mutant, feeds):
    try:
        expected = original.run(None, dict(feeds))
    except Exception:
        return False
    try:
        actual = mutant.run(None, dict(feeds))
    except Exception:
        return True
    return not all(map(agree, expected, actual))


def agree(a, b):
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    unit = 16 * np.finfo(a.dtype).eps * np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a.astype(float), b.astype(float), rtol=0, atol=unit, equal_nan=True)


def random_inputs(graph, count):
    rng = np.random.default_rng(0)
    for scale, size in itertools.islice(itertools.cycle(itertools.product((1, 30, 0.02, 3000), (2, 1, 5))), count):
        shapes = input_shapes(graph, None, default=size)
        yield {
            value.name: np.asarray(
                rng.standard_normal(shapes[value.name]) * scale
                if value.dtype.kind == "f" or scale != 1
                else rng.integers(0, 2, shapes[value.name])
            ).astype(value.dtype)
            for value in graph.inputs
        }


def outcome(graph, original, mutant, tries):
    try:
        changed = session(mutant.graph)
    except Exception:
        return "not valid ONNX"
    verdict = npulab.check(graph, mutant.graph)
    if verdict.status == "different":
        return "caught" if shows_difference(original, changed, verdict.counterexample) else "caught, does not replay"
    if verdict.accuracy_loss >= 100:
        return "warned"
    is_fault = any(shows_difference(original, changed, feeds) for feeds in random_inputs(graph, tries))
    return "inconclusive" if verdict.status == "inconclusive" else "MISSED" if is_fault else "no fault seen"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--count", type=int, default=6, help="mutants a model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    models = arguments.models or ["demo:mlp", "demo:cnn", "demo:transformer", *sorted(PAIRS.glob("*/before.onnxtxt"))]
    counts = collections.defaultdict(collections.Counter)
    for model in models:
        graph = npulab.load(model)
        original = session(graph)
        for mutant in itertools.islice(mutants(graph, arguments.seed), arguments.count):
            result = outcome(graph, original, mutant, 40 if len(graph.nodes) < 100 else 4)
            counts[mutant.kind][result] += 1
            if result in ("MISSED", "inconclusive", "caught, does not replay"):
                print(f"{result}: {mutant.kind} at {mutant.node} in {model}")
    for kind in KINDS:
        print(f"{kind:14}", ", ".join(f"{count} {result}" for result, count in counts[kind].most_common()))
    total = sum(counts.values(), collections.Counter())
    faults = total.total() - total["no fault seen"] - total["not valid ONNX"]
    print(f"{total['caught']} caught and {total['warned']} warned of, out of {faults} faults")


if __name__ == "__main__":
    main()
