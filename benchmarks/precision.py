"""Conversion to float16 beside onnxruntime.transformers.float16: python benchmarks/precision.py FOLDER [NAME ...]

FOLDER is the one that export_models.py filled. Both tools start from the model after npulab's graph passes, and keep
the dtypes of its inputs and outputs. npulab is given two sentences or one part of a photograph. The errors are relative
L2 errors against the float32 model in onnxruntime, on other sentences or other parts. `kept` counts the nodes, other
than Casts, that compute in float32. The latency is estimated for a 910B2 at batch 8, with 128 tokens.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from matplotlib import cbook, image
from onnxruntime.transformers.float16 import convert_float_to_float16
from tokenizers import Tokenizer

import npulab
from npulab.frontends.onnx import to_onnx

# Each model's tokenizer, or None for an image model.
MODELS = {
    "flan_t5_small_ts": "google/flan-t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet50_ts": None,
    "dinov2_small_ts": None,
}
GIVEN_TEXTS = [
    "translate English to German: The house is wonderful, and the garden behind it is larger than it looks.",
    "Summarize: heavy rain closed two roads on Monday.",
]
OTHER_TEXTS = [
    "Question: what is the boiling point of water at sea level? Answer in degrees Celsius.",
    "def f(x): return x ** 2 + 3 * x - 1  # a parabola",
    "Der Zug nach München hat zwanzig Minuten Verspätung.",
    "ok",
]
COLUMNS = ("every op rounded", "in onnxruntime", "kept", "float16 products", "size", "latency", "CPU time")


def texts(repository, sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    rows = [np.compress(each.attention_mask, each.ids) for each in tokenizer.encode_batch(sentences)]
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def crops(*corners):
    photo = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) / 255
    photo = ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1).astype(np.float32)
    return {"pixel_values": np.stack([photo[:, top : top + 224, left : left + 224] for top, left in corners])}


def in_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def is_float32(node):
    return node.op != "Cast" and any(value.dtype == np.float32 for value in node.outputs)


def measure(path, repository):
    graph = npulab.optimize(npulab.load(path), check=False).graph
    if repository:
        samples = texts(repository, GIVEN_TEXTS), texts(repository, OTHER_TEXTS)
    else:
        samples = crops((100, 150)), crops((370, 0), (350, 280))
    given, other = ({value.name: sample[value.name] for value in graph.inputs} for sample in samples)
    shapes = dict.fromkeys(given, (8, 128) if repository else (8, 3, 224, 224))
    source = to_onnx(graph)
    expected, size = in_onnxruntime(source, other), source.ByteSize()

    def ours():
        return to_onnx(npulab.optimize(graph, [], False, shapes=shapes, precision="float16", inputs=given).graph)

    def theirs():
        return convert_float_to_float16(to_onnx(graph), keep_io_types=True)

    for tool, convert in {"float32": lambda: source, "onnxruntime": theirs, "npulab": ours}.items():
        start = time.process_time()
        model = convert()
        seconds, converted = time.process_time() - start, npulab.load(model)
        results = *npulab.run(converted, other).values(), in_onnxruntime(model, other)
        products = [node for node in converted.walk() if node.op in ("MatMul", "Gemm", "Conv")]
        cells = (
            *(f"{np.linalg.norm(each - expected) / np.linalg.norm(expected):.1e}" for each in results),
            sum(map(is_float32, converted.walk())),
            f"{sum(not is_float32(node) for node in products)} of {len(products)}",
            f"{model.ByteSize() / size:.2f}",
            f"{npulab.estimate(converted, '910b2', shapes).latency_us:,.0f} us",
            f"{seconds:.1f} s",
        )
        print(row(path.stem, tool, cells), flush=True)


def row(model, tool, cells):
    return f"{model:18}{tool:12}" + "".join(f"{cell:>{max(len(name), 9) + 2}}" for name, cell in zip(COLUMNS, cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS or not (args.folder / f"{name}.onnx").exists()]:
        parser.error(f"{args.folder} has no {', '.join(unknown)}, or there are no inputs for it here")
    onnxruntime.set_default_logger_severity(3)
    print(row("model", "tool", COLUMNS))
    for name in args.names:
        measure(args.folder / f"{name}.onnx", MODELS[name])


if __name__ == "__main__":
    main()
