import json

import numpy as np
import onnxruntime
import pytest
from language_models import CONFIGS, IDS, QWEN3_8B, decoded, error, logits_of, random_weights, saved
from safetensors.numpy import save_file

import npulab
from npulab.frontends.onnx import to_onnx


def in_onnxruntime(graph, feeds):
    session = onnxruntime.InferenceSession(to_onnx(graph).SerializeToString())
    return dict(zip((value.name for value in graph.outputs), session.run(None, feeds)))


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_logits_are_numpys_with_and_without_the_cache(kind, tmp_path):
    path, expected = saved(tmp_path, kind), logits_of(kind)
    graph = npulab.from_config(path)
    assert [str(size) for size in graph.outputs[0].shape] == ["batch_size", "sequence_length", "50"]
    for run in npulab.run, in_onnxruntime:
        assert error(run(graph, {"input_ids": IDS})["logits"], expected) < 1e-5
    assert error(decoded(in_onnxruntime, npulab.from_config(path, cache=True), IDS, 4), expected) < 1e-5


def test_the_interpreter_decodes_the_last_token_through_the_cache(tmp_path):
    graph = npulab.from_config(saved(tmp_path, "llama"), cache=True, last_token=True)
    assert error(decoded(npulab.run, graph, IDS, 5), logits_of("llama")[:, 4:]) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "activations", "low", "high"),
    [("bfloat16", None, 1e-3, 0.08), ("w8a8", None, 1e-3, 0.1), ("w8a16", "float32", 1e-3, 0.05)],
)
def test_narrow_types_run_and_lose_a_little(dtype, activations, low, high, tmp_path):
    graph = npulab.from_config(saved(tmp_path, "qwen2"), dtype, activations=activations)
    run = in_onnxruntime if activations else npulab.run
    assert low < error(run(graph, {"input_ids": IDS})["logits"], logits_of("qwen2")) < high


def test_four_bit_weights_are_the_nearest_steps_of_their_blocks(tmp_path):
    config = CONFIGS["qwen2"] | {"intermediate_size": 200}
    weights, random = random_weights("qwen2"), np.random.default_rng(0)
    weights |= {
        name: random.normal(size=[200 if size == 48 else size for size in array.shape]).astype("float32")
        for name, array in weights.items()
        if "mlp" in name
    }
    weights[down := "model.layers.0.mlp.down_proj.weight"][:, 128:] *= 0.01
    graph = npulab.from_config(saved(tmp_path, "qwen2", weights, **config), "w4a16", activations="float32")
    steps, scale = (graph.constants[f"layers.0.mlp.down_proj.{part}"].data for part in ("weight", "scale"))
    assert (steps.dtype.name, scale.shape) == ("int4", (2, 32))
    step = scale.repeat(128, 0)[:200]
    assert np.abs(steps.astype("float32") - weights[down].T / step).max() < 0.501
    assert (np.abs(steps.astype(int))[128:].max(0) == 7).all()
    feeds = {"input_ids": IDS}
    assert error(npulab.run(graph, feeds)["logits"], in_onnxruntime(graph, feeds)["logits"]) < 0.05


def test_a_model_without_weights_has_its_published_count_of_them():
    graph = npulab.from_config(QWEN3_8B, "bfloat16")
    assert sum(value.type.size for value in graph.constants.values() if value.identity) == 8_190_735_360


def test_shards_and_stacked_experts_give_the_same_graph(tmp_path):
    whole = npulab.from_config(saved(tmp_path, "qwen3_moe"))
    (tmp_path / "model.safetensors").unlink()
    weights, holder = random_weights("qwen3_moe"), "model.layers.1.mlp.experts"
    gate, up, down = (
        np.stack([weights.pop(f"{holder}.{at}.{part}_proj.weight") for at in range(4)])
        for part in ("gate", "up", "down")
    )
    stacked = {f"{holder}.gate_up_proj": np.concatenate([gate, up], 1), f"{holder}.down_proj": down}
    shards = {"a.safetensors": weights, "b.safetensors": stacked}
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert npulab.load(tmp_path).digest == whole.digest
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(npulab.InputError, match=r"lists b\.safetensors"):
        npulab.from_config(tmp_path)
    (tmp_path / "a.safetensors").unlink()
    assert npulab.from_config(tmp_path).constants["norm.weight"].data is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "hold layers.1.input_layernorm.weight and 11 more"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"intermediate_size": 40}, r"gate_proj.weight floats of \[40, ?32\]"),
        ({"tie_word_embeddings": True}, "hold lm_head.weight"),
    ],
)
def test_the_weights_of_another_model_are_refused(changes, message, tmp_path):
    with pytest.raises(npulab.InputError, match=message):
        npulab.from_config(path := saved(tmp_path, "qwen2", **changes))
    npulab.from_config(path, weights=False)
