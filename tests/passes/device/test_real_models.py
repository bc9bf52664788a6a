import onnxruntime
import pytest
import real_models

import npulab
from npulab.files import load

pytestmark = pytest.mark.models


@pytest.mark.parametrize(
    "name, format", [("minilm", "FRACTAL_NZ"), ("resnet50_ts_bn", "NC1HWC0"), ("dinov2_small_ts", "FRACTAL_NZ")]
)
def test_the_device_graph_agrees_with_onnxruntime_in_memory_mode(name, format):
    path, feeds = real_models.path(name), real_models.feeds(name, sequence=128)
    result = npulab.optimize(load(path), to="device", shapes=real_models.shapes(name, sequence=128))
    assert not any(step.rolled_back for step in result.steps)
    assert any(value.type.format == format for value in result.graph.values.values())
    found = npulab.run(result.graph, feeds, "memory")
    for array, wanted in zip(found.values(), onnxruntime.InferenceSession(path).run(None, feeds), strict=True):
        assert abs(array - wanted).max() <= 1e-4 * abs(wanted).max()
