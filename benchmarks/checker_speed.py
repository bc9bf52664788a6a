"""The checker's verdicts, time and memory beside Polygraphy's: python benchmarks/checker_speed.py [MODELS_FOLDER]

Each tool runs in a process of its own with its default settings, and its imports are not timed. The folder is the
one that export_models.py filled; each model in it is compared with what onnxslim makes of it.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS = sorted((Path(__file__).parent.parent / "tests" / "pairs").glob("*/case.json"))
MODELS = ("minilm", "resnet50_ts_bn", "minilm_quantized")


def npulab_checker():
    import npulab
    from npulab import check, load

    def compare(before, after, special_values=False, all_layers=False):
        return check(load(before), load(after), special_values=special_values).status

    npulab.run(npulab.GraphBuilder().build())  # starts JAX
    return compare


def polygraphy_checker():
    import onnx
    import onnxruntime
    from polygraphy import constants
    from polygraphy.backend.onnx import modify_outputs
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    onnxruntime.set_default_logger_severity(4)

    def runner(path, name, all_layers):
        model = onnx.load(path)
        model = modify_outputs(model, outputs=constants.MARK_ALL) if all_layers else model
        return OnnxrtRunner(SessionFromOnnx(model.SerializeToString()), name=name)

    def compare(before, after, special_values=False, all_layers=False):
        results = Comparator.run([runner(before, "before", all_layers), runner(after, "after", all_layers)])
        return "equivalent" if Comparator.compare_accuracy(results) else "different"

    return compare


def work(tool, jobs):
    compare = {"npulab": npulab_checker, "polygraphy": polygraphy_checker}[tool]()
    results = []
    for job in jobs:
        start = time.perf_counter()
        try:
            status = compare(**job)
        except Exception as error:
            status = type(error).__name__
        results.append((status, time.perf_counter() - start))
    print(json.dumps({"results": results, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))


def measure(tool, jobs, cache):
    command = [sys.executable, "-W", "ignore", __file__, "--work", tool, json.dumps(jobs, default=str)]
    output = subprocess.run(command, env=os.environ | {"NPULAB_CACHE": str(cache)}, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def pairs(scratch):
    cases = [json.loads(path.read_text()) for path in PAIRS]
    jobs = [
        {
            "before": path.with_name("before.onnxtxt"),
            "after": path.with_name("after.onnxtxt"),
            "special_values": case["needs"] == "special-values",
        }
        for path, case in zip(PAIRS, cases)
    ]
    cold = [measure("npulab", [job], scratch / f"cold{n}")["results"][0][1] for n, job in enumerate(jobs[::6])]
    print(f"npulab, every sixth pair in a new process with an empty cache: median {statistics.median(cold):.2f} s")
    for label, tool in (
        ("npulab, filling the cache", "npulab"),
        ("npulab, warm", "npulab"),
        ("Polygraphy", "polygraphy"),
    ):
        results = measure(tool, jobs, scratch / "cache")["results"]
        right = [case["expect"] for case, (status, _) in zip(cases, results) if status == case["expect"]]
        median = statistics.median(seconds for _, seconds in results)
        print(f"{label}: {right.count('different')} faults caught, {right.count('equivalent')} passed, {median:.2f} s")


def recurrent(scratch):
    """Five nodes round an LSTM with symbolic batch and length, whose two biases the rewrite adds up."""
    import numpy as np

    import npulab

    rng = np.random.default_rng(0)
    w, r, bias, head = (rng.normal(0, 0.3, shape).astype("f") for shape in ((1, 64, 8), (1, 64, 16), (2, 64), (16, 4)))
    paths = [scratch / "before.onnx", scratch / "after.onnx"]
    for path, biases in zip(paths, (bias, np.stack([bias.sum(0), 0 * bias[0]]))):
        b = npulab.GraphBuilder()
        x = b.op("Transpose", b.input("x", "float32", ("batch", "steps", 8)), perm=[1, 0, 2])
        states = b.add("LSTM", [x, w, r, biases.reshape(1, -1)], {"hidden_size": 16}).outputs[0]
        npulab.save(b.build(y=b.op("Sigmoid", b.op("MatMul", b.op("Squeeze", states, [1]), head))), path)
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ((status, _),) = measure("npulab", [{"before": paths[0], "after": paths[1]}], scratch / "lstm")["results"]
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
    print(f"npulab, an LSTM in a new process with an empty cache: {status}, {seconds:.1f} s of CPU with imports")


def models(folder, scratch):
    for name in MODELS:
        before, after = folder / f"{name}.onnx", scratch / f"{name}.onnx"
        subprocess.run([sys.executable, "-m", "onnxslim", before, after], check=True, capture_output=True)
        job = {"before": before, "after": after, "all_layers": True}
        times = {}
        for label, tool in (("cold", "npulab"), ("warm", "npulab"), ("all layers", "polygraphy")):
            measured = measure(tool, [job], scratch / name)
            ((status, times[label]),) = measured["results"]
            print(f"{name}, {tool} {label}: {status}, {times[label]:.1f} s, {measured['peak'] / 1e9:.2f} GB")
        print(f"{name}: npulab warm takes {times['warm'] / times['all layers']:.2f} of Polygraphy's time")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], json.loads(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if sys.argv[1:]:
                models(Path(sys.argv[1]), Path(scratch))
            else:
                pairs(Path(scratch))
                recurrent(Path(scratch))
