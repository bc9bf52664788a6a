"""`check`, `diff` and a conversion give one error at an output, and a mask there hides none of it."""

import numpy as np
import pytest

import npulab
from npulab.equiv.numeric.accuracy import output_error

rng = np.random.default_rng(0)
SCORES, NOISE = rng.standard_normal((2, 8, 32))
HIDDEN, FUTURE = rng.random((8, 32)) < 0.2, np.arange(32) > 24


def plain(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


MASKINGS = {
    "filled": lambda scores, huge: np.where(HIDDEN, huge, scores),
    "rounded": lambda scores, huge: np.where(HIDDEN, huge * (1 + 1e-3 * (scores != SCORES * 8)), scores),
    "added": lambda scores, huge: scores + HIDDEN * huge,
    "added twice": lambda scores, huge: scores + HIDDEN * huge + FUTURE * huge,
}


@pytest.mark.parametrize("huge", [-1e3, -1e4, -1e9, 1e9])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_drowns_no_error(masking, huge):
    exact, result = (MASKINGS[masking](scores, huge) for scores in (SCORES * 8, SCORES * 8 + NOISE))
    shown = np.abs(exact) < 100
    assert output_error(result, exact) == pytest.approx(plain(result[shown], exact[shown]))


@pytest.mark.parametrize(
    "exact",
    [
        SCORES * 1e5,
        np.exp(4 * SCORES),
        np.where(HIDDEN, 1, 1e-9),
        np.array([3e4, 9e3, 5.0]),
        np.uint8(9 + 200 * HIDDEN),
    ],
    ids=["large", "heavy tails", "certain", "few", "pixels"],
)
def test_without_a_mask_the_error_is_the_plain_one(exact):
    result = (exact + (1e-9 * (exact < 1) if exact.max() == 1 else 1)).astype(exact.dtype)
    assert output_error(result, exact) == pytest.approx(plain(result.astype(float), exact.astype(float)), rel=0.3)


def test_what_cannot_be_measured_is_not_called_exact():
    assert output_error(np.array([1, np.inf]), np.array([1.0, 2])) == np.inf
    assert output_error(np.array([1, np.nan, -np.inf]), np.array([2, np.nan, -np.inf])) == 0.5
    assert output_error(np.array([0, 1e-3]), np.zeros(2)) == 1


def masked_logits(dtype, huge=-1e4, offset=1000.0):
    weights = np.random.default_rng(1).standard_normal((32, 32)).astype(dtype) / 6
    b = npulab.GraphBuilder()
    x = b.op("Cast", b.input("x", "float32", (8, 32)), to=dtype)
    centred = b.op("Sub", b.op("Add", b.op("MatMul", x, weights), offset, name="up"), offset)
    logits = b.op("Where", b.input("hidden", "bool", (8, 32)), np.array(huge, dtype), b.op("MatMul", centred, weights))
    return b.build(y=b.op("Cast", logits, to="float32"))


FEEDS = {"x": SCORES.astype("float32"), "hidden": HIDDEN}


def shown_error(graph):
    return plain(*(npulab.run(each, FEEDS)["y"][~HIDDEN] for each in (graph, masked_logits("float32"))))


def test_a_diff_and_a_conversion_see_the_ruin_behind_a_mask():
    graph, half = masked_logits("float32"), masked_logits("float16")
    found = npulab.diff(graph, half, FEEDS)
    assert found.error == found.layers[-1].error == pytest.approx(shown_error(half)) and found.error > 0.1
    result = npulab.optimize(graph, [], False, precision="float16", inputs=FEEDS)
    assert result.precision.error == pytest.approx(shown_error(result.graph)) and result.precision.error < 5e-3
    assert "up" in result.precision.keep_list and result.precision.narrow_products == 2


def test_a_diff_says_where_only_the_size_of_a_mask_is_off():
    found = npulab.diff(masked_logits("float32", -1e9, 0.0), masked_logits("float16", -6e4, 0.0), FEEDS)
    assert found.error > 0.99 and "its mask has another size" in found.notes[0]
