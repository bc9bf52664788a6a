"""Whole forward passes against a profiler's kernel sums: python benchmarks/forward_traces.py forward_traces.csv

The file has a row for each kernel, with the columns `capture`, `op` and `duration_us`. Nothing is fitted to it. The
traces are of training steps in eager mode, so dropout and collectives are left out of the measured sums.
"""

import csv
import sys
from collections import Counter

import npulab
from npulab import GraphBuilder, TensorType
from npulab.hw_model import Table

QWEN3_0_6B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
TRAINING_ONLY = ("hcom_", "DSA", "DropOut")
# By the start of an op's name, in the trace and in an estimate. The rest is "vector".
PARTS = {
    "attention": ("FlashAttention", "Attention", "BatchMatMul", "ScaledMaskedSoftmax"),
    "matmul": ("MatMul", "Gemm"),
    "convolution": ("Conv",),
    "layouts": ("TransData",),
}


def alexnet():
    b = GraphBuilder("alexnet")

    def weights(*shape):
        return b.constant(TensorType("float32", shape)), b.constant(TensorType("float32", shape[:1]))

    x = b.input("x", "float32", (32, 3, 224, 224))
    for filters, size, stride, pools in (64, 11, 4, 1), (192, 5, 1, 1), (384, 3, 1, 0), (256, 3, 1, 0), (256, 3, 1, 1):
        sliding = {"strides": [stride] * 2, "pads": [min(size // 2, 2)] * 4}
        x = b.op("Relu", b.op("Conv", x, *weights(filters, x.shape[1], size, size), **sliding))
        x = b.op("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2)) if pools else x
    x = b.op("Flatten", b.op("AveragePool", x, kernel_shape=(1, 1)))
    for width in 4096, 4096:
        x = b.op("Relu", b.op("Gemm", x, *weights(width, x.shape[1]), transB=1))
    return b.build(b.op("Gemm", x, *weights(1000, 4096), transB=1))


def gpt_layers(hidden=12288, devices=8, heads=3):
    """One device's share of two layers."""
    b = GraphBuilder("gpt")

    def weight(*shape):
        return b.constant(TensorType("float16", shape))

    def linear(x, width):
        return b.op("Add", b.op("MatMul", x, weight(x.shape[-1], width)), weight(width))

    def norm(x):
        return b.op("LayerNormalization", x, weight(hidden), weight(hidden))

    x = b.input("x", "float16", (4, 1024, hidden))
    for _ in range(2):
        qkv = b.op("Split", linear(norm(x), 3 * hidden // devices), axis=-1, num_outputs=3, outputs=3)
        attended = b.op("Attention", *qkv, is_causal=1, q_num_heads=heads, kv_num_heads=heads)
        x = b.op("Add", x, linear(attended, hidden))
        x = b.op("Add", x, linear(b.op("Gelu", linear(norm(x), 4 * hidden // devices)), hidden))
    return b.build(x)


def two_layers(kernels):
    """From the first norm up to the last. The only Casts there are those of dropout's seeds."""
    norms = [at for at, (op, _) in enumerate(kernels) if op.startswith("LayerNorm")]
    return [(op, time) for op, time in kernels[norms[0] : norms[-1]] if op != "Cast"]


def sums(kernels):
    parts = Counter()
    for op, time in kernels:
        parts[next((part for part, starts in PARTS.items() if op.startswith(starts)), "vector")] += time
    return {"total": parts.total(), **parts}


def main(path):
    with open(path, newline="") as file:
        trace = [row for row in csv.DictReader(file) if not row["op"].startswith(TRAINING_ONLY)]
    rows = Table()
    for capture, chip, graph, shapes, chosen in (
        ("qwen3-0.6b", "910b4", npulab.from_config(QWEN3_0_6B, "bfloat16"), {"input_ids": (1, 4096)}, list),
        ("alexnet-fp32", "910b2", alexnet(), None, list),
        ("gpt-12288", "910b1", gpt_layers(), None, two_layers),
    ):
        measured = chosen(
            [(row["op"], float(row["duration_us"])) for row in trace if row["capture"].startswith(capture)]
        )
        costs = [npulab.estimate(graph, chip, shapes, compiled=compiled) for compiled in (True, False)]
        compiled, as_written = (sums((kernel.op, kernel.latency_us) for kernel in cost.kernels) for cost in costs)
        for part, time in sums(measured).items():
            row = {"trace": capture, "part": part, "measured_us": time}
            row |= {"compiled_us": compiled.get(part, 0.0), "as_written_us": as_written.get(part, 0.0)}
            rows.append(
                row | ({"interval_us": "{:,.0f} to {:,.0f}".format(*costs[0].interval_us)} if part == "total" else {})
            )
    print(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
