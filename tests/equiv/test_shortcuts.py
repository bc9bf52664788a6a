"""What the checker leaves out to save time must hide no fault."""

import numpy as np
import pytest
from replay import replays

import npulab
from npulab.equiv import tuning
from npulab.frontends.onnx import to_onnx


def assert_caught(before, after, **options):
    verdict = npulab.check(before, after, **options)
    assert verdict.status == "different", verdict
    assert replays(to_onnx(before), to_onnx(after), verdict.counterexample)


def trials_of(before, after):
    lines = []
    assert npulab.check(before, after, progress=lines.append)
    return len(lines)


def layers(count, layer):
    """`layer(b, x, weight, number)` on the result of a Tanh, so that no region reads a graph input."""
    b, rng = npulab.GraphBuilder(), np.random.default_rng(0)
    x = b.input("x", "float32", ("rows", 32))
    for number in range(count):
        weight = rng.uniform(0.5, 1, 32).astype(np.float32)
        x = layer(b, b.op("Tanh", b.op("MatMul", x, rng.normal(0, 0.2, (32, 32)).astype(np.float32))), weight, number)
    return b.build(y=x)


def scaled(b, x, weight, number):
    return b.op("Div", b.op("Mul", x, weight), 3.0)


def test_like_layers_take_far_fewer_trials_than_unlike_ones():
    def model(is_rewritten, step):
        def layer(b, x, weight, number):
            divisor = 3.0 + step * number
            return b.op("Mul", x, 1 / divisor) if is_rewritten else b.op("Div", x, divisor)

        return layers(8, layer)

    like, unlike = (trials_of(model(False, step), model(True, step)) for step in (0, 0.1))
    assert like < unlike / 2


@pytest.mark.parametrize("wrong", [0, 3, 7])
def test_a_slightly_wrong_constant_in_one_of_many_like_layers(wrong):
    def rewritten(b, x, weight, number):
        return b.op("Mul", b.op("Div", x, 3.0001 if number == wrong else 3.0), weight)

    assert_caught(layers(8, scaled), layers(8, rewritten))


def with_one(number):
    return np.r_[number, np.full(31, 0.5)]


@pytest.mark.parametrize(
    ("old", "new", "harmless", "harmful"),
    [
        (
            lambda b, x, w: b.op("Min", b.op("Min", x, 6.0), w),
            lambda b, x, w: b.op("Min", x, w),
            with_one(5),
            with_one(9),
        ),
        (
            lambda b, x, w: b.op("Div", b.op("Mul", x, w), w * 1.3),
            lambda b, x, w: b.op("Mul", b.op("Div", x, w * 1.3), w),
            with_one(0.7),
            with_one(1e-36),
        ),
    ],
    ids=["a cap above the limit", "a tiny divisor"],
)
def test_a_rewrite_that_is_right_for_the_weights_of_all_layers_but_the_last(old, new, harmless, harmful):
    def model(compute, weights):
        b, rng = npulab.GraphBuilder(), np.random.default_rng(0)
        x = b.input("x", "float32", ("rows", 32))
        for weight in weights:
            product = b.op("MatMul", x, rng.normal(0, 0.1, (32, 32)).astype(np.float32))
            x = b.op("Add", x, compute(b, product, weight.astype(np.float32)))
        return b.build(y=x)

    assert npulab.check(model(old, [harmless] * 2), model(new, [harmless] * 2))
    assert_caught(model(old, [harmless, harmful]), model(new, [harmless, harmful]))


def test_other_rewrites_take_no_probes_from_a_region():
    def model(is_rewritten):
        b = npulab.GraphBuilder()
        x = b.input("x", "float32", ("rows", 32))
        doubled = b.op("Mul", x, 2.0)
        y = b.op("Relu", doubled) if is_rewritten else b.op("Clip", doubled, 0.0, 1e6)
        for divisor in range(3, 13):
            x = b.op("Tanh", b.op("Cos", b.op("Sin", x)))
            x = b.op("Mul", x, 1 / divisor) if is_rewritten else b.op("Div", x, float(divisor))
        return b.build(y=b.op("Neg", y), z=x)

    assert_caught(model(False), model(True))


def test_like_layers_in_float16_are_each_tried_with_their_own_weights():
    def model(is_regrouped):
        b = npulab.GraphBuilder()
        x, outputs = b.input("x", "float16", (4, 32)), {}
        for number, size in enumerate((1, 1, 100)):
            weight = np.random.default_rng(number).uniform(0.9 * size, size, 32).astype(np.float16)
            y = b.op("Clip", x, -1000.0 - number, 1000.0 + number)
            steps = [("Mul", weight), ("Div", 1024.0)]
            for op, operand in steps if is_regrouped else reversed(steps):
                y = b.op(op, y, operand)
            outputs[f"y{number}"] = y
        return b.build(**outputs)

    verdict = npulab.check(model(False), model(True))
    assert (verdict.status, verdict.difference.name, verdict.difference.kind) == ("different", "y2", "overflow")


@pytest.fixture
def dear(monkeypatch):
    """Small graphs count as dear ones, whose images are cropped."""
    monkeypatch.setattr(tuning, "HEAVY_RUN", 1e-4)


def convolutions(shape, middle):
    b, rng = npulab.GraphBuilder(), np.random.default_rng(0)
    first, second = (rng.normal(0, 0.2, (16, size, 3, 3)).astype(np.float32) for size in (3, 16))
    x = b.op("Conv", b.input("x", "float32", shape), first, pads=[1, 1, 1, 1])
    return b.build(y=b.op("Relu", middle(b, x, second)))


def strided(**attrs):
    return lambda b, x, weight: b.op("Conv", x, weight, strides=[2, 2], **attrs)


def test_padding_that_is_right_for_the_only_image_size_raises_no_alarm(dear):
    same, explicit = strided(auto_pad="SAME_UPPER"), strided(pads=[0, 0, 1, 1])
    assert npulab.check(*(convolutions(("n", 3, 64, 64), each) for each in (same, explicit)))


def test_padding_that_is_wrong_for_other_image_sizes(dear):
    same, explicit = strided(auto_pad="SAME_UPPER"), strided(pads=[0, 0, 1, 1])
    graphs = [convolutions(("n", 3, "height", "width"), each) for each in (same, explicit)]
    assert_caught(*graphs, shapes={"x": (1, 3, 64, 64)})


@pytest.mark.parametrize("epsilon", [1e-5, 2e-5])
def test_a_fold_on_cropped_images_is_judged_as_sharply_as_on_whole_ones(dear, epsilon):
    scale, mean, variance = np.random.default_rng(1).uniform(0.5, 1, (3, 16)).astype(np.float32)

    def normalized(b, x, weight):
        return b.op("BatchNormalization", b.op("Conv", x, weight), scale, mean, mean, variance / 8, epsilon=1e-5)

    def folded(b, x, weight):
        factor = scale / np.sqrt(variance.astype(np.float64) / 8 + epsilon)
        bias = (mean - mean * factor).astype(np.float32)
        return b.op("Conv", x, (weight * factor[:, None, None, None]).astype(np.float32), bias)

    verdict = npulab.check(*(convolutions(("n", 3, 96, 96), each) for each in (normalized, folded)))
    assert verdict.status == ("equivalent" if epsilon == 1e-5 else "different")


def test_a_fault_far_from_the_corner_that_cropping_keeps(dear):
    def masked(b, x, weight):
        mask = np.ones((94, 94), np.float32)
        mask[60, 70] = 0.999
        return b.op("Mul", b.op("Conv", x, weight), mask)

    graphs = [convolutions(("n", 3, 96, 96), each) for each in (lambda b, x, w: b.op("Conv", x, w), masked)]
    assert_caught(*graphs)


def test_a_float16_convolution_that_overflows_once_its_scale_comes_after_it(dear):
    def model(scales_last):
        b, rng = npulab.GraphBuilder(), np.random.default_rng(0)
        first, second = (rng.normal(0, gain, (16, size, 3, 3)).astype(np.float16) for size, gain in ((3, 4), (16, 0.3)))
        x = b.op("Clip", b.op("Conv", b.input("x", "float16", (1, 3, 48, 48)), first), -2e4, 2e4)
        x = b.op("Mul", b.op("Conv", x, second), 0.125) if scales_last else b.op("Conv", b.op("Mul", x, 0.125), second)
        return b.build(y=b.op("Neg", x))

    verdict = npulab.check(model(False), model(True))
    assert (verdict.status, verdict.difference.kind) == ("different", "overflow")


def test_a_mask_that_only_earlier_ops_can_make():
    """Scaled by 8, the mask becomes minus infinity, and a row that is all masked has no softmax."""

    def model(scales_last):
        b = npulab.GraphBuilder()
        x, keep = b.input("x", "float32", ("rows", 16)), b.input("keep", "bool", ("rows", 16))
        mask = b.op("Where", keep, 0.0, np.finfo(np.float32).min)
        for _ in range(6):
            x = b.op("Tanh", b.op("Cos", b.op("Sin", b.op("Mul", x, 40.0))))
            early, late = (
                b.op("Add", b.op("Div", x, 8.0), mask),
                b.op("Div", b.op("Add", x, b.op("Mul", mask, 8.0)), 8.0),
            )
            x = b.op("Softmax", late if scales_last else early)
        return b.build(y=x)

    assert_caught(model(False), model(True))


def test_a_layer_that_is_right_only_for_its_own_operands_stands_for_no_other():
    def model(epsilon):
        b, rng = npulab.GraphBuilder(), np.random.default_rng(0)
        x, outputs = b.input("x", "float32", ("rows", 32)), {}
        for number in range(5):
            y = b.op("MatMul", x, rng.normal(0, 0.001, (32, 32)).astype(np.float32))
            y = b.op("Cos", b.op("Tanh", y)) if number < 4 else b.op("Mul", y, 1e6)
            squares = b.op("ReduceSum", b.op("Mul", y, y), [-1])
            norm = b.op("Sqrt", b.op("Add", squares, epsilon) if epsilon else squares)
            outputs[f"y{number}"] = b.op("Div", b.op("Mul", y, rng.uniform(0.5, 1, 32).astype(np.float32)), norm)
        return b.build(**outputs)

    assert_caught(model(1e-30), model(0))
