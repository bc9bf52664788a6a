"""Time against the size of the job: each family of graphs at one size and at ten times that.

    python benchmarks/scaling.py [FAMILY ...]

A figure is the CPU time at the larger size over that at the smaller, so linear work gives about 10.
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.support.text import text_table

node = helper.make_node


def port(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model(nodes, inputs, outputs, **weights):
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "g", inputs, [port(name) for name in outputs], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def chain(count):
    nodes = [node(("Tanh", "Identity", "Neg")[at % 3], [f"x{at}"], [f"x{at + 1}"]) for at in range(count)]
    return model(nodes, [port("x0", (4, 16))], [f"x{count}"])


def slices_of_concat(count):
    pieces = [f"x{at}" for at in range(count)]
    slices = [node("Slice", ["all", f"k{at}", f"k{at + 1}"], [f"s{at}"]) for at in range(count)]
    nodes = [node("Concat", pieces, ["all"], axis=0), *slices, node("Sum", [s.output[0] for s in slices], ["y"])]
    return model(nodes, [port(name, (1, 16)) for name in pieces], ["y"], **{f"k{at}": [at] for at in range(count + 1)})


def wide_split(count):
    pieces = [f"p{at}" for at in range(count)]
    copies = [node("Identity", [name], [f"{name}c"]) for name in pieces]
    split = node("Split", ["x"], pieces, num_outputs=count)
    return model([split, *copies, node("Sum", [c.output[0] for c in copies], ["y"])], [port("x", (count, 4))], ["y"])


def many_symbols(count):
    nodes = [node("Tanh", [f"x{at}"], [f"y{at}"]) for at in range(count)]
    return model(nodes, [port(f"x{at}", (f"n{at}", "width")) for at in range(count)], [n.output[0] for n in nodes])


def shared_weight(count):
    nodes = [node("Transpose", ["w"], [f"t{at}"]) for at in range(count)]
    nodes += [node("MatMul", [f"x{at}", f"t{at}"], [f"x{at + 1}"]) for at in range(count)]
    return model(nodes, [port("x0", (1, 4, 16))], [f"x{count}"], w=np.eye(16, dtype="f"))


def exported_blocks(blocks):
    """Blocks as an exporter writes them, each with work for most of the passes."""
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", ("n", 8))
    for _ in range(blocks):
        centred = b.op("Sub", x, b.op("ReduceMean", x, [-1]))
        spread = b.op("Sqrt", b.op("Add", b.op("ReduceMean", b.op("Pow", centred, 2.0), [-1]), 1e-5))
        y = b.op("Mul", b.op("MatMul", b.op("Div", centred, spread), np.eye(8, dtype=np.float32)), 3.0)
        y = b.op("Mul", b.op("Mul", y, 0.5), b.op("Add", b.op("Erf", b.op("Div", y, 2**0.5)), 1.0))
        y = b.op("Reshape", y, b.op("Concat", b.op("Gather", b.op("Shape", y), [0]), [2, 4], axis=0))
        x = b.op("Add", x, b.op("Flatten", b.op("Transpose", b.op("Transpose", b.op("Identity", y)))))
    return to_onnx(b.build(x))


def nested_loops(depth):
    """Each loop's carried value grows, and the innermost reads them all."""
    nodes = [node("Concat", [f"a{at}" for at in range(depth + 1)], ["b0"], axis=0)]
    for at in range(depth):
        takes = [port(f"i{at}", (), TensorProto.INT64), port(f"c{at}", (), TensorProto.BOOL), port(f"a{at}")]
        gives = [port(f"k{at}", (), TensorProto.BOOL), port(f"b{at}")]
        body = helper.make_graph([*nodes, node("Identity", [f"c{at}"], [f"k{at}"])], "body", takes, gives)
        loop = node("Loop", ["one", "", f"a{depth}"], [f"r{at}"], body=body)
        nodes = [loop, node("Concat", [f"a{at + 1}", f"r{at}"], [f"b{at + 1}"], axis=0)]
    return model(nodes, [port(f"a{depth}", (4, 16))], [f"b{depth}"], one=np.int64(1))


def nested_branches(depth):
    nodes = [node("Relu", ["x"], ["y0"])]
    for at in range(depth):
        taken = helper.make_graph(nodes, "then", [], [port(f"y{at}")])
        other = helper.make_graph([node("Neg", ["x"], [f"z{at}"])], "else", [], [port(f"z{at}")])
        nodes = [node("If", ["c"], [f"y{at + 1}"], then_branch=taken, else_branch=other)]
    return model(nodes, [port("x", ("n", 16)), port("c", (), TensorProto.BOOL)], [f"y{depth}"])


FAMILIES = {
    **dict.fromkeys((chain, slices_of_concat, wide_split, many_symbols, shared_weight), 400),
    exported_blocks: 40,
    **dict.fromkeys((nested_loops, nested_branches), 3),
}


def seconds(source, folder):
    """The CPU time of loading, rewriting, costing and saving."""
    gc.collect()
    marks = [time.process_time()]
    graph = npulab.load(source)
    marks.append(time.process_time())
    rewritten = npulab.optimize(graph, check=False).graph
    marks.append(time.process_time())
    npulab.estimate(graph, shapes={v.name: [n if type(n) is int else 4 for n in v.shape] for v in graph.inputs})
    marks.append(time.process_time())
    npulab.save(rewritten, folder / "out.onnx")
    return np.diff([*marks, time.process_time()])


def main(names):
    rows = []
    gc.disable()  # its walks grow with all that is alive, and are not ours
    with tempfile.TemporaryDirectory() as folder:
        for family, size in FAMILIES.items():
            if not names or family.__name__ in names:
                _, small, large = (seconds(family(count), Path(folder)) for count in (2, size, 10 * size))
                cells = [f"{b / a:.0f} ({b:.2f} s)" for a, b in zip(small, large)]
                rows.append((family.__name__, f"{size} to {10 * size}", *cells))
    print(text_table(("family", "size", "load", "passes", "cost", "save"), rows, "lrrrrr"))


if __name__ == "__main__":
    main(sys.argv[1:])
