"""Real models, with tensors from onnxruntime."""

from functools import cache

import onnx
import pytest
import real_models
from dumps import from_onnxruntime, narrowed, thinned, with_scaled_constant

import npulab

pytestmark = pytest.mark.models
GELU = "/encoder/layer.3/intermediate/intermediate_act_fn/Div"
FEEDS = real_models.feeds("minilm", batch=2)


@cache
def minilm():
    model = onnx.load(real_models.path("minilm"))
    return model, npulab.load(model)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_right_dump_of_minilm_is_equivalent(dtype):
    model, graph = minilm()
    verdict = npulab.check_dump(graph, narrowed(from_onnxruntime(model, FEEDS), dtype))
    assert verdict and len(verdict.layers) > 400 and {row.verdict for row in verdict.layers} == {"ok"}


@pytest.mark.parametrize(("factor", "dtype"), [(1.001, "float32"), (1.1, "float16")])
def test_a_wrong_gelu_constant_is_located_though_every_cosine_is_over_099(factor, dtype):
    model, graph = minilm()
    tensors = from_onnxruntime(with_scaled_constant(model, GELU, factor), FEEDS)
    verdict = npulab.check_dump(graph, narrowed(tensors, dtype))
    assert verdict.location.node == GELU and [row.node for row in verdict.layers if row.verdict != "ok"] == [GELU]
    assert min(row.cosine for row in verdict.layers) > 0.99


@pytest.mark.parametrize("start", range(9))
def test_it_is_located_in_its_layer_from_every_ninth_tensor(start):
    model, graph = minilm()
    tensors = from_onnxruntime(with_scaled_constant(model, GELU, 1.001), FEEDS)
    verdict = npulab.check_dump(graph, thinned(tensors, FEEDS, 9, start))
    assert "/layer.3/" in verdict.location.node and GELU in verdict.suspects
    assert [row.verdict for row in verdict.layers].count("different") == 1
    assert min(row.cosine for row in verdict.layers) > 0.99


def test_a_tiles_tail_is_found_in_a_fused_float16_dump_of_resnet():
    model, feeds = onnx.load(real_models.path("resnet50_ts_bn")), real_models.feeds("resnet50_ts_bn")
    graph, tensors = npulab.load(model), narrowed(from_onnxruntime(model, feeds))
    relus = [node.output.name for node in graph.nodes if node.op == "Relu"]
    dump = feeds | {name: tensors[name] for name in relus}
    assert npulab.check_dump(graph, dump)
    dump[relus[-1]][..., -1, 4:] = 0
    verdict = npulab.check_dump(graph, dump)
    assert verdict.location.value == relus[-1] and "6:7, 4:7]" in verdict.reason
