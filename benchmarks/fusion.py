"""What fusion saves by the cost model, and how its own time grows with the graph.

    python benchmarks/fusion.py [MODEL.onnx ...]

Text models are taken at 1x128, and images at 1x3x224x224.
"""

import sys
import time
from pathlib import Path

import numpy as np

import npulab
from npulab.hw_model import estimate
from npulab.passes import Context
from npulab.passes.kernel import FuseKernels

_DEFAULT_SHAPES = {2: (1, 128), 3: (1, 80, 3000), 4: (1, 3, 224, 224)}


def layers(count):
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", (64, 64))
    weight, bias = b.constant(np.eye(64), "float32"), b.constant(np.ones(64), "float32")
    for _ in range(count):
        hidden = b.op("Gelu", b.op("Add", b.op("MatMul", x, weight), bias))
        x = b.op("LayerNormalization", b.op("Add", hidden, x), bias, bias)
    return b.build(x)


def timed_fusion(graph):
    start = time.process_time()
    return FuseKernels().run(graph, Context()), time.process_time() - start


def main(paths):
    timed_fusion(layers(1))
    smallest = None
    for count in (50, 200, 800):
        graph = layers(count)
        each = timed_fusion(graph)[1] / len(graph.nodes)
        smallest = smallest or each
        print(f"{len(graph.nodes):>5} nodes: {each * 1e6:.0f} us a node, {each / smallest:.2f} times the smallest's")
    for path in paths:
        graph = npulab.load(path)
        shapes = {value.name: _DEFAULT_SHAPES[value.rank] for value in graph.inputs}
        graph = npulab.optimize(graph, check=False, to="device", shapes=shapes).graph
        fused, seconds = timed_fusion(graph)
        before, after = estimate(graph), estimate(fused)
        print(
            f"{Path(path).stem}: {len(before.kernels)} -> {len(after.kernels)} launches, "
            f"{before.latency_us:.0f} -> {after.latency_us:.0f} us, fused in {seconds:.2f} s"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
