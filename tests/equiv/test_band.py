"""The noise band alone, on results that NumPy computes."""

import numpy as np
import pytest

from npulab.equiv.numeric.band import CLEAR, Results, against_band, is_close, relative_error

X = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)


def results(before, after, dtype=np.float32):
    x = X.astype(dtype)
    runs = before(x), after(x), before(x.astype(float)), after(x.astype(float))
    return Results(np.dtype(dtype), *(run.astype(float).ravel() for run in runs))


def norm(epsilon):
    return lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + x.dtype.type(epsilon))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_sum_in_another_order_is_inside(dtype):
    found = results(lambda x: x.cumsum(1)[:, -1], lambda x: x[:, ::-1].cumsum(1)[:, -1], dtype)
    assert found.visible.max() > 0
    assert against_band(found, []).excess is None


def test_a_wrong_epsilon_is_outside_though_it_is_smaller_than_a_usual_tolerance():
    found = results(norm(1e-6), norm(1e-5))
    assert np.allclose(found.before, found.after, rtol=1e-5)
    excess = against_band(found, []).excess
    assert excess.band < found.gap[excess.place]


def test_the_one_wrong_element_is_named():
    wrong = np.where(np.arange(X.size).reshape(X.shape) == 777, 0.01, 0)
    excess = against_band(results(np.tanh, lambda x: np.tanh(x) + wrong.astype(x.dtype)), []).excess
    assert (excess.place, excess.clarity >= CLEAR) == (777, True)


def test_a_gap_that_a_perturbed_constant_also_opens_is_inside():
    def shifted(constant):
        return lambda x: x + x.dtype.type(constant)

    folded = float(np.float32(1000.1)) - 1000
    found = results(shifted(folded), shifted(0.1))
    moved = shifted(folded + 2 * 1000 * 2.0**-23)(X.astype(float)).ravel(), found.wide_after
    assert against_band(found, []).excess is not None
    assert against_band(found, [moved]).excess is None


def test_perturbed_runs_are_not_made_where_the_floor_holds_everything():
    runs = iter([None])
    against_band(results(lambda x: x / 4, lambda x: x * 0.25), runs)
    assert list(runs) == [None]


def test_results_drowned_in_rounding_are_not_compared():
    drowned = results(lambda x: (x + x.dtype.type(1e9)) - x.dtype.type(1e9), lambda x: x)
    assert not against_band(drowned, []).is_sharp
    assert against_band(results(norm(1e-6), norm(1e-6)), []).is_sharp


def test_a_huge_mask_does_not_make_the_rest_close():
    masked = np.where(X > 1, np.float32(-1e9), X)
    assert is_close(masked, masked.copy())
    assert not is_close(masked, np.where(X > 1, masked, masked * np.float32(1.01)))


def test_the_relative_error():
    assert relative_error(np.array([1.0, np.nan, 3]), np.array([1.0, np.nan, 4])) == 0.25
    assert relative_error(np.array([1.0]), np.array([np.inf])) == relative_error(np.ones(2), np.ones(3)) == np.inf
