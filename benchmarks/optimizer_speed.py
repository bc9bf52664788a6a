"""Times `npulab opt`, with every pass checked, beside its peers: python benchmarks/optimizer_speed.py minilm.onnx

The peers are onnxslim, and then one Polygraphy comparison of all the layers that the two models share. Each command is
a fresh process, and a first round warms the caches.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import npulab

SHAPE = (1, 128)
POLYGRAPHY = f"""
import sys
from polygraphy import constants
from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator, DataLoader

inputs = TensorMetadata()
for name in sys.argv[3:]:
    inputs.add(name, dtype=None, shape={SHAPE})
runners = [
    OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(ModifyOutputs(OnnxFromPath(path), outputs=constants.MARK_ALL))), path)
    for path in sys.argv[1:3]
]
Comparator.compare_accuracy(Comparator.run(runners, data_loader=DataLoader(input_metadata=inputs)))
"""


def timed(*commands):
    """Seconds on the clock, and of CPU time."""
    start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def against_peers(model, rounds):
    programs, inputs = Path(sys.executable).parent, [value.name for value in npulab.load(model).inputs]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.onnx")
        ours = [programs / "npulab", "opt", model, "-o", out, "--shape", f"{inputs[0]}={SHAPE[0]}x{SHAPE[1]}"]
        peers = [programs / "onnxslim", model, out], [sys.executable, "-c", POLYGRAPHY, model, out, *inputs]
        times = [(*timed(ours), *timed(*peers)) for _ in range(rounds + 1)][1:]
    wall, cpu, peers_wall, peers_cpu = map(statistics.median, zip(*times))
    print(f"npulab opt             {wall:6.1f} s  {cpu:6.1f} s of CPU")
    print(f"onnxslim + Polygraphy  {peers_wall:6.1f} s  {peers_cpu:6.1f} s of CPU")
    print(f"ratio                  {wall / peers_wall:6.2f}    {cpu / peers_cpu:6.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a text model, such as MiniLM")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    against_peers(args.model, args.rounds)
