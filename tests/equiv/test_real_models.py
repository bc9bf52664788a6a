import numpy as np
import onnx
import pytest
import real_models
from onnx import numpy_helper
from replay import replays

import npulab

pytestmark = pytest.mark.models
LAYER = "/encoder/layer.3/"


def damaged(name):
    model = onnx.load(real_models.path("minilm"))
    node = next(node for node in model.graph.node if node.name == LAYER + name)
    if node.op_type == "Constant":
        tensor = node.attribute[0].t
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.001)))
        return model
    for reader in model.graph.node:
        reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
    model.graph.node.remove(node)
    return model


@pytest.mark.parametrize(
    "name", ["attention/self/Add", "attention/self/Div", "output/Add", "intermediate/intermediate_act_fn/Constant"]
)
def test_a_fault_in_one_layer_of_minilm_is_found_there(name):
    before, after = onnx.load(real_models.path("minilm")), damaged(name)
    verdict = npulab.check(npulab.load(before), npulab.load(after))
    assert verdict.status == "different"
    assert str(verdict.location).startswith(LAYER)
    assert replays(before, after, verdict.counterexample)
