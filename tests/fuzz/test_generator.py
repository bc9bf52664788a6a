import numpy as np
import onnx
from onnx_oracle import session
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.fuzz import random_graph

GRAPHS = [random_graph(7, case) for case in range(250)]


def test_onnx_and_onnxruntime_accept_every_graph():
    lacking = 0
    for graph in GRAPHS:
        model = to_onnx(graph)
        onnx.checker.check_model(model, full_check=True)
        sizes = {"n": 3, "m": 4}
        feeds = {v.name: np.ones([sizes.get(str(size), size) for size in v.shape], v.dtype) for v in graph.inputs}
        try:
            arrays = session(model).run(None, feeds)
        except NoKernel:  # it lacks a few ops in float64
            lacking += 1
            continue
        for value, array in zip(graph.outputs, arrays, strict=True):
            assert value.type.agrees_with(npulab.TensorType(array.dtype, array.shape)), graph
    assert lacking < 8


def test_a_graph_depends_on_its_seed_and_number_alone():
    assert random_graph(7, 31).digest == GRAPHS[31].digest != random_graph(8, 31).digest
    assert len({graph.digest for graph in GRAPHS}) == len(GRAPHS)


def test_the_graphs_are_varied():
    def share(has):
        return sum(map(bool, map(has, GRAPHS))) / len(GRAPHS)

    def shares(graph, is_constant):
        return any(len(set(graph.consumers[name])) > 1 for name in graph.consumers if is_constant(name, graph))

    assert share(lambda g: g.symbols) > 0.1
    assert share(lambda g: len(g.outputs) > 1) > 0.1
    assert share(lambda g: len({v.dtype for v in g.values.values() if v.data is None}) > 1) > 0.2
    assert share(lambda g: shares(g, lambda name, g: name in g.producers)) > 0.2
    assert share(lambda g: shares(g, lambda name, g: name in g.constants)) > 0.02
    assert share(lambda g: any(n.op == "Add" and n.inputs[0].shape != n.inputs[1].shape for n in g.nodes)) > 0.2
    assert len({node.op for graph in GRAPHS for node in graph.nodes}) > 50


def test_the_graphs_set_off_the_built_in_passes():
    steps = [step for graph in GRAPHS for step in npulab.optimize(graph, check=False).steps]
    idle = {step.name for step in steps} - {step.name for step in steps if step.changed}
    assert len(idle) <= 2, idle
