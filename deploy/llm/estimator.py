"""`estimate_llm`."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from npulab.deploy.llm.deployment import Deployment
from npulab.deploy.llm.phase import HOST_US, Phase
from npulab.deploy.llm.report import LlmEstimate
from npulab.frontends.config.architecture import Architecture, ConfigLike, read_architecture
from npulab.frontends.config.quantizing import Precision, read_precision
from npulab.hw_model import Chip, ChipLike, load_chip
from npulab.support.errors import InputError

# A step's time is nearly linear in the cache's length, so a few steps give the mean of all.
_STEPS_PRICED = 3
_LARGEST = 2**24


def estimate_llm(
    config: ConfigLike,
    chip: ChipLike = "910b2",
    dtype: Any = None,
    *,
    batch: int = 1,
    prompt: int = 1024,
    generate: int = 128,
    devices: int = 1,
    host_us: float = HOST_US,
    passes: Any = None,
) -> LlmEstimate:
    """The time and memory to generate `generate` tokens after each of `batch` prompts of `prompt` tokens.

    It is the compiled price of the graph that `from_config` builds, after your `passes`, and sharded over `devices` by
    tensor parallelism. `dtype` is as for `from_config`, and by default the model's own 16-bit type. `host_us` is the
    time that the host is assumed to add to each forward pass.
    """
    model, chip = read_architecture(config), load_chip(chip)
    devices = whole("devices", devices)
    deployment = Deployment.of(model, precision_on(chip, model, dtype), devices, chip, passes)
    return priced(deployment, chip, batch, prompt, generate, host_us)


def precision_on(chip: Chip, model: Architecture, dtype: Any) -> Precision:
    """Where the type is left open, it is one that the chip has."""
    half = "float16" if model.dtype == "float16" or "bfloat16" in chip.missing_dtypes else "bfloat16"
    return read_precision(half if dtype is None else dtype, None, half)


def priced(deployment: Deployment, chip: Chip, batch: int, prompt: int, generate: int, host_us: float) -> LlmEstimate:
    batch, prompt, generate = whole("batch", batch), whole("prompt", prompt), whole("generate", generate)
    host_us = host_time(host_us)
    prefill = deployment.forward(chip, batch, prompt, 0)
    steps = [deployment.forward(chip, batch, 1, prompt + done) for done in _spread(max(generate - 1, 1))]
    model, notes = deployment.model, [*deployment.notes, *prefill.cost.notes, *steps[-1].cost.notes]
    if prompt + generate > model.longest:
        notes.append(
            f"{prompt + generate:,} tokens are more than the model's max_position_embeddings, {model.longest:,}"
        )
    return LlmEstimate(
        *(model.name, chip, deployment.precision.name, deployment.devices, batch, prompt, generate),
        prefill=Phase(chip, [prefill.kernels], host_us),
        decode=Phase(chip, [step.kernels for step in steps], host_us),
        weight_bytes=steps[-1].weight_bytes,
        cache_bytes=deployment.cache_bytes_a_token * batch * (prompt + generate),
        activation_bytes=max(prefill.activation_bytes, steps[-1].activation_bytes),
        notes=tuple(dict.fromkeys(notes)),
    )


def whole(name: str, size: Any) -> int:
    if not isinstance(size, Integral) or isinstance(size, bool) or not 1 <= int(size) <= _LARGEST:
        raise InputError(f"{name} must be a whole number from 1 to {_LARGEST:,}, not {size!r}")
    return int(size)


def host_time(time: Any) -> float:
    if not isinstance(time, Real) or not 0 <= float(time) < math.inf:
        raise InputError(f"host_us must be a time in microseconds, from 0 up, not {time!r}")
    return float(time)


def _spread(steps: int) -> list[int]:
    """The middles of equal runs of the steps."""
    count = min(steps, _STEPS_PRICED)
    return [(2 * index + 1) * steps // (2 * count) for index in range(count)]
