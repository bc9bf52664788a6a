"""Checks of graphs whose weights have no data."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab import GraphBuilder, TensorType
from npulab.equiv import tuning
from npulab.ir.analysis.inference import map_values
from npulab.ir.analysis.weights import without_weights
from npulab.ir.core import marks

LAYERS = 6


def weights(*shapes, dtype="float32"):
    b = GraphBuilder()
    return [b.constant(TensorType(dtype, shape), name=f"w{number}") for number, shape in enumerate(shapes)]


def plain(b, x, up, gain, layer):
    return b.op("Mul", b.op("Relu", b.op("MatMul", x, up, name=f"up{layer}")), gain, name=f"gated{layer}")


def stack(held, block=plain, only=None, join="Add"):
    """Residual layers. `only` names the one that has this block and this join; otherwise all do."""
    b = GraphBuilder()
    x = b.input("x", held[0].dtype, (3, held[0].shape[0]))
    for layer, (up, gain) in enumerate(zip(held[::2], held[1::2])):
        is_chosen = only in (None, layer)
        y = (block if is_chosen else plain)(b, b.op("Tanh", x, name=f"squashed{layer}"), up, gain, layer)
        x = b.op(join if is_chosen else "Add", x, y, name=f"residual{layer}")
    return b.build(y=x)


@pytest.fixture(params=[16, 2**12], ids=["whole", "factored"])
def held(request):
    return weights(*[(request.param, request.param), (request.param,)] * LAYERS)


@pytest.fixture
def small():
    return weights(*[(16, 16), (16,)] * LAYERS)


def as_gemm(b, x, up, gain, layer):
    product = b.op("Gemm", x, b.op("Transpose", up), transB=1, name=f"up{layer}")
    return b.op("Mul", b.op("Relu", product), gain, name=f"gated{layer}")


def test_like_regions_are_decided_once(held):
    verdict = npulab.check(stack(held), stack(held, as_gemm))
    assert verdict.status == "equivalent" and not verdict.proved and verdict.to_dict()["made_up_weights"]
    assert (verdict.coverage.regions, verdict.coverage.distinct_regions) == (LAYERS, 1)
    assert "made-up weights" in verdict.reason


def test_names_need_not_match(small):
    renamed = map_values(stack(small, as_gemm), lambda v: v if v.name in "xy" else replace(v, name=f"{v.name}'"))
    assert npulab.check(stack(small), renamed).coverage.distinct_regions == 1


def test_the_same_structure_needs_no_weights(small):
    verdict = npulab.check(stack(small), stack(small))
    assert verdict.proved and not verdict.made_up_weights


def transposed(b, x, up, gain, layer):
    return plain(b, x, b.op("Transpose", up), gain, layer)


def gain_first(b, x, up, gain, layer):
    """Right only for gains that are not negative."""
    return b.op("Relu", b.op("Mul", b.op("MatMul", x, up, name=f"up{layer}"), gain), name=f"gated{layer}")


def without_gain(b, x, up, gain, layer):
    return b.op("Relu", b.op("MatMul", x, up, name=f"up{layer}"), name=f"gated{layer}")


@pytest.mark.parametrize("change", [{"join": "Sub"}, {"block": transposed}])
def test_a_fault_in_one_layer_is_confirmed_and_located(held, change):
    verdict = npulab.check(stack(held), stack(held, only=4, **change))
    assert verdict.status == "different" and "made-up weights" in verdict.reason
    assert verdict.location.node in (("residual4",) if "join" in change else ("transpose", "up4"))
    first, second = (npulab.run(graph, verdict.counterexample)["y"] for graph in verdict.graphs)
    assert np.abs(first - second).max() > 0.1


@pytest.mark.parametrize("block", [gain_first, without_gain])
def test_made_up_gains_are_not_ones_or_positive(small, block):
    assert npulab.check(stack(small), stack(small, block, only=0)).status == "different"


@pytest.mark.parametrize("places", [(2, 8), (3, 9)])
def test_swapped_weights_are_caught(small, places):
    swapped = list(small)
    swapped[places[0]], swapped[places[1]] = small[places[1]], small[places[0]]
    verdict = npulab.check(stack(small), stack(swapped))
    assert verdict.status == "different" and verdict.location.node in ("up1", "gated1")
    assert len(npulab.reduce(stack(small), stack(swapped), verdict).after.nodes) < 4


def test_a_wrong_layer_does_not_hide_among_right_ones(small):
    def mostly_right(b, x, up, gain, layer):
        return as_gemm(b, x, small[0] if layer == 5 else up, gain, layer)

    assert npulab.check(stack(small), stack(small, mostly_right)).location.before_node == "up5"


def test_regions_with_other_constants_are_not_alike(small):
    def halved(b, x, up, gain, layer):
        return plain(b, b.op("Div", x, 2.0, name=f"half{layer}"), up, gain, layer)

    def rewritten(b, x, up, gain, layer):
        return plain(b, b.op("Mul", x, 0.5 if layer < 5 else 0.51, name=f"half{layer}"), up, gain, layer)

    assert npulab.check(stack(small, halved), stack(small, rewritten)).location.node == "half5"


def test_a_weight_from_nowhere_is_inconclusive(small):
    (stranger,) = weights((16, 16))
    for other in (stranger, replace(stranger, identity=None, data=np.ones((16, 16), np.float32))):
        verdict = npulab.check(stack(small), stack([other, *small[1:]]))
        assert verdict.status == "inconclusive" and "'w0'" in verdict.reason


def test_a_change_that_later_ops_undo_is_no_fault(small):
    def negated_twice(b, x, up, gain, layer):
        product = b.op("MatMul", b.op("Neg", x), up, name=f"up{layer}")
        return b.op("Mul", b.op("Relu", b.op("Neg", product)), gain, name=f"gated{layer}")

    assert npulab.check(stack(small), stack(small, negated_twice)).status == "equivalent"


def test_the_ops_before_a_region_confine_it_but_weights_do_not(small):
    def clipped(place, limit):
        def block(b, x, up, gain, layer):
            x = b.op("Clip", x, -limit, limit) if place == "before" else x
            y = b.op("MatMul", x, up, name=f"up{layer}")
            y = b.op("Clip", y, -limit, limit) if place == "behind" else y
            return b.op("Mul", b.op("Relu", y), gain, name=f"gated{layer}")

        return npulab.check(stack(small[:2]), stack(small[:2], block)).status

    assert clipped("before", 1.0) == "equivalent"
    assert clipped("behind", 5000.0) == "inconclusive"


def test_an_epsilon_behind_a_bias_is_confirmed_in_16_bits():
    table, bias, gain = weights((32, 16), (16,), (16,), dtype="bfloat16")

    def graph(epsilon):
        b = GraphBuilder()
        x = b.op("Add", b.op("Gather", table, b.input("ids", "int64", (5,))), bias)
        return b.build(y=b.op("RMSNormalization", x, gain, epsilon=epsilon))

    assert npulab.check(graph(1e-6), graph(1e-5)).status == "different"


def test_a_large_region_is_tried_with_an_empty_cache():
    """The last `past` rows are all rows where `past` is 0, as it is for every prompt."""
    (w,) = weights((9, 9))

    def graph(counts_back):
        b = GraphBuilder()
        x, past = b.input("x", "float32", ("new", 9)), b.input("past", "float32", ("past", 9))
        both = b.op("Concat", x, past, axis=0)
        start = b.op("Neg", b.op("Shape", past, end=1)) if counts_back else b.op("Shape", x, end=1)
        y = b.op("Add", x, b.op("ReduceSum", b.op("Slice", both, start, [2**62]), [0]))
        for _ in range(60):
            y = b.op("Neg", y) if counts_back else y
        return b.build(y=b.op("MatMul", y, w))

    verdict = npulab.check(graph(False), graph(True))
    assert verdict.status == "different" and not len(verdict.counterexample["past"])
    assert npulab.check(graph(False), graph(True), sizes={"past": (1, 9)}).status == "equivalent"


@pytest.mark.parametrize(
    ("op", "shape", "limit"), [("MatMul", (512, 512), 0.25), ("MatMul", (64, 64), 1.0), ("Mul", (512,), 50.0)]
)
def test_a_limit_on_a_weight_is_passed_by_outliers(op, shape, limit):
    (w,) = weights(shape)

    def graph(limited):
        b = GraphBuilder()
        return b.build(y=b.op(op, b.input("x", "float32", (2, shape[0])), limited(b)))

    clipped = graph(lambda b: b.op("Clip", w, -limit, limit))
    halved = graph(lambda b: b.op("Mul", b.op("Min", b.op("Mul", w, 0.5), limit / 2), 2.0))
    for wrong in clipped, halved:
        verdict = npulab.check(graph(lambda b: w), wrong)
        assert verdict.status == "different"
        assert not np.allclose(*(npulab.run(each, verdict.counterexample)["y"] for each in verdict.graphs))
    assert npulab.check(clipped, graph(lambda b: b.op("Max", b.op("Min", w, limit), -limit))).status == "equivalent"


def test_a_weight_that_is_a_mask_gets_zeros():
    (mask,) = weights((12, 12))

    def graph(is_masked):
        b = GraphBuilder()
        x = b.input("x", "float32", (12, 12))
        return b.build(y=b.op("Where", b.op("Cast", mask, to="bool"), x, 0.0) if is_masked else b.op("Identity", x))

    assert npulab.check(graph(True), graph(False)).status != "equivalent"


def test_a_fold_is_checked_by_its_recipe(small, tmp_path):
    graph = stack(small, transposed)
    result = npulab.optimize(graph, ["fold-constants"], strict=True)
    assert "Transpose" not in {node.op for node in result.graph.nodes}
    npulab.save(result.graph, tmp_path / "folded.npug")
    assert npulab.check(graph, npulab.load(tmp_path / "folded.npug")).proved
    assert npulab.check(stack(small), result.graph).status == "different"
    assert (
        npulab.check(graph, map_values(result.graph, lambda value: replace(value, marks={}))).status == "inconclusive"
    )


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose", "Gemm"])
def test_the_recipe_of_an_affine_fold_gives_what_the_fold_computes(layer):
    rng, b = np.random.default_rng(0), GraphBuilder()
    x, w = ((2, 80), (80, 80)) if layer == "Gemm" else ((1, 80, 2, 2), (80, 40, 1, 1))
    rows = iter(rng.uniform(0.5, 2, (7, 80)).astype(np.float32))
    attrs = {"beta": 0.5, "transB": 1} if layer == "Gemm" else {"group": 2}
    y = b.op(layer, b.input("x", "float32", x), rng.standard_normal(w, np.float32), next(rows), **attrs)
    y = b.op("BatchNormalization", y, *(next(rows) for _ in range(4)))
    y = b.op("Sub", b.op("Div", y, next(rows).reshape(80, *[1] * (len(x) - 2))), np.float32(3))
    result = npulab.optimize(without_weights(b.build(y=y)), ["fold-affine"], strict=True)
    assert [node.op for node in result.graph.nodes] == [layer] and result.verdict.made_up_weights


def dense_and_cut(dtype, build):
    """`build(b, x, w, v)` on factored weights, against NumPy on the matrices that their factors make."""
    from npulab.equiv.weightless.draws import with_draws
    from npulab.equiv.weightless.filling import filled

    b, (w, v) = GraphBuilder(), weights((2, 320, 288), (2, 320, 288), dtype=dtype)
    eye = b.constant(np.eye(320), dtype)
    product = "MatMul" if dtype == "float32" else "MatMulInteger"
    graph = b.build(b.op(product, eye, w), b.op(product, eye, v), build(b, w, v))
    made = filled(*with_draws(graph, graph), seed=0).before
    assert all(value.shape != w.shape for value in made.constants.values())
    return npulab.run(made, {}).values()


def times(b, w):
    return b.op("MatMul", np.eye(w.shape[-2], dtype=np.float32), w)


ROW, COLUMN = np.arange(288, dtype=np.float32) / 99, np.arange(320, dtype=np.float32)[:, None] / 99


@pytest.mark.parametrize(
    "build, expected",
    [
        (lambda b, w, v: times(b, b.op("Transpose", w, perm=(0, 2, 1))), lambda w, v: w.transpose(0, 2, 1)),
        (lambda b, w, v: times(b, b.op("Mul", COLUMN, b.op("Mul", w, ROW))), lambda w, v: COLUMN * w * ROW),
        (lambda b, w, v: times(b, b.op("Slice", w, [5], [99], [1])), lambda w, v: w[:, 5:99]),
        (lambda b, w, v: times(b, b.op("Split", w, axis=-1, num_outputs=2)[1]), lambda w, v: w[..., 144:]),
        (lambda b, w, v: b.op("Gather", b.op("Gather", w, 1), [7, 3]), lambda w, v: w[1, [7, 3]]),
        *(
            (
                lambda b, w, v, axis=axis: times(b, b.op("Concat", w, v, axis=axis)),
                lambda w, v, axis=axis: np.concatenate([w, v], axis),
            )
            for axis in range(3)
        ),
        (
            lambda b, w, v: b.op("Gemm", ROW[:, None], b.op("Gather", w, 0), COLUMN.T, transA=1, transB=1, beta=2.0),
            lambda w, v: ROW[None] @ w[0].T + 2 * COLUMN.T,
        ),
    ],
)
def test_each_op_on_factors_is_that_op_on_their_product(monkeypatch, build, expected):
    monkeypatch.setattr(tuning, "WHOLE_WEIGHTS", 0)
    w, v, result = dense_and_cut("float32", build)
    assert 0.5 < w.std() * 320**0.5 < 2 and not np.allclose(w, v)
    np.testing.assert_allclose(result, expected(w, v), atol=1e-4)


def test_factored_codes_stay_codes(monkeypatch):
    monkeypatch.setattr(tuning, "WHOLE_WEIGHTS", 0)
    w, _, _ = dense_and_cut("int8", lambda b, w, v: b.op("Shape", w))
    assert 100 < np.abs(w).max() <= 127


def test_a_matrix_of_16_gib_is_never_formed():
    held = weights((2**16, 2**16), (2**16,))
    assert npulab.check(stack(held), stack(held, join="Sub")).status == "different"


def test_symbols_can_be_given_sizes_for_lowering():
    b, (w,) = GraphBuilder(), weights((9, 9))
    graph = b.build(y=b.op("Neg", b.op("Relu", b.op("MatMul", b.input("x", "float32", ("rows", 9)), w))))
    assert npulab.optimize(graph, to="kernel", shapes={"rows": 2}, strict=True).verdict


def test_a_weight_that_must_be_whole_and_does_not_fit_is_inconclusive():
    (w,) = weights((2**15, 2**15))

    def graph(op):
        b = GraphBuilder()
        return b.build(y=b.op("MatMul", b.input("x", "float32", (1, 2**15)), b.op(op, w)))

    verdict = npulab.check(graph("Abs"), graph("Relu"))
    assert verdict.status == "inconclusive" and "'w0'" in verdict.reason


def test_weights_in_branches_are_told_apart():
    first, second = weights((9, 9), (9, 9))

    def graph(w, op="MatMul"):
        def branch(compute):
            b = GraphBuilder()
            return b.build(compute(b, b.input("x", "float32", (2, 9))))

        b = GraphBuilder()
        x, flag = b.op("MatMul", b.input("x", "float32", (2, 9)), second), b.input("flag", "bool", ())
        bodies = {
            "then_branch": branch(lambda b, x: b.op(op, x, w)),
            "else_branch": branch(lambda b, x: b.op("Neg", x)),
        }
        return b.build(y=b.op("If", flag, b.op("MatMul", x, first), **bodies))

    assert npulab.check(graph(first), graph(first, "Gemm")).status == "equivalent"
    assert npulab.check(graph(first), graph(second)).status == "different"


def test_a_second_graph_that_refuses_a_size_is_different():
    (w,) = weights((9, 9))

    def graph(rows):
        b = GraphBuilder()
        return b.build(y=b.op("MatMul", b.input("x", "float32", (rows, 9)), w))

    assert npulab.check(graph("rows"), graph(2)).difference.kind == "signature"


def test_a_memory_plan_is_checked_by_its_addresses(held):
    planned = npulab.optimize(stack(held), to="device", strict=True).graph
    offset = planned.values["residual2"].marks[marks.OFFSET]
    wrong = map_values(planned, lambda v: replace(v, marks={marks.OFFSET: offset}) if v.name == "up3" else v)
    assert npulab.check(planned, wrong).difference.kind == "memory"


def test_a_transpose_cannot_go_without_a_task():
    (w,) = weights((9, 9))

    def graph(**marked):
        b = GraphBuilder(level="device")
        return b.build(y=b.op("Neg", b.op("Transpose", b.op("MatMul", b.input("x", "float32", (9, 9)), w), **marked)))

    aliased = graph(marks={marks.NO_TASK: True, marks.OUTPUT_REUSES_INPUT: True})
    assert npulab.check(graph(), aliased).difference.kind == "memory"


def test_optimize_stops_a_wrong_pass_and_checks_a_right_one():
    def to_sub(graph):
        last = [node for node in graph.nodes if node.op == "Add"][-1]
        return replace(graph, nodes=[replace(node, op="Sub") if node is last else node for node in graph.nodes])

    graph = npulab.load("demo:transformer", weights=False)
    result = npulab.optimize(graph, strict=True)
    assert result.verdict.status == "equivalent" and "made-up weights" in str(result)
    with pytest.raises(npulab.EquivalenceError, match="made-up weights"):
        npulab.optimize(graph, [to_sub])
