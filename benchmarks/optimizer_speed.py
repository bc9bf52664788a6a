"""Times `npulab opt`, with every pass checked: python benchmarks/optimizer_speed.py FOLDER [CASE ...]

FOLDER is what export_models.py filled. The peers are onnxslim, and then one Polygraphy comparison of all the layers
that the two models share. A built-in model is timed against itself without checks. Each command is a fresh process. It
runs with an empty compile cache, and then with the one that this left.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import npulab
from npulab.hw_model import Table

PROGRAMS = Path(sys.executable).parent
# The model, the shape of its first input, and further options.
CASES = {
    "demo": ("demo:transformer", "1x32x64", []),
    "minilm": ("minilm.onnx", "1x128", []),
    "resnet": ("resnet50_ts_bn.onnx", "1x3x224x224", []),
    "tiles": ("minilm.onnx", "2x37", ["--to", "tile"]),
}
POLYGRAPHY = """
import sys
from polygraphy import constants
from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator, DataLoader

inputs = TensorMetadata()
for name in sys.argv[4:]:
    inputs.add(name, dtype=None, shape=tuple(map(int, sys.argv[3].split("x"))))
runners = [
    OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(ModifyOutputs(OnnxFromPath(path), outputs=constants.MARK_ALL))), path)
    for path in sys.argv[1:3]
]
Comparator.compare_accuracy(Comparator.run(runners, data_loader=DataLoader(input_metadata=inputs)))
"""


def timed(*commands, cache=""):
    """Seconds on the clock, and of CPU time."""
    start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for command in commands:
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"NPULAB_CACHE": cache})
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def one_round(model, shape, options):
    inputs = [value.name for value in npulab.load(model, weights=False).inputs]
    with tempfile.TemporaryDirectory() as folder:
        cache, out = f"{folder}/cache", f"{folder}/out.{'npug' if options else 'onnx'}"
        ours = [PROGRAMS / "npulab", "opt", model, "--shape", f"{inputs[0]}={shape}", *options]
        if model.startswith("demo:"):
            peers = [[*ours, "--no-check"]]
        else:
            ours, slim = [*ours, "-o", out], f"{folder}/slim.onnx"
            peers = (
                [PROGRAMS / "onnxslim", model, slim],
                [sys.executable, "-c", POLYGRAPHY, model, slim, shape, *inputs],
            )
        cold, warm, unchecked = (timed(each, cache=cache) for each in (ours, ours, [*ours, "--no-check"]))
        return cold, warm, unchecked, timed(*peers, cache=cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = Table()
    for case in args.cases:
        model, shape, options = CASES[case]
        model = model if model.startswith("demo:") else str(args.folder / model)
        medians = np.median([one_round(model, shape, options) for _ in range(args.rounds)], axis=0)
        for clock, (cold, warm, unchecked, peers) in zip(("wall", "cpu"), medians.T):
            row = {"case": case, "clock": clock, "warm_s": warm, "cold_s": cold, "unchecked_s": unchecked}
            rows.append(row | {"peers_s": peers, "warm_ratio": warm / peers, "cold_ratio": cold / peers})
    print(rows)


if __name__ == "__main__":
    main()
