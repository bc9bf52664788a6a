"""`from_config`."""

from __future__ import annotations

from typing import Any

from npulab.frontends.config.architecture import ConfigLike, read_architecture
from npulab.frontends.config.checkpoint import Checkpoint
from npulab.frontends.config.decoder import decoder
from npulab.frontends.config.quantizing import read_precision
from npulab.ir import Graph


def from_config(
    config: ConfigLike,
    dtype: Any = "float32",
    *,
    cache: bool = False,
    last_token: bool = False,
    weights: bool = True,
    activations: Any = None,
) -> Graph:
    """The graph of a Llama, Qwen2, Qwen3 or Qwen3-MoE model, from `input_ids` to `logits`.

    `config` is a config.json, its folder, or a dict. The graph takes the safetensors beside the file. Where there are
    none, or with `weights=False`, its weights have a type and no data.

    `dtype` is a float type, or "w8a8", "w8a16" or "w4a16" for quantized linear layers between `activations` of the
    model's own 16-bit type. `cache` adds the inputs `past_key_values.N.key` and `.value`, and the outputs
    `present.N.key` and `.value`. `last_token` gives the logits of the last token alone, which is all that generating
    needs.
    """
    model = read_architecture(config)
    precision = read_precision(dtype, activations, model.dtype)
    checkpoint = Checkpoint.beside(model.path) if weights and model.path else None
    graph = decoder(model, precision, checkpoint, cache=cache, last_token=last_token)
    if checkpoint:
        checkpoint.require_all_read()
    return graph
