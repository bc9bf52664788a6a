"""Run ONNX's own node tests: python benchmarks/onnx_nodes.py [PATTERN] [--mode step|jit|wide]

Exits 1 if a test gives a wrong answer, or fails with anything but UnsupportedError. Left out: tests whose expected
output is a random draw, and expanded LogSoftmax tests that ONNX's own reference evaluator fails.
"""

import argparse
import collections
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import npulab
from npulab.interp import run_steps

LEFT_OUT = re.compile("bernoulli|random|training_dropout|multinomial|small_log_probability.*expanded")


def as_array(value):
    return np.asarray(onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)


def agrees(actual, expected, case):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(expected.dtype.name, 0))
    return np.allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol, equal_nan=True)


def results(graph, feed, mode):
    if mode != "wide":
        return list(npulab.run(graph, feed, mode=mode).values())
    wide = run_steps(graph, feed, wide=True)
    return [wide[value.name].astype(value.dtype) for value in graph.outputs]


def outcome(case, mode):
    """How the test went, and why."""
    try:
        graph = npulab.load(case.model)
        for inputs, outputs in case.data_sets:
            feed = {info.name: as_array(value) for info, value in zip(case.model.graph.input, inputs)}
            for info, actual, expected in zip(case.model.graph.output, results(graph, feed, mode), outputs):
                if not agrees(actual, as_array(expected), case):
                    return "wrong", info.name
    except npulab.UnsupportedError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names match")
    parser.add_argument("--mode", choices=["step", "jit", "wide"], default="step")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts, refusals = collections.Counter(), collections.Counter()
    for case in collect_testcases(None):
        if re.search(options.pattern, case.name) and not LEFT_OUT.search(case.name):
            result, reason = outcome(case, options.mode)
            counts[result] += 1
            if result == "refused":
                refusals[reason] += 1
            elif result != "passed":
                print(f"{result}: {case.name}: {reason}", flush=True)
    for reason, count in refusals.most_common():
        print(f"{count:4} {reason}")
    tally = ", ".join(f"{counts[result]} {result}" for result in ("passed", "refused", "wrong", "crashed"))
    print(f"onnx {onnx.__version__}, {options.mode} mode: {tally}")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
