"""Against transformers, which needs `uv run --with torch --with transformers`, and against a published model."""

import numpy as np
import onnxruntime
import pytest
import real_models
from language_models import EXPERTS, IDS, SIZES, decoded, error

import npulab

pytestmark = pytest.mark.models
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"head_dim": 16, "tie_word_embeddings": True, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("qwen2", {"num_key_value_heads": 4}),
        ("qwen3", {"head_dim": 12, "attention_bias": True, "num_key_value_heads": 1}),
        ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
        ("qwen3_moe", {**EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ],
)
def test_a_tiny_random_model_gives_the_logits_of_transformers(kind, changes, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_("norm" in name, 0.2)
        expected = model.eval()(torch.tensor(IDS)).logits.numpy()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert error(decoded(npulab.run, npulab.from_config(tmp_path, cache=True), IDS, 5), expected) < 1e-5


def test_smollm2_gives_the_logits_of_its_export_and_decodes_through_the_cache():
    from huggingface_hub import snapshot_download

    session = onnxruntime.InferenceSession(real_models.path("smollm2_135m_ts"))
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "*.safetensors"])
    feeds = real_models.feeds("smollm2_135m_ts")
    ids, expected = feeds["input_ids"], session.run(None, feeds)[0]
    assert error(whole := npulab.run(npulab.from_config(folder), {"input_ids": ids})["logits"], expected) < 1e-4
    cached = decoded(npulab.run, npulab.from_config(folder, cache=True), ids, 14)
    assert error(cached, np.asarray(whole)) < 1e-4
