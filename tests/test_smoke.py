import numpy as np
import pytest

import npulab


@pytest.mark.parametrize("mode", ["step", "jit"])
def test_a_built_graph_runs_before_and_after_its_passes(mode):
    b = npulab.GraphBuilder("demo")
    x = b.input("x", "float32", (3, "n"))
    y = b.op("BroadcastTo", x, b.constant(np.array([-1, 2, 3, -1], np.int32)))
    assert y.shape == (1, 2, 3, "n")
    z = b.op("Softmax", b.op("Mul", y, b.op("Add", 1.0, 2.0)))
    graph = b.build(flat=b.op("Reshape", z, [6, -1]))
    result = npulab.optimize(graph)
    assert len(result.graph.nodes) == 4
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    expected = np.exp(3.0 * array) / np.exp(3.0 * array).sum(-1, keepdims=True)
    for each in (graph, result.graph):
        np.testing.assert_allclose(npulab.run(each, {"x": array}, mode)["flat"], np.tile(expected, (2, 1)), 1e-5)
