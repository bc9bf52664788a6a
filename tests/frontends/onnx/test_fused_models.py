"""What onnxruntime's own tools make of MiniLM."""

import numpy as np
import onnx
import onnxruntime
import pytest
import real_models
from onnx_oracle import assert_agree, session

import npulab
from npulab.frontends.onnx import to_onnx

pytestmark = pytest.mark.models

FEEDS = real_models.feeds("minilm", batch=2)


def extended(name, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "extended.onnx")
    onnxruntime.InferenceSession(str(real_models.path(name)), options, providers=["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def by_the_transformers_tool(raw_mask=False, half=False):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    if raw_mask:
        options.use_raw_attention_mask()
    # Level 0 leaves out onnxruntime's own optimizer, for which the tool imports PyTorch.
    fused = optimizer.optimize_model(str(real_models.path("minilm")), "bert", 12, 384, options, opt_level=0)
    if half:
        fused.convert_float_to_float16(keep_io_types=True)
    return fused.model


@pytest.fixture(scope="module")
def fused():
    return by_the_transformers_tool()


def contrib_ops(graph):
    return {node.op.rpartition(".")[2] for node in graph.nodes if node.decomposition}


def test_the_extended_level_is_equivalent(tmp_path):
    graph = npulab.load(model := extended("minilm", tmp_path))
    assert contrib_ops(graph) == {"LayerNormalization", "FusedMatMul", "BiasGelu"}
    assert_agree(npulab.run(graph, FEEDS).values(), session(model).run(None, FEEDS))
    assert npulab.check(npulab.load(real_models.path("minilm")), graph).status == "equivalent"


def test_so_is_that_of_the_quantized_model(tmp_path):
    """One step that rounds the other way spreads through the later layers, so each node gets onnxruntime's operands."""
    graph = npulab.load(model := extended("minilm_quantized", tmp_path))
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= contrib_ops(graph)
    assert npulab.check(npulab.load(real_models.path("minilm_quantized")), graph).status == "equivalent"
    names = [name for node in model.graph.node for name in node.output if name != "last_hidden_state"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    theirs = dict(zip(["last_hidden_state", *names], session(model).run(None, FEEDS)))
    for node in filter(lambda node: node.decomposition, graph.nodes):
        fed = {value.name: value for value in node.operands if not value.is_constant}
        alone = npulab.Graph("alone", tuple(fed.values()), (node,), node.outputs)
        assert_agree(npulab.run(alone, {name: theirs[name] for name in fed}).values(), [theirs[node.output.name]])


def test_what_the_transformers_tool_makes_runs_and_is_saved(fused):
    graph, expected = npulab.load(fused), session(fused).run(None, FEEDS)
    assert contrib_ops(graph) == {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}
    for mode in ("step", "jit"):
        assert_agree(npulab.run(graph, FEEDS, mode).values(), expected)
    assert_agree(session(to_onnx(npulab.optimize(graph).graph)).run(None, FEEDS), expected)


def test_so_does_its_float16_form():
    model = by_the_transformers_tool(half=True)
    (ours,), (theirs,) = npulab.run(npulab.load(model), FEEDS).values(), session(model).run(None, FEEDS)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-3 * np.abs(theirs).max())


def test_a_wrong_epsilon_is_located(fused):
    faulty = onnx.ModelProto.FromString(fused.SerializeToString())
    node = [node for node in faulty.graph.node if node.op_type == "SkipLayerNormalization"][6]
    next(each for each in node.attribute if each.name == "epsilon").f = 1e-3
    verdict = npulab.check(npulab.load(fused), npulab.load(faulty))
    assert (verdict.status, verdict.location.node) == ("different", node.name)


def test_the_tool_takes_every_mask_to_pad_on_the_right_and_onnxruntime_confirms_it(fused):
    verdict = npulab.check(npulab.load(original := real_models.path("minilm")), npulab.load(fused))
    assert verdict.status == "different"
    feeds = dict(verdict.counterexample)
    (before,), (after,) = (session(model).run(None, feeds) for model in (original, fused))
    assert np.abs(before - after).max() > 0.1
    padded_right = feeds | {"attention_mask": -np.sort(-feeds["attention_mask"])}
    assert_agree(session(fused).run(None, padded_right), session(original).run(None, padded_right))


def test_with_the_raw_mask_it_is_equivalent_on_masks_of_zeros_and_ones():
    ranges = {"attention_mask": (0, 1), "input_ids": (0, 30521), "token_type_ids": (0, 1)}
    original, fused = npulab.load(real_models.path("minilm")), npulab.load(by_the_transformers_tool(raw_mask=True))
    assert npulab.check(original, fused, ranges=ranges).status == "equivalent"
