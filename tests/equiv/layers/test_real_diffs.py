"""Real models against what onnxruntime's tools make of them."""

from functools import cache

import numpy as np
import onnx
import pytest
import real_models
from dumps import doubled_scales
from onnx_oracle import session
from onnxruntime.transformers.float16 import convert_float_to_float16

import npulab

pytestmark = pytest.mark.models
FEEDS = real_models.feeds("minilm", batch=2)


@cache
def minilms():
    models = [onnx.load(real_models.path(name)) for name in ("minilm", "minilm_quantized")]
    return *models, npulab.load(models[0])


def test_the_error_of_int8_minilm_is_onnxruntimes():
    model, quantized, graph = minilms()
    expected, found = (session(each).run(None, FEEDS)[0] for each in (model, quantized))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert npulab.diff(graph, npulab.load(quantized), FEEDS).error == pytest.approx(error, rel=0.3)


@pytest.mark.parametrize("number", [1, 20, 38])
def test_a_doubled_scale_is_blamed_on_its_layer(number):
    _, quantized, graph = minilms()
    module, make = list(doubled_scales(quantized))[number]
    location = npulab.diff(graph, npulab.load(make()), FEEDS).location
    assert {name.rpartition("/")[0] for name in (location.node, location.before_node)} == {module}


def test_float16_t5_overflows_first_in_a_norm():
    model = onnx.load(real_models.path("flan_t5_small_ts"))
    graph = npulab.load(model)
    half = npulab.load(convert_float_to_float16(model, op_block_list=[]))
    found = npulab.diff(graph, half, real_models.feeds("flan_t5_small_ts", batch=2))
    assert found.error > 0.9 and found.location.node.endswith("layer_norm/Pow") and found.blamed.overflow
    assert all(row.added < 0.01 for row in found.layers if row.added is not None and not row.overflow)
