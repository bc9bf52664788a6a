"""Time loading with shape inference at 10,000 and 100,000 nodes, beside onnxruntime building a session.

python benchmarks/onnx_load.py [NODES ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import npulab


def block(index):
    """Ten nodes as exporters write them: arithmetic, and a reshape to a computed symbolic shape."""
    x, y = f"x{index}", f"x{index + 1}"
    a, b, c, d, e, f, g, h, i = (f"{letter}{index}" for letter in "abcdefghi")
    return [
        helper.make_node("MatMul", [x, "weight"], [a]),
        helper.make_node("Shape", [a], [b]),
        helper.make_node("Gather", [b, "leading"], [c]),
        helper.make_node("Concat", [c, "heads"], [d], axis=0),
        helper.make_node("Reshape", [a, d], [e]),
        helper.make_node("Softmax", [e], [f]),
        helper.make_node("Transpose", [f], [g], perm=[0, 1, 3, 2]),
        helper.make_node("Reshape", [g, b], [h]),
        helper.make_node("Tanh", [h], [i]),
        helper.make_node("Add", [x, i], [y]),
    ]


def model_of(count):
    nodes = [node for index in range(count // 10) for node in block(index)]
    ends = [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", "time", 8]) for n in (0, count // 10)]
    arrays = {"weight": np.eye(8, dtype=np.float32), "leading": np.array([0, 1]), "heads": np.array([2, -1])}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def main():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    npulab.load(model_of(10))
    print("  nodes  load (CPU s)  us a node  save (CPU s)  onnxruntime (CPU s)  load / onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for count in map(int, sys.argv[1:] or (10_000, 100_000)):
            onnx.save(model_of(count), path)
            load, graph = timed(npulab.load, path)
            assert graph.outputs[0].shape == ("batch", "time", 8)
            peer, _ = timed(onnxruntime.InferenceSession, str(path), options)
            save, _ = timed(npulab.save, graph, path)
            print(
                f"{count:7}  {load:12.2f}  {load / count * 1e6:9.0f}  {save:12.2f}  {peer:19.2f}  {load / peer:18.2f}"
            )


if __name__ == "__main__":
    main()
