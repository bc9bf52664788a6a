"""What a config.json says about a model's arithmetic. Defaults are those of transformers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from npulab.frontends.config.keys import Keys, read_json, spell
from npulab.frontends.config.rope import Rope, read_rope
from npulab.ir.core.limits import check_node_count
from npulab.support.errors import InputError, UnsupportedError
from npulab.support.files import PathLike
from npulab.support.guard import expanded
from npulab.support.text import printable

ConfigLike: TypeAlias = PathLike | Mapping[str, Any]


class _Family(NamedTuple):
    model_class: str
    longest: int
    key_value_heads: int | None = None
    head_dim: int | None = None


_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", 2048),
    "qwen2": _Family("Qwen2ForCausalLM", 32768, 32),
    "qwen3": _Family("Qwen3ForCausalLM", 32768, 32, 128),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", 32768, 4),
}
# Tools write keys of their own into these files, so not every unknown key can be refused. One is, if it is set and its
# name speaks of a part of the model, unless it also speaks of training, of generating or of how the model is run.
_OF_ARITHMETIC = re.compile(
    r"act|activation|alibi|attention|attn|bias|bits|cap|causal|clamp|clip|dim|embeddings?|eps|experts?|ffn|gated?|heads?"
    r"|hidden|kv|layers?|lora|mlp|moe|multiplier|mup|positions?|qk|qkv|residual|rope|rotary|scalar|scale|scaling|sinks?"
    r"|sparse|window|.*norm.*|.*softcap.*|quant.*|compression"
)
_HARMLESS = re.compile(r"dropout|pdrop|loss|implementation|flash|initializer|version|id")
# These ask for more results. Elsewhere "output" is a part of the model, as in attn_output_gate.
_EXTRA_RESULTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_NODES_A_LAYER = 16  # at least


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int  # for each token
    inner: int
    normalizes: bool  # the shares of the chosen experts


@dataclass(frozen=True)
class Architecture:
    name: str
    path: Path | None
    dtype: str  # of the published weights
    longest: int  # the most tokens for which it was made
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    key_value_heads: int
    head_dim: int
    # For each layer, its experts, or None where it has one feed-forward block for all tokens.
    layers: tuple[Mixture | None, ...]
    epsilon: float
    rope: Rope
    biased: frozenset[str]  # the projections that have a bias
    norms_heads: bool
    ties_embeddings: bool


def read_architecture(config: ConfigLike) -> Architecture:
    path = None if isinstance(config, Mapping) else expanded(config)
    path = path / "config.json" if path and os.path.isdir(path) else path
    items: Any = read_json(path) if path else config
    keys = Keys(items, str(path or "the config"))
    if (kind := keys.text("model_type")) not in _FAMILIES:
        raise UnsupportedError(f"model_type {spell(kind)} (npulab builds {', '.join(_FAMILIES)})")
    family, refused = _FAMILIES[kind], list[str]()
    hidden, heads, depth = map(keys.count, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    check_node_count(depth * _NODES_A_LAYER)
    shared = heads if keys.is_null("num_key_value_heads") else family.key_value_heads or heads
    longest = keys.count("max_position_embeddings", default=family.longest)
    model = Architecture(
        name=_name(path) or kind,
        path=path,
        dtype=keys.text("dtype", "torch_dtype", default="bfloat16").removeprefix("torch."),
        longest=longest,
        vocabulary=keys.count("vocab_size"),
        hidden=hidden,
        inner=keys.count("intermediate_size"),
        heads=heads,
        key_value_heads=keys.count("num_key_value_heads", default=shared),
        head_dim=keys.count("head_dim", default=family.head_dim or hidden // heads),
        layers=_layers(keys, depth) if kind == "qwen3_moe" else (None,) * depth,
        epsilon=keys.positive("rms_norm_eps", 1e-6),
        rope=read_rope(keys, longest, refused),
        biased=_biased(keys, kind),
        norms_heads=kind.startswith("qwen3"),
        ties_embeddings=keys.flag("tie_word_embeddings"),
    )
    if refused := [*refused, *_not_modelled(keys, kind, depth, longest)]:
        raise UnsupportedError(map(printable, refused))
    if heads % model.key_value_heads:
        raise keys.wrong("num_key_value_heads", f"a divisor of the {heads} attention heads", model.key_value_heads)
    if model.head_dim % 2 or model.head_dim > 2**16:
        raise keys.wrong("head_dim", "even, and at most 65536", model.head_dim)
    return model


def _name(path: Path | None) -> str:
    """A file of the usual name goes by its folder, which in the hub's cache is models--OWNER--NAME/snapshots/HASH."""
    if path is None or path.stem != "config":
        return path.stem if path else ""
    folder = Path(os.path.abspath(path)).parent
    return folder.parent.parent.name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name


def _layers(keys: Keys, depth: int) -> tuple[Mixture | None, ...]:
    experts = keys.count("num_experts", "num_local_experts", least=0)
    chosen, inner = keys.count("num_experts_per_tok"), keys.count("moe_intermediate_size")
    if 0 < experts < chosen:
        raise InputError(f"{keys.source}: num_experts_per_tok is {chosen}, but there are {experts} experts")
    mixture = Mixture(experts, chosen, inner, keys.flag("norm_topk_prob"))
    step, dense = keys.count("decoder_sparse_step", default=1), set(keys.listed("mlp_only_layers", int))
    return tuple(mixture if experts and at not in dense and (at + 1) % step == 0 else None for at in range(depth))


def _biased(keys: Keys, kind: str) -> frozenset[str]:
    if kind == "qwen2":
        keys.get("attention_bias")  # it has these three whatever the file says
        return frozenset({"q_proj", "k_proj", "v_proj"})
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] * keys.flag("attention_bias")
    return frozenset(attention + ["gate_proj", "up_proj", "down_proj"] * (kind == "llama" and keys.flag("mlp_bias")))


def _not_modelled(keys: Keys, kind: str, depth: int, longest: int) -> Iterator[str]:
    """Call it last: it judges the keys that nothing has read."""
    if (activation := keys.text("hidden_act", default="silu")) not in ("silu", "swish"):
        yield f"hidden_act {spell(activation)}"
    yield from (f"architectures {n}" for n in keys.listed("architectures", str) if n != _FAMILIES[kind].model_class)
    yield from (f"layer_types {spell(n)}" for n in keys.listed("layer_types", str) if n != "full_attention")
    if any(name.startswith("AutoModel") for name in keys.nested("auto_map")):
        yield "auto_map (the model has code of its own)"
    if keys.get("quantization_config"):
        yield "quantization_config (take the config of the model in floats, and give the dtype w8a8, w8a16 or w4a16)"
    if keys.get("is_causal") is False:
        yield "is_causal false"
    is_on, full_layers = keys.flag("use_sliding_window"), keys.count("max_window_layers", default=28, least=0)
    are_all_full = kind in ("qwen2", "qwen3") and (full_layers >= depth or keys.get("layer_types"))
    window = keys.count("sliding_window", default=0 if keys.is_null("sliding_window") else 4096 * is_on, least=0)
    if (is_on or kind == "llama") and not are_all_full and 0 < window < longest:
        yield f"sliding_window {window}" + " with use_sliding_window" * is_on
    for key in _EXTRA_RESULTS:
        keys.get(key)
    for key, item in keys.unread.items():
        words = re.split(r"[\W_]+", str(key).lower())
        if item and any(map(_OF_ARITHMETIC.fullmatch, words)) and not any(map(_HARMLESS.fullmatch, words)):
            yield f"{key} {spell(item)}"
