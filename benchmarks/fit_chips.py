"""Fits the built-in chips to published measurements, and prints the cross-validated errors.

    python benchmarks/fit_chips.py FOLDER [CHIP ...] [--write] [--csv OUT]

docs/calibration.md lists the tables that FOLDER holds, and who measured them. Each row becomes the graph that was
timed, so what is fitted is what `estimate` prices. `--write` replaces the chip files.
"""

import argparse
import csv
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tomli_w

import npulab
from npulab.hw_model import Table, Timed, calibrate, load_chip, save_chip
from npulab.hw_model.templates.collective import CollectiveTemplate
from npulab.hw_model.templates.grouped_matmul import GroupedMatmul
from npulab.hw_model.workloads.launch import Launch, describes
from npulab.ir.contrib.experts import EXPERTS

CHIPS = Path(__file__).parents[1] / "hw_model" / "target" / "chips"
# What L2 held while each source of kernels.csv was measured. Its other sources test transfer.
KERNEL_SOURCES = {
    "910b2": {"aiconfigurator-npu": "loop:6", "cann-bench": "cold"},
    "950pr": {"cann-bench": "cold"},
    "310p": None,
    "a3": None,
}
# These do not say which kernels their times cover, so they only test transfer.
TRANSFER = ("convolution: kernelbench",)
ON_CUBE = ("matmul", "weight-only matmul", "convolution", "attention")


def rows(path, chip):
    with open(path, newline="") as file:
        return [row for row in csv.DictReader(file) if row["chip"] == chip.name and not row["flag"]]


def sizes(row, names):
    return [int(row[name]) for name in names.split()]


def timed(row, graph, chip, table, warm=False, compiled=True, **labels):
    resident = [value.name for value in graph.inputs if warm]
    cost = npulab.estimate(graph, chip, l2_resident=resident, compiled=compiled)
    return Timed(cost, float(row["duration_us"]), f"{table}: {row['source']}", **labels)


def attention(folder, chip):
    """One source loops over one set of tensors. The others flush L2, and put a causal mask's corner at the last key."""
    for row in rows(folder / "attention.csv", chip):
        batch, heads, kv_heads, queries, keys, size, value_size = sizes(
            row, "batch heads kv_heads q_len kv_len head_dim v_head_dim"
        )
        if row["kind"] == "mla":  # another kernel, in which the values are a part of the keys
            continue
        b = npulab.GraphBuilder()
        q = b.input("q", row["dtype"], (batch, heads, queries, size))
        k, v = (b.input(n, row["dtype"], (batch, kv_heads, keys, s)) for n, s in (("k", size), ("v", value_size)))
        y = b.op("Attention", q, k, v, is_causal=int(row["causal"] == "1" and queries == keys))
        warm = row["source"] == "aiconfigurator-npu" and float(row["bytes"]) <= chip.l2_bytes
        yield timed(row, b.build(y=y), chip, "attention", warm, compiled=False)


def w8a8(folder, chip):
    """A quantizer for each row, and an int8 matmul that rescales. The source loops over six weights."""
    for row in rows(folder / "matmul_w8a8.csv", chip):
        m, k, n = sizes(row, "m k n")
        b = npulab.GraphBuilder()
        x = b.op("Cast", b.input("x", "bfloat16", (m, k)), to="float32")
        scale = b.op("Div", b.op("ReduceMax", b.op("Abs", x), [-1]), 127.0)
        levels = b.op("Cast", b.op("Round", b.op("Div", x, scale)), to="int8")
        y = b.op("Cast", b.op("MatMulInteger", levels, b.input("w", "int8", (k, n))), to="float32")
        y = b.op("Cast", b.op("Mul", b.op("Mul", y, b.input("step", "float32", (n,))), scale), to="bfloat16")
        yield timed(row, b.build(y=y), chip, "w8a8", warm=2 * m * k + 6 * k * n <= chip.l2_bytes)


def matmuls(folder, chip):
    for row in rows(folder / "matmul_other.csv", chip):
        batch, m, k, n, turn_a, turn_b = sizes(row, "batch m k n transpose_a transpose_b")
        b, lead = npulab.GraphBuilder(), (batch,) * (batch > 1)
        x = b.input("x", row["dtype"], (*lead, *((k, m) if turn_a else (m, k))))
        shape = *lead, *((n, k) if turn_b else (k, n))
        if row["weight_dtype"] == row["dtype"]:
            w = b.input("w", row["dtype"], shape)
        else:
            levels = np.broadcast_to(np.ones((), row["weight_dtype"]), shape)
            w = b.op("DequantizeLinear", b.constant(levels), b.constant(np.ones(n, x.dtype)))
        y = b.op("MatMul", x, w) if lead else b.op("Gemm", x, w, transA=turn_a, transB=turn_b)
        yield timed(row, b.build(y=y), chip, "matmul", compiled=False)


def convolutions(folder, chip):
    """The weights are operands, so the time includes converting them, as it does the image and the result."""
    for row in rows(folder / "conv.csv", chip):
        batch, channels, height, width, filters, groups = sizes(
            row, "batch in_channels height width out_channels groups"
        )
        window, strides, pads, dilations = (
            tuple(map(int, row[name].split("x"))) for name in ("kernel", "stride", "pads", "dilation")
        )
        b = npulab.GraphBuilder()
        shapes = {"x": (batch, channels, height, width), "w": (filters, channels // groups, *window)}
        shapes |= {"bias": (filters,)} if row["bias"] == "1" else {}
        operands = [b.input(name, row["dtype"], shape) for name, shape in shapes.items()]
        y = b.op("Conv", *operands, strides=strides, pads=pads[::2] + pads[1::2], dilations=dilations, group=groups)
        yield timed(row, b.build(y=y), chip, "convolution", compiled=False)


def collectives(folder, chip):
    for row in rows(folder / "collectives.csv", chip):
        b = npulab.GraphBuilder()
        x = b.input("x", row["dtype"], (int(row["bytes_per_rank"]) // np.dtype(row["dtype"]).itemsize,))
        y = b.op(row["op"].title().replace("_", ""), x, devices=int(row["ranks"]))
        row["duration_us"] = float(row["duration_us"]) - float(row["added_overhead_us"])
        yield timed(row, b.build(y=y), chip, row["op"], compiled=False)


def experts(folder, chip):
    """One device's share of the experts. Models with the same sizes are held out together."""
    for row in rows(folder / "moe.csv", chip):
        tokens, hidden, inner, total, choices, held = sizes(
            row, "tokens hidden intermediate experts topk local_experts"
        )
        b, shapes = npulab.GraphBuilder(), [(hidden, inner), (hidden, inner), (inner, hidden)]
        inputs = [("x", "bfloat16", hidden), ("chosen", "int64", choices), ("shares", "bfloat16", choices)]
        operands = [b.input(name, dtype, (tokens, size)) for name, dtype, size in inputs]
        operands += [b.constant(npulab.TensorType(row["dtype"], (held, k, n))) for k, n in shapes]
        scales = [b.constant(npulab.TensorType("float32", (held, 1, n))) for _, n in shapes]
        y = b.op(EXPERTS, *operands, *(scales if row["dtype"] == "int8" else [None] * 3), np.int64([0]), total=total)
        yield timed(row, b.build(y=y), chip, "experts", compiled=False, group=(hidden, inner))


@npulab.define_op("measured.GroupedMatmul")
def grouped_matmul(b, x, weights, *, heights, transposed: int):
    weights = b.op("Transpose", weights, perm=(0, 2, 1)) if transposed else weights
    ends, op = np.cumsum(heights).tolist(), "MatMulInteger" if x.dtype == "int8" else "MatMul"
    groups = (b.op("Slice", x, [end - height], [end]) for end, height in zip(ends, heights))
    return b.op("Concat", *(b.op(op, each, b.op("Gather", weights, at)) for at, each in enumerate(groups)), axis=0)


@describes(grouped_matmul.name)
def one_grouped_matmul(node):
    groups = tuple(sorted(Counter(filter(None, node.attrs["heights"])).items()))
    x, turned = node.operands[0], bool(node.attrs["transposed"])
    work = GroupedMatmul(groups, node.output.shape[1], x.shape[1], x.dtype, transpose_b=turned)
    return [Launch("grouped matmul", work, node.operands)]


def grouped_matmuls(folder, chip):
    """The int8 kernels also apply SwiGLU and quantize, which the rescaling of their results stands for."""
    for row in rows(folder / "grouped_matmul.csv", chip):
        m, k, n, groups, turned = sizes(row, "m k n groups transpose_b")
        b, heights = npulab.GraphBuilder(), tuple(map(int, row["group_rows"].split(";")))
        x, w = b.input("x", row["dtype"], (m, k)), b.input("w", row["dtype"], (groups, *((n, k) if turned else (k, n))))
        y = grouped_matmul(b, x, w, heights=heights, transposed=turned)
        yield timed(row, b.build(y=y), chip, row["op"], compiled=False)


def models(folder, chip):
    for row in rows(folder / "model_latency.csv", chip):
        graph = npulab.load(folder / "models" / f"{row['model']}.onnx", weights=False)
        shapes = {graph.inputs[0].name: (int(row["batch"]), *map(int, row["input"].split("x")))}
        cost = npulab.estimate(graph, chip, shapes, precision=row["dtype"], compiled=True)
        yield Timed(cost, float(row["duration_us"]), row["source"], model=row["model"])


TABLES = [attention, w8a8, matmuls, convolutions, collectives, experts, grouped_matmuls, models]


def coverage(points):
    """How often a measured time lies in the interval, once what its own group added to the width is taken out."""
    groups = defaultdict(list)
    for point in points:
        kind = point["kind"] if point["kind"] in (*ON_CUBE, "model") else "vector"
        groups[point["test"], point["source"] if point["test"] != "transfer" else "all", kind].append(point)
    for (test, source, kind), found in groups.items():
        errors = np.abs(np.log([point["predicted_us"] / point["measured_us"] for point in found]))
        names = np.array([point["group"] for point in found])
        widths = np.array([point["interval_error"] for point in found])
        if test == "cross-validated" and len(set(names)) > 2:
            scaled = errors / widths
            widths *= [np.percentile(scaled[names != name], 80) / np.percentile(scaled, 80) for name in names]
        inside = round(100 * np.mean(errors <= widths))
        yield {"test": test, "source": source, "kind": kind, "rows": len(found), "inside_percent": inside}


def transfer(folder, chip):
    groups = defaultdict(list)
    for each in convolutions(folder, chip):
        groups[each.source].append(each)
    for source in sorted(groups.keys() & TRANSFER):
        found = groups[source]
        median, p90 = np.percentile([100 * abs(t.estimate.latency_us / t.duration_us - 1) for t in found], [50, 90])
        inside = [t.estimate.interval_us[0] <= t.duration_us <= t.estimate.interval_us[1] for t in found]
        yield {
            "source": source,
            "rows": len(found),
            "median": median,
            "p90": p90,
            "inside_percent": 100 * np.mean(inside),
        }


def save_additions(chip, path):
    """The file keeps its base, whose fit it takes for every kind of kernel that was not measured on it."""
    figures = path.read_text().partition("[coefficients]")[0]
    own = {name: chip.coefficients[name] for name in CollectiveTemplate.coefficients}
    accuracy = [asdict(entry) | {"measured_on": chip.name} for entry in chip.accuracy]
    path.write_text(figures + tomli_w.dumps({"coefficients": own, "accuracy": accuracy}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("chips", nargs="*", default=list(KERNEL_SOURCES))
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--csv")
    args = parser.parse_args()
    points = Table()
    for name in args.chips:
        chip, sources = load_chip(name), KERNEL_SOURCES[name]
        fitted = [each for table in TABLES for each in table(args.folder, chip) if each.source not in TRANSFER]
        result = calibrate(sources and args.folder / "kernels.csv", chip, sources, timed=fitted)
        print(result, Table(coverage(result.points)), Table(transfer(args.folder, result.chip)), sep="\n\n", end="\n\n")
        points += result.points
        if args.write:
            (save_additions if name == "a3" else save_chip)(result.chip, CHIPS / f"{name}.toml")
    if args.csv:
        points.to_csv(args.csv)


if __name__ == "__main__":
    main()
