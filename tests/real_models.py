"""Real models and sample inputs, for tests with the `models` marker.

`benchmarks/export_models.py FOLDER` makes them all; name that folder in NPULAB_MODELS.
"""

import os
from pathlib import Path

import numpy as np
import pytest

HUB_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
HUB = {"minilm": "onnx/model.onnx", "minilm_quantized": "onnx/model_quantized.onnx"}
NAMES = (
    *HUB,
    *("resnet50_ts", "resnet50_ts_bn", "resnet50_dynamo", "distilgpt2_ts", "distilgpt2_dynamo"),
    *("dinov2_small_ts", "whisper_tiny_encoder_dynamo", "smollm2_135m_ts", "flan_t5_small_ts"),
)


def path(name):
    """The model's file. The two MiniLMs are downloaded if need be; without one of the others the test is skipped."""
    assert name in NAMES, f"{name} is none of {NAMES}"
    folder = os.environ.get("NPULAB_MODELS")
    if folder and (file := Path(folder, f"{name}.onnx")).exists():
        return file
    if name not in HUB:
        pytest.skip(f"{name} needs NPULAB_MODELS to name the folder that benchmarks/export_models.py filled")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(HUB_REPOSITORY, HUB[name]))


def feeds(name, batch=1, sequence=16, seed=0):
    """Inputs by name. In a batch of several texts, the last is half padding."""
    rng = np.random.default_rng(seed)
    if name.startswith(("resnet", "dinov2")):
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    if name.startswith("whisper"):
        return {"input_features": rng.standard_normal((batch, 80, 3000), np.float32)}
    mask = np.ones((batch, sequence), np.int64)
    if batch > 1:
        mask[-1, (sequence + 1) // 2 :] = 0
    text = {"input_ids": rng.integers(0, 30000, (batch, sequence)), "attention_mask": mask}
    return text | {"token_type_ids": np.zeros_like(mask)} if name in HUB else text


def shapes(name, batch=1, sequence=16):
    return {key: array.shape for key, array in feeds(name, batch, sequence).items()}
