"""Matmuls, convolutions and attention under tilings of every sort, against onnxruntime and the model's own counts."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_oracle import session
from tile_graphs import CHIP, SMALL, edited, feeds_for

import npulab
from npulab import hw_model
from npulab.frontends.onnx import to_onnx
from npulab.hw_model import AttentionTiling, ConvolutionTiling, MatmulTiling
from npulab.hw_model.templates.convolution.axes import axes_of
from npulab.interp.tile.poison import padding_reader
from npulab.ir.formats.opset import allowing_opset
from npulab.ir.tile_program.program import read_program
from npulab.passes import Context
from npulab.passes.tile import TileKernels
from npulab.passes.tile.tiling import tiled

# With and without the paths between L0C, UB and L1.
CHIPS = [replace(hw_model.load_chip(name), cube_cores=3) for name in ("910b2", "310p", "950pr")]


def one_op(op, *operands, dtype="float32", **attrs):
    """An operand is None, a shape, or a list of a dtype and a shape."""
    b = npulab.GraphBuilder()
    typed = [each if each is None or isinstance(each, list) else [dtype, each] for each in operands]
    results = b.op(op, *(each and b.input(f"x{at}", *each) for at, each in enumerate(typed)), name="op", **attrs)
    return b.build(*(results if isinstance(results, tuple) else [results]))


def assert_agrees(graph, results, feeds, opset=None):
    for found, wanted in zip(results, session(to_onnx(allowing_opset(graph, opset))).run(None, feeds), strict=True):
        tolerance = 4e-3 if found.dtype == np.float16 else 2e-5
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), 1))


def assert_runs_as_priced(graph, chip, tiling=None, feeds=None):
    priced = hw_model.estimate(graph, chip, tilings=tiling and {"op": tiling})
    kernel = next(each for each in priced.kernels if each.name == "op")
    lowered = replace(graph, level="tile", nodes=(tiled(graph.node("op"), kernel.cost, chip),))
    assert not padding_reader(read_program(lowered.nodes[0].attrs["body"]))
    feeds = feeds_for(graph) | (feeds or {})
    seen = npulab.observe_tiles(lowered, feeds)["op"]
    assert (seen.peak_bytes, seen.moved_bytes) == (kernel.peak_bytes, kernel.path_bytes)
    assert hw_model.estimate(lowered, chip).latency_us == priced.latency_us
    assert_agrees(graph, seen.results, feeds)
    return seen


@pytest.mark.parametrize("choice", [{"split_k": 3}, {"keep_a": 2}, {"keep_b": 2}, {"keep_a": 9}])
@pytest.mark.parametrize(
    ("graph", "chip"),
    [
        (one_op("Gemm", (151, 37), (43, 151), (43,), transA=1, transB=1, alpha=0.5, beta=2.0), CHIPS[0]),
        (one_op("MatMul", (2, 37, 151), (2, 151, 43), dtype="float16"), CHIPS[1]),
        (one_op("MatMulInteger", (37, 151), (2, 151, 43), dtype="int8"), CHIPS[2]),
    ],
)
def test_a_split_of_k_and_an_operand_that_stays_in_l1(graph, chip, choice):
    assert_runs_as_priced(graph, chip, MatmulTiling(16, 16, 32, 32, **choice))


@pytest.mark.parametrize("seed", range(14))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)

    def draw(low, high, count=None):
        return rng.integers(low, high + 1, count).tolist()

    rank, transposed, groups, (channels, filters) = (2, 1, 2, 3)[seed // 2 % 4], seed % 2, draw(1, 3), draw(1, 5, 2)
    window, strides, dilations = draw(1, 3, rank), draw(1, 3, rank), draw(1, 2, rank)
    attrs = {"group": groups, "strides": strides, "dilations": dilations, "pads": draw(0, 2, 2 * rank)}
    attrs |= {"output_padding": [draw(0, stride - 1) for stride in strides]} if transposed else {}
    weights = (groups * channels, filters) if transposed else (groups * filters, channels)
    operands = [(draw(1, 3), groups * channels, *draw(5, 7, rank)), (*weights, *window), (groups * filters,)]
    graph = one_op("ConvTranspose" if transposed else "Conv", *operands[: draw(2, 3)], **attrs)
    work = next(each for each in hw_model.estimate(graph).kernels if each.name == "op").cost.work
    depth, positions = draw(1, channels), [draw(min(size, 2), size) for size in work.positions]
    tiling = ConvolutionTiling(
        draw(1, work.batch), positions, draw(1, groups), draw(1, filters), depth * draw(1, 2), depth
    )
    taps = [draw(1, axis.most_taps) for axis in axes_of(work)] if seed % 4 > 1 else None
    assert_runs_as_priced(graph, CHIPS[seed % 3], replace(tiling, taps=taps))


@pytest.mark.parametrize(
    "graph",
    [
        one_op("Conv", (1, 37, 13, 11), (37, 1, 3, 3), (37,), group=37, auto_pad="SAME_LOWER", strides=(2, 2)),
        one_op("Conv", (2, 19, 13, 11), (21, 19, 3, 1), dtype="float16"),
        one_op("Conv", (1, 1, 1500), (2, 1, 1200), strides=(100,)),
        one_op("ConvInteger", (1, 35, 9, 7), (5, 35, 2, 2), dtype="uint8", pads=(1, 0, 0, 1)),
        one_op("ConvTranspose", (1, 3, 5, 5), (3, 2, 1, 2), (2,), strides=(3, 4), dilations=(1, 2)),
    ],
)
def test_convolutions_under_the_tiling_that_the_search_finds(graph):
    assert_runs_as_priced(graph, CHIP)


def heads(queries, keys, batch=2):
    return (batch, 4, queries, 10), (batch, 2, keys, 10), (batch, 2, keys, 6)


PAST = heads(1, 21)[1:]


@pytest.mark.parametrize(
    ("operands", "attrs", "tiling"),
    [
        (heads(37, 37), {"is_causal": 1}, AttentionTiling(1, 16, 16)),
        (heads(37, 21), {"is_causal": 1, "scale": 0.7, "softcap": 1.5}, AttentionTiling(1, 7, 16)),
        ((*heads(19, 43), (2, 1, 19, 43)), {"dtype": "float16"}, AttentionTiling(1, 16, 32)),
        (((2, 19, 40), (2, 43, 20), (2, 43, 12)), {"q_num_heads": 4, "kv_num_heads": 2}, AttentionTiling(2, 19, 16)),
        ((*heads(1, 75), (4, 1, 75)), {}, AttentionTiling(2, 1, 16, split_keys=3)),
        (heads(3, 75), {"dtype": "float16"}, AttentionTiling(1, 3, 32, cores=1, split_keys=2)),
    ],
)
@pytest.mark.parametrize("chip", CHIPS[:2], ids=lambda chip: chip.name)
def test_attention(operands, attrs, tiling, chip):
    assert_runs_as_priced(one_op("Attention", *operands, **attrs), chip, tiling)


@pytest.mark.parametrize("tiling", [AttentionTiling(1, 5, 16), AttentionTiling(2, 5, 16, split_keys=3)])
def test_rows_that_see_few_keys_or_none(tiling):
    mask = np.zeros((5, 43), bool)
    mask[1, 42] = mask[2, 0] = mask[3, 20:] = True
    assert_runs_as_priced(one_op("Attention", *heads(5, 43), ["bool", (5, 43)]), CHIPS[2], tiling, {"x3": mask})


def test_causal_attention_skips_the_blocks_above_the_diagonal():
    graphs = (one_op("Attention", *heads(128, 128, batch=1), is_causal=causal) for causal in (1, 0))
    causal, full = (assert_runs_as_priced(graph, CHIP, AttentionTiling(1, 32, 32)) for graph in graphs)
    assert causal.moved_bytes["l1->l0b"] == full.moved_bytes["l1->l0b"] * 10 / 16


def lowered_by_every_pass(graph, feeds=None, chip=CHIP, opset=None, check=False):
    result = npulab.optimize(graph, to="tile", chip=chip, check=check, strict=check)
    assert not check or {step.verdict.status for step in result.steps} == {"equivalent"}
    feeds = feeds_for(graph) | (feeds or {})
    assert_agrees(graph, npulab.run(result.graph, feeds, mode="memory").values(), feeds, opset)
    seen, priced = npulab.observe_tiles(result.graph, feeds), npulab.estimate(result.graph, chip)
    for kernel in (each for each in priced.kernels if each.name in seen):
        assert (seen[kernel.name].peak_bytes, seen[kernel.name].moved_bytes) == (kernel.peak_bytes, kernel.path_bytes)
    return result.graph, seen, priced


@pytest.mark.parametrize(
    ("operands", "attrs", "feeds"),
    [
        ((*heads(3, 3), None, *PAST), {"is_causal": 1, "outputs": 3}, {}),
        ((*heads(3, 21), (3, 19), None, None, ["int64", (2,)]), {"is_causal": 1}, {"x6": np.array([2, 17])}),
        ((*heads(3, 21), (3, 1)), {}, {}),
        (heads(19, 19), {"left_window_size": 3, "is_causal": 1}, {}),
    ],
)
def test_caches_and_windows_with_every_pass_checked(operands, attrs, feeds):
    _, seen, priced = lowered_by_every_pass(one_op("Attention", *operands, **attrs), feeds, opset=18, check=True)
    assert [each.name in seen for each in priced.kernels if each.kind == "attention"] == [True]


@pytest.mark.parametrize(
    ("graph", "chip"),
    [
        (one_op("Attention", *heads(5, 7), results=(0, 3)), CHIP),
        (one_op("Attention", *[(1, 1, 3, 2048)] * 3), CHIP),
        (one_op("Attention", *heads(5, 7)), SMALL),
    ],
)
def test_attention_that_no_one_kernel_holds_is_lowered_through_its_body(graph, chip):
    assert sum(kernel.kind == "matmul" for kernel in lowered_by_every_pass(graph, chip=chip)[2].kernels) == 2


def test_scores_that_float16_cannot_hold_are_fine_before_and_after():
    graph = one_op("Attention", *heads(5, 21), dtype="float16")
    feeds = {name: array * (1 if name == "x2" else 1000) for name, array in feeds_for(graph).items()}
    wide = one_op("Attention", *heads(5, 21)), {name: array.astype(np.float32) for name, array in feeds.items()}
    for each in graph, TileKernels().run(graph, Context(CHIP)):
        assert_agrees(wide[0], npulab.run(each, feeds).values(), wide[1])


def test_the_checker_sees_a_causal_mask_that_is_off_by_one():
    graph = one_op("Attention", *heads(19, 19), is_causal=1)
    lowered = TileKernels().run(graph, Context(CHIP))
    (causal,) = (node for node in lowered.nodes[0].attrs["body"].walk() if node.op == "tile.FillUpper")
    verdict = npulab.check(graph, edited(lowered, causal.name, diagonal=causal.attrs["diagonal"] + 1))
    assert (verdict.status, verdict.location.node) == ("different", "op")


def test_attention_stays_whole_where_a_nan_must_spread():
    result = npulab.optimize(one_op("Attention", *heads(5, 7), is_causal=1), to="tile", special_values=True)
    assert [node.op for node in result.graph.nodes] == ["Attention"]


def test_the_scores_of_700_tokens_never_reach_global_memory():
    graph = one_op("Attention", (1, 6, 700, 64), (1, 2, 700, 64), (1, 2, 700, 64), is_causal=1)
    seen = assert_runs_as_priced(graph, CHIP)
    peak = npulab.estimate(npulab.optimize(graph, to="tile", check=False).graph).peak_bytes["gm"]
    assert seen.workspace_bytes and peak + seen.workspace_bytes < 6 * 700 * 700 * 4 / 2


def test_a_chain_of_convolutions_in_blocked_layouts():
    rng, b = np.random.default_rng(0), npulab.GraphBuilder()
    weights = [rng.normal(size=shape).astype(np.float32) / 4 for shape in ((19, 5, 3, 3), (19, 1, 3, 3), (19, 7, 4, 4))]
    x = b.op("Relu", b.op("Conv", b.input("x", "float32", (2, 5, 13, 11)), weights[0], pads=(1, 1, 1, 1)))
    x = b.op("Conv", x, weights[1], group=19, strides=(2, 2))
    graph = b.build(y=b.op("ConvTranspose", x, weights[2], strides=(2, 2), pads=(1, 1, 1, 1)))
    lowered, seen, priced = lowered_by_every_pass(graph, check=True)
    assert [each.name in seen for each in priced.kernels if each.kind == "convolution"] == [True] * 3
    assert {"NC1HWC0", "FRACTAL_Z"} <= {value.type.format for name in seen for value in lowered.node(name).operands}
