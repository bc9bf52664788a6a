"""Where the time of `npulab opt` goes: python benchmarks/optimizer_phases.py FOLDER [CASE ...]

The cases are those of optimizer_speed.py. Each runs twice in a new process, and the second run, whose compile cache is
warm, is reported. `one_run_s` is a part of `checks_s`: running the model at the given shape, as every check must.
"""

import contextlib
import gc
import json
import subprocess
import sys
import tempfile
import time


def phases(model, shape, level):
    gc.set_threshold(50_000)  # as the command does
    seconds = {}

    @contextlib.contextmanager
    def phase(name):
        start = time.perf_counter()
        yield
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - start

    def timed(owner, method, name):
        inner = getattr(owner, method)

        def outer(*arguments, **options):
            with phase(name):
                return inner(*arguments, **options)

        setattr(owner, method, outer)

    with phase("imports_s"):
        from npulab import load, optimize, save
        from npulab.equiv.checker import Checker
        from npulab.equiv.decide import comparison
    timed(Checker, "check", "checks_s")
    timed(Checker, "compare_ends", "checks_s")
    timed(comparison, "_without_a_trial", "one_run_s")
    with phase("load_s"):
        graph = load(model)
    with phase("passes_s"):
        result = optimize(graph, to=level, shapes={graph.inputs[0].name: tuple(map(int, shape.split("x")))})
    seconds["passes_s"] -= seconds["checks_s"]
    with phase("estimates_s"):
        str(result)
    with tempfile.TemporaryDirectory() as folder, phase("save_s"):
        save(result.graph, f"{folder}/out.{'onnx' if level == 'graph' else 'npug'}")
    return seconds


def main(folder, *names):
    from optimizer_speed import CASES

    from npulab.hw_model import Table

    rows = Table()
    for name in names or CASES:
        model, shape, options = CASES[name]
        model = model if model.startswith("demo:") else f"{folder}/{model}"
        command = [sys.executable, __file__, "--work", model, shape, options[-1] if options else "graph"]
        runs = [subprocess.run(command, check=True, stdout=subprocess.PIPE) for _ in range(2)]
        rows.append({"case": name} | json.loads(runs[-1].stdout))
    print(rows)


if __name__ == "__main__":
    print(json.dumps(phases(*sys.argv[2:]))) if sys.argv[1] == "--work" else main(*sys.argv[1:])
