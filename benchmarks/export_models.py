"""Download and export the real models that tests and benchmarks use, with symbolic batch and sequence sizes.

    pip install torch transformers onnx onnxscript onnxruntime      # in an environment of its own
    python benchmarks/export_models.py FOLDER [NAME ...]
    export NPULAB_MODELS=FOLDER

Names with _ts come from the TorchScript exporter (opset 17), and those with _dynamo from torch.export. Each export
is held to PyTorch at a shape other than the traced one.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

HUB_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
HUB = {"minilm": "onnx/model.onnx", "minilm_quantized": "onnx/model_quantized.onnx"}
# A name's repository, transformers class, kind of input and output field.
TORCH = {
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", "image", "logits"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", "text", "logits"),
    "dinov2_small": ("facebook/dinov2-small", "AutoModel", "image", "last_hidden_state"),
    "whisper_tiny_encoder": ("openai/whisper-tiny", "AutoModel", "audio", "last_hidden_state"),
    "smollm2_135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "text", "logits"),
    # The encoder alone. Its activations overflow float16.
    "flan_t5_small": ("google/flan-t5-small", "T5EncoderModel", "text", "last_hidden_state"),
}
NAMES = (
    *HUB,
    # _bn keeps BatchNormalization, so that the pass that folds it has work to do.
    *("resnet50_ts", "resnet50_ts_bn", "resnet50_dynamo", "distilgpt2_ts", "distilgpt2_dynamo"),
    *("dinov2_small_ts", "whisper_tiny_encoder_dynamo", "smollm2_135m_ts", "flan_t5_small_ts"),
)


def sample(kind, batch, sequence):
    import torch

    generator = torch.Generator().manual_seed(0)
    if kind == "image":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)}
    if kind == "audio":
        return {"input_features": torch.randn(batch, 80, 3000, generator=generator)}
    mask = torch.ones(batch, sequence, dtype=torch.int64)
    if batch > 2:  # the check pads one row, and the trace none
        mask[-1, sequence // 2 :] = 0
    return {"input_ids": torch.randint(0, 30000, (batch, sequence), generator=generator), "attention_mask": mask}


def network(repository, class_name, kind, field):
    """The pretrained model, with tensors in and one tensor out."""
    import torch
    import transformers

    class OneInput(torch.nn.Module):
        def forward(self, x):
            return getattr(self.model(x), field)

    class Text(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return getattr(self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False), field)

    loader = getattr(transformers, class_name)
    model = loader.from_pretrained(repository, dtype=torch.float32, attn_implementation="eager")
    wrapper = Text() if kind == "text" else OneInput()
    wrapper.model = model.encoder if kind == "audio" else model
    return wrapper.eval()


def export(name, path):
    import onnxruntime
    import torch

    base, exporter = name.removesuffix("_bn").rsplit("_", 1)
    *_, kind, field = TORCH[base]
    net, feeds = network(*TORCH[base]), sample(kind, 2, 16)
    axes = {0: "batch", 1: "sequence"} if kind == "text" else {0: "batch"}
    if exporter == "ts":
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys([*feeds, field], axes)}
        options["do_constant_folding"] = not name.endswith("_bn")
    else:
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": tuple(dict(axes) for _ in feeds)}
    torch.onnx.export(net, tuple(feeds.values()), str(path), input_names=list(feeds), output_names=[field], **options)

    feeds = sample(kind, 3 if kind == "text" else 1, 23)
    with torch.no_grad():
        expected = net.eval()(*feeds.values()).numpy()
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {key: tensor.numpy() for key, tensor in feeds.items()})
    if not (error := np.abs(actual - expected).max() / np.abs(expected).max()) < 1e-3:
        raise SystemExit(f"{name}: onnxruntime differs from PyTorch by {error:.1e} of the largest output")


def download(name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(HUB_REPOSITORY, HUB[name]), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(NAMES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no model is named {min(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        path = arguments.folder / f"{name}.onnx"
        if not path.exists():
            partial = path.with_suffix(".partial")
            try:
                (download if name in HUB else export)(name, partial)
                partial.rename(path)
            finally:
                partial.unlink(missing_ok=True)
        print(f"{name}: {path.stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
