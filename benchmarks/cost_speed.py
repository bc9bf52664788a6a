"""The time of a cost query beside zigzag-dse's: python benchmarks/cost_speed.py [MODEL.onnx ...] [--resnet18]

Times are CPU times, and each query is new: the caches are emptied first. zigzag searches its own Ascend-like
accelerator, so the two answer like questions, not the same one. Needs zigzag-dse, whose ResNet-18 takes minutes.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

import npulab
from npulab.hw_model import Table, estimate, estimate_op, load_chip
from npulab.hw_model.memo import forget


def seconds(query, *arguments, **options):
    forget()
    start = time.process_time()
    query(*arguments, **options)
    return time.process_time() - start


def whole_model(graph):
    shapes = {
        value.name: [size if isinstance(size, int) else 128 if axis else 1 for axis, size in enumerate(value.shape)]
        for value in graph.inputs
    }
    return estimate(graph, shapes=shapes).peak_bytes


def gemm(size):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (size, size)) for name in "xy")
    weight = numpy_helper.from_array(np.zeros((size, size), np.float32), "w")
    graph = helper.make_graph([helper.make_node("Gemm", ["x", "w"], ["y"], "gemm")], "gemm", [x], [y], [weight])
    return shape_inference.infer_shapes(helper.make_model(graph))


def zigzag(workload):
    import zigzag.api

    logging.disable(logging.WARNING)
    inputs = Path(zigzag.api.__file__).parent / "inputs"
    chip, mapping = (str(inputs / folder / "ascend_like.yaml") for folder in ("hardware", "mapping"))
    if isinstance(workload, str):
        workload = str(inputs / "workload" / workload)
    with tempfile.TemporaryDirectory() as scratch:
        search = zigzag.api.get_hardware_performance_zigzag
        return seconds(search, workload, chip, mapping, dump_folder=scratch, loma_show_progress_bar=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--resnet18", action="store_true", help="also time zigzag on its ResNet-18")
    arguments = parser.parse_args()
    load_chip("910b2")
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(64), np.log(16384), (200, 3))).astype(int).tolist()
    times = sorted(seconds(estimate_op, "MatMul", (m, k), (k, n)) for m, n, k in sizes)
    cube = statistics.median(seconds(estimate_op, "MatMul", (512, 512), (512, 512)) for _ in range(9))
    rows = {
        "512-cubed matmul": cube,
        "random matmuls, median": times[100],
        "random matmuls, 90th percentile": times[180],
    }
    rows |= {Path(path).stem: seconds(whole_model, npulab.load(path)) for path in arguments.models}
    assert "jax" not in sys.modules
    peer = zigzag(gemm(512))
    rows |= {"zigzag, 512-cubed matmul": peer} | (
        {"zigzag, ResNet-18": zigzag("resnet18.onnx")} if arguments.resnet18 else {}
    )
    print(Table({"query": name, "ms": 1e3 * time} for name, time in rows.items()))
    print(f"zigzag takes {peer / cube:,.0f} times as long on the 512-cubed matmul")


if __name__ == "__main__":
    main()
