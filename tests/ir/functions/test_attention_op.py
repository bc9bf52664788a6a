"""ONNX's Attention as a record of the IR, against onnxruntime and ONNX's reference."""

import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.ir import GraphBuilder, Trait, has_trait
from npulab.ir.formats.opset import allowing_opset

HEADS = [("b", 4, "s", 8), ("b", 2, "t", 8), ("b", 2, "t", 6)]
SEQUENCES = [("b", "s", 32), ("b", "t", 16), ("b", "t", 12)]
PAST = [("b", 2, "p", 8), ("b", 2, "p", 6)]
SIZES = {"b": 2, "s": 3, "t": 5, "p": 4, "all": 9, "h": 4, "g": 2, "d": 8}


def built(*shapes, **attrs):
    b = GraphBuilder()
    typed = [each if each is None or isinstance(each, list) else ["float32", each] for each in shapes]
    results = b.op("Attention", *(each and b.input(f"x{at}", *each) for at, each in enumerate(typed)), **attrs)
    return b.build(*(results if isinstance(results, tuple) else [results]))


def feeds_of(graph):
    rng = np.random.default_rng(0)
    shapes = {value: [SIZES.get(str(size), size) for size in value.shape] for value in graph.inputs}
    return {
        value.name: (rng.normal(size=shape) if value.dtype.kind == "f" else rng.integers(0, 3, shape)).astype(
            value.dtype
        )
        for value, shape in shapes.items()
    }


@pytest.mark.parametrize(
    ("shapes", "attrs", "opset"),
    [
        (HEADS, {"is_causal": 1}, 23),
        ([("b", "h", "s", "d"), ("b", "g", "t", "d"), ("b", "g", "t", 6)], {}, 23),
        ([*SEQUENCES, ["bool", ("s", "t")]], {"q_num_heads": 4, "kv_num_heads": 2, "softcap": 1.5}, 23),
        ([*HEADS, ("s", "all"), *PAST], {"is_causal": 1, "outputs": 4, "qk_matmul_output_mode": 3, "scale": 0.2}, 24),
        ([*HEADS, ("s", 4), None, None, ["int64", ("b",)]], {"is_causal": 1}, 24),
        (HEADS, {"left_window_size": 1, "right_window_size": 2}, 25),
    ],
)
def test_it_is_saved_as_the_op_or_in_an_older_opset_as_its_body(shapes, attrs, opset):
    graph = built(*shapes, **attrs)
    model, old, feeds = to_onnx(graph), to_onnx(allowing_opset(graph, 18)), feeds_of(graph)
    assert ([node.op_type for node in model.graph.node], model.opset_import[0].version) == (["Attention"], opset)
    assert old.opset_import[0].version == 18 and not old.functions
    (loaded,) = npulab.load(model).nodes
    assert has_trait(loaded, Trait.ATTENTION) and loaded.outputs[0].shape == graph.outputs[0].shape
    wanted = ReferenceEvaluator(model).run(None, feeds)
    for found in (
        npulab.run(graph, feeds).values(),
        onnxruntime.InferenceSession(old.SerializeToString()).run(None, feeds),
    ):
        for each, reference in zip(found, wanted, strict=True):
            np.testing.assert_allclose(each, reference, atol=1e-5)


def test_opset_23_broadcasts_a_mask_of_one_column_and_later_ones_pad_it():
    model = to_onnx(graph := built(*HEADS, ("s", 1)))
    feeds = feeds_of(graph)
    (padded,) = npulab.run(npulab.load(model), feeds).values()
    np.testing.assert_allclose(padded[:, 0, 0], feeds["x2"][:, 0, 0], atol=1e-6)
    model.opset_import[0].version = 23
    (broadcast,) = npulab.run(older := npulab.load(model), feeds).values()
    del feeds["x3"]
    np.testing.assert_allclose(broadcast, *npulab.run(built(*HEADS), feeds).values(), atol=1e-5)
    assert to_onnx(allowing_opset(older, 25)).opset_import[0].version == 23


def test_like_layers_share_a_body_that_holds_no_mask():
    first, second = (built(*[(1, 2, 4096, 8)] * 3, is_causal=1).nodes[0].decomposition for _ in range(2))
    assert first is second and max(value.data.size for value in first.constants.values()) <= 4


@pytest.mark.parametrize(
    ("shapes", "attrs", "message"),
    [
        (SEQUENCES, {}, "need q_num_heads"),
        ([("b", 3, "s", 8), *HEADS[1:]], {}, "3 heads cannot share 2"),
        ([*HEADS, None, PAST[0]], {}, "go together"),
        ([SEQUENCES[0], *HEADS[1:]], {}, "rank 3"),
    ],
)
def test_operands_that_do_not_fit_are_refused(shapes, attrs, message):
    with pytest.raises(npulab.NpulabError, match=message):
        built(*shapes, **attrs)
