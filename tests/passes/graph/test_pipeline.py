"""The graph-level pipeline as a whole, against onnxruntime."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import real_models
from rewriting import aimed_inputs, assert_same_results

import npulab
from npulab.frontends.onnx import to_onnx

PAIRS = sorted(path.parent for path in (Path(__file__).parents[2] / "pairs").glob("*/case.json"))
# The fewest nodes that onnxslim, onnxsim or onnxscript leaves, and the most that we may.
NODES = {
    "minilm": (454, 200),
    "resnet50_ts_bn": (122, 122),
    "distilgpt2_ts": (548, 210),
    "dinov2_small_ts": (493, 370),
    "smollm2_135m_ts": (2537, 1500),
}


@pytest.mark.parametrize("folder", PAIRS, ids=lambda folder: folder.name)
def test_no_pass_makes_the_mistake_that_a_pair_describes(folder):
    model = onnx.parser.parse_model((folder / "before.onnxtxt").read_text())
    graph = npulab.load(model)
    after = npulab.optimize(graph, check=False).graph
    inputs = list(aimed_inputs(graph, sizes=(0, 1, 2, 5), scales=(1, 30)))
    if (witness := folder / "witness.npz").exists():
        inputs.append(dict(np.load(witness)))
    assert_same_results(model, after, inputs, tolerance=3e-6)


@pytest.mark.models
@pytest.mark.parametrize("name", NODES)
def test_real_models_shrink_and_keep_their_results(name):
    model = onnx.load(real_models.path(name))
    result = npulab.optimize(npulab.load(model), shapes=real_models.shapes(name), opset=23)
    assert not [step.name for step in result.steps if step.rolled_back]
    exported = to_onnx(result.graph)
    assert not exported.functions and {node.domain for node in exported.graph.node} == {""}
    assert len(exported.graph.node) <= min(NODES[name]), Counter(node.op_type for node in exported.graph.node)
    del exported
    inputs = [real_models.feeds(name, 1, 9), real_models.feeds(name, 2, 16)]
    assert_same_results(model, result.graph, inputs, tolerance=1e-4)
