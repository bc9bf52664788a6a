import re

import numpy as np
import pytest
from language_models import CONFIGS

import npulab
from npulab.frontends.config.architecture import read_architecture

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", {"model_type": "gemma2"}, ['model_type "gemma2"']),
        ("llama", {"hidden_act": "gelu", "partial_rotary_factor": 0.5}, ["hidden_act", "partial_rotary_factor"]),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4}}, ['rope_scaling with rope_type "yarn"']),
        ("llama", {"rope_parameters": {"mrope_section": [2, 2]}}, ["mrope_section"]),
        ("llama", {"attn_logit_softcapping": 50.0, "rope_interleaved": True}, ["softcapping", "rope_interleaved"]),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, ["LlamaForSequenceClassification"]),
        ("llama", {"quantization_config": {"bits": 4}, "sliding_window": 8}, ["quantization_config", "sliding"]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, ["use_sliding_window"]),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, ["layer_types"]),
        ("qwen2", {"attn_output_gate": True, "output_multiplier": 0.5}, ["attn_output_gate", "output_multiplier"]),
        ("qwen2", {"mlp_bias": True, "num_experts": 8}, ["mlp_bias", "num_experts"]),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, ["shared_expert_intermediate_size"]),
    ],
)
def test_every_key_that_is_not_modelled_is_named(kind, changes, named):
    with pytest.raises(npulab.UnsupportedError) as refusal:
        npulab.from_config(CONFIGS[kind] | changes)
    assert len(refusal.value.missing) == len(named) and all(name in str(refusal.value) for name in named)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "32"}, 'hidden_size must be a whole number from 1 to 2**31, not "32"'),
        ({"num_key_value_heads": 3}, "a divisor of the 4 attention heads"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"rope_parameters": {"rope_theta": 5}}, "gives rope_theta twice"),
        ({"num_hidden_layers": 10**9}, "nodes, which is the limit"),
    ],
)
def test_a_bad_value_is_named(changes, message):
    with pytest.raises(npulab.InputError, match=re.escape(message)):
        npulab.from_config(CONFIGS["llama"] | changes)


def test_keys_that_leave_the_arithmetic_alone_are_passed_over():
    noise = {"use_sliding_window": False, "sliding_window": 4, "max_window_layers": 1, "attention_dropout": 0.1}
    noise |= {"rope_interleaved": False, "rope_scaling": None, "router_aux_loss_coef": 0.1, "unsloth_fixed": True}
    noise |= {"layer_types": ["full_attention"] * 2, "_attn_implementation_autoset": True, "pretraining_tp": 2}
    noise |= {"output_attentions": True, "output_hidden_states": True}
    assert read_architecture(CONFIGS["qwen2"] | noise) == read_architecture(CONFIGS["qwen2"])


def test_a_window_of_null_is_no_window():
    off = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": None}
    assert read_architecture(CONFIGS["qwen2"] | off) == read_architecture(CONFIGS["qwen2"])


def test_old_and_new_spellings_mean_the_same():
    old = {"torch_dtype": "torch.float16", "rope_scaling": {"type": "llama3", **LLAMA3}}
    new = {"dtype": "float16", "rope_parameters": {"rope_type": "llama3", "rope_theta": 100, **LLAMA3}}
    new |= {"rope_theta": None, "num_experts": None, "num_local_experts": 4}
    model = read_architecture(CONFIGS["qwen3_moe"] | old)
    assert model == read_architecture(CONFIGS["qwen3_moe"] | new)
    # In 64 tokens the pairs turn 10.2, 3.2, 1.02 and 0.32 times.
    np.testing.assert_allclose(model.rope.frequencies(8), [1, 0.2443846, 0.01304226, 0.00395285], rtol=1e-5)
