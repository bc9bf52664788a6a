"""All durations here are made up, by a chip with known coefficients."""

import numpy as np
import pytest

import npulab
from npulab.hw_model import Timed, calibrate, estimate, estimate_op, load_chip
from npulab.support.errors import InputError


def layers(width, depth):
    b = npulab.GraphBuilder()
    y = b.input("x", "float16", ("batch", width))
    for index in range(depth):
        y = b.op("Softmax", b.op("Relu", b.op("MatMul", y, b.input(f"w{index}", "float16", (width, width)))))
    return b.build(y=y)


def test_whole_models_fit_a_chip_and_give_its_interval():
    truth, rng = load_chip("910b2", cube_efficiency=0.5, cube_launch_us=20), np.random.default_rng(0)

    def runs(widths):
        for width in widths:
            for batch in 16, 256, 1024, 4096, 16384:
                graph, shapes = layers(width, 3), {"x": (batch, width)}
                yield graph, shapes, estimate(graph, truth, shapes).latency_us

    timed = [
        Timed(estimate(graph, "910b2", shapes), time * rng.lognormal(0, 0.1), model=str(shapes["x"][1]))
        for graph, shapes, time in runs([512, 1024, 2048, 3072, 4096, 8192])
    ]
    result = calibrate(chip="910b2", timed=timed)
    (errors,) = result.errors
    assert errors["kind"] == "model" and errors["median"] < 15
    fresh = [(estimate(graph, result.chip, shapes), time) for graph, shapes, time in runs([768, 1536, 2560, 6144])]
    inside = [np.digitize(time * rng.lognormal(0, 0.1, 100), cost.interval_us) == 1 for cost, time in fresh]
    assert 0.65 < np.mean(inside) < 0.95
    assert all(cost.interval_us[1] < 1.3 * cost.latency_us for cost, _ in fresh)
    # One kernel was never timed alone, so it does not get the error of whole models.
    (alone,) = estimate_op("Softmax", (4096, 4096), chip=result.chip).kernels
    assert "only within whole models" in alone.trust.reason and alone.trust.error > 0.3


def test_the_interval_widens_with_less_trust():
    def width(cost):
        low, high = cost.interval_us
        assert low < cost.latency_us < high
        return high / low

    square = (2048, 2048), (2048, 2048)
    measured, moved = (estimate_op("MatMul", *square, dtype="bfloat16", chip=chip) for chip in ("910b2", "910b4"))
    assert width(measured) < width(moved) < width(estimate_op("TopK", (64, 4096), [5]))


@pytest.mark.parametrize("duration", [0, -1, float("nan"), "5"])
def test_a_duration_must_be_one(duration):
    with pytest.raises(InputError, match="microseconds"):
        Timed(estimate_op("Relu", (64,)), duration)
