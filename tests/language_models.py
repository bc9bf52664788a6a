"""Tiny language models with random weights, and what they compute, in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-3,
    "rope_theta": 100.0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "llama": {"model_type": "llama", **SIZES, "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", **SIZES},
    "qwen3_moe": {"model_type": "qwen3_moe", **SIZES, **EXPERTS, "mlp_only_layers": [0], "norm_topk_prob": True},
}
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "torch_dtype": "bfloat16",
}
IDS = np.random.default_rng(1).integers(50, size=(2, 6))


def random_weights(kind):
    shapes = {"embed_tokens": (50, 32), "norm": (32,)}
    for index in range(2):
        own = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
        own |= {f"self_attn.{part}_proj": (size, 32) for part, size in zip("qkvo", (32, 16, 16, 32))}
        blocks = {"mlp": 48}
        if kind == "qwen3_moe":
            own |= {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)} | ({"mlp.gate": (4, 32)} if index else {})
            blocks = {f"mlp.experts.{at}": 16 for at in range(4)} if index else blocks
        for block, size in blocks.items():
            own |= {f"{block}.gate_proj": (size, 32), f"{block}.up_proj": (size, 32), f"{block}.down_proj": (32, size)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    named = {f"model.{name}.weight": shape for name, shape in shapes.items()}
    named |= {} if kind == "llama" else {"lm_head.weight": (50, 32)}
    if kind == "qwen2":
        named |= {f"model.{n}.bias": s[:1] for n, s in shapes.items() if n.endswith(("q_proj", "k_proj", "v_proj"))}
    random = np.random.default_rng(0)
    return {name: random.normal("norm" in name, 0.2, shape).astype("float32") for name, shape in named.items()}


def saved(folder, kind, weights=None, **changes):
    """The path of the model's config.json."""
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    save_file(weights or random_weights(kind), folder / "model.safetensors")
    return folder / "config.json"


def logits_of(kind):
    weights = {name.removeprefix("model."): array.astype("float64") for name, array in random_weights(kind).items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * weights[f"{name}.weight"]

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def heads(name, x):
        x = linear(f"{name}_proj", x).reshape(*IDS.shape, -1, 8)
        x = norm(f"{name}_norm", x) if f"{name}_norm.weight" in weights else x
        if not name.endswith("v"):
            turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(
                1j * np.arange(6)[:, None, None] / 100 ** (np.arange(4) / 4)
            )
            x = np.concatenate([turned.real, turned.imag], -1)
        return x.repeat(4 // x.shape[2], 2)

    def block(name, x):
        gate = linear(f"{name}.gate_proj", x)
        return linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * linear(f"{name}.up_proj", x))

    def mixture(name, x):
        odds = softmax(linear(f"{name}.gate", x))
        odds *= odds >= np.sort(odds)[..., -2:-1]
        return sum(odds[..., at, None] * block(f"{name}.experts.{at}", x) for at in range(4)) / odds.sum(-1)[..., None]

    x = weights["embed_tokens.weight"][IDS]
    for layer in "layers.0", "layers.1":
        q, k, v = (heads(f"{layer}.self_attn.{part}", norm(f"{layer}.input_layernorm", x)) for part in "qkv")
        seen = softmax(np.where(np.tri(6), np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5, -np.inf))
        x = x + linear(f"{layer}.self_attn.o_proj", np.einsum("bhqk,bkhd->bqhd", seen, v).reshape(x.shape))
        feed = mixture if f"{layer}.mlp.gate.weight" in weights else block
        x = x + feed(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    return linear("embed_tokens" if kind == "llama" else "lm_head", norm("norm", x))


def decoded(run, graph, ids, prompt):
    """The logits of a prompt, and then of one token after another, through the cache."""
    cached = graph.inputs[1:]
    past = {value.name: np.zeros((len(ids), value.shape[1], 0, value.shape[3]), value.dtype) for value in cached}
    logits = []
    for part in np.split(ids, range(prompt, ids.shape[1]), axis=1):
        results = run(graph, {"input_ids": part, **past})
        past = {name: results[name.replace("past_key_values", "present")] for name in past}
        logits.append(results["logits"])
    return np.concatenate(logits, axis=1)


def error(found, expected):
    return np.abs(np.asarray(found, "float64") - expected).max() / np.abs(expected).max()
