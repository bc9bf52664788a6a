import numpy as np
import onnxruntime
import pytest

import npulab
from npulab.demos import DEMOS, demo
from npulab.files import save


@pytest.mark.parametrize("name", DEMOS)
def test_a_demo_agrees_with_onnxruntime_and_gives_the_passes_work(name, tmp_path):
    graph = demo(name)
    (x,) = graph.inputs
    feeds = {x.name: np.random.default_rng(0).normal(size=(3, *x.shape[1:])).astype("float32")}
    save(graph, tmp_path / "demo.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "demo.onnx").run(None, feeds)
    np.testing.assert_allclose(*npulab.run(graph, feeds).values(), expected, 1e-4, 1e-5)
    assert graph.outputs[0].shape[0] == "batch" and graph.digest == demo(name).digest
    assert len(npulab.optimize(graph, check=False).graph.nodes) < 0.7 * len(graph.nodes)


def test_an_unknown_demo_lists_the_others():
    with pytest.raises(npulab.InputError, match="demo:cnn, demo:mlp, demo:transformer"):
        demo("bert")
