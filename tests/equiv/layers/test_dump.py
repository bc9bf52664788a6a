"""Right devices raise no alarm, and wrong ones are located. The devices are NumPy and onnxruntime."""

import csv
import json
import tracemalloc
from collections.abc import Mapping

import numpy as np
import onnx
import pandas
import pytest
from dumps import from_onnxruntime, narrowed, thinned
from onnx_oracle import parse
from op_cases import case, expected_results, graph_of
from op_families import DATA_SIZED, FAMILIES
from pictures import ODD_NAMES, Page, oddly_named
from scipy.special import erf

import npulab

rng = np.random.default_rng(0)
X = rng.standard_normal((24, 64), np.float32)
W, V = (rng.standard_normal(shape, np.float32) / 8 for shape in ((64, 96), (96, 64)))
BIAS = rng.standard_normal(96, np.float32)
ROOT_2 = np.float32(2**0.5)


def block():
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", ("rows", 64))
    h = b.op("Add", b.op("MatMul", x, W, name="up"), BIAS, name="biased")
    gate = b.op("Add", b.op("Erf", b.op("Div", h, ROOT_2, name="scaled"), name="erf"), 1.0, name="gate")
    active = b.op("Relu", b.op("Mul", h, gate, name="gated"), name="active")
    total = b.op("Add", b.op("MatMul", active, V, name="down"), x, name="total")
    centred = b.op("Sub", total, b.op("ReduceMean", total, [1], name="mean"), name="centred")
    return b.build(b.op("Softmax", centred, name="y"))


BLOCK = block()


def device(dtype="float32", each_op=True, product=np.matmul, x=X, **faults):
    """It rounds its weights, and goes on with each rounded result or with a wider one. A fault changes one result."""
    tensors = {"x": x}

    def stored(array):
        return np.asarray(array).astype(dtype).astype(np.float32)

    def gives(name, array):
        array = faults.get(name, np.float32)(array)
        tensors[name] = array.astype(dtype)
        return stored(array) if each_op else array

    with np.errstate(all="ignore"):
        h = gives("biased", gives("up", product(stored(x), stored(W))) + stored(BIAS))
        gate = gives("gate", gives("erf", erf(gives("scaled", h * stored(1 / ROOT_2)))) + 1)
        active = gives("active", np.maximum(gives("gated", h * gate), 0))
        total = gives("total", gives("down", product(active, stored(V))) + stored(x))
        centred = gives("centred", total - gives("mean", total.mean(1, keepdims=True)))
        gives("y", np.exp(centred) / np.exp(centred).sum(1, keepdims=True))
    return tensors


def only(tensors, *names):
    return {name: tensors[name] for name in ("x", *names)}


def not_ok(verdict):
    return {row.value: row.verdict for row in verdict.layers if row.verdict != "ok"}


def negatives_first(a, b):
    """One by one, in the order whose partial sums grow largest."""
    return np.cumsum(np.sort(a[:, :, None] * b, 1), 1, dtype=np.float32)[:, -1]


@pytest.mark.parametrize("each_op", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_right_device_is_equivalent_however_little_it_dumps(dtype, each_op):
    tensors = device(dtype, each_op, negatives_first)
    for dump in tensors, only(tensors, "active", "total"), only(tensors, "erf", "mean", "y"), only(tensors, "y"):
        verdict = npulab.check_dump(BLOCK, dump)
        assert isinstance(verdict, npulab.Verdict) and verdict.status == "equivalent", verdict
        assert len(verdict.layers) == len(dump) - 1 and not not_ok(verdict)


def test_an_element_at_a_relus_edge_raises_no_alarm():
    x = np.random.default_rng(1).standard_normal((2048, 64), np.float32)
    assert npulab.check_dump(BLOCK, only(device("bfloat16", x=x), "active"))


def changed(place, change):
    def fault(array):
        array = array.copy()
        array[place] = change(array[place])
        return array

    return fault


@pytest.mark.parametrize(
    ("dtype", "name", "fault", "told"),
    [
        ("float32", "up", changed((5, 7), lambda x: x + 1e-4), "up[5, 7] is"),
        ("float16", "up", changed((5, 7), lambda x: x + 0.03), "up[5, 7] is"),
        ("float16", "down", changed(np.s_[16:, 48:], lambda x: 0), "all in [16:24, 48:64]"),
        ("float32", "scaled", lambda x: x * 1.001, "scaled["),
        ("float16", "down", lambda x: x * 1.01, "down["),
        ("float32", "down", lambda x: x.astype("float16").astype("float32"), "down["),
        ("float16", "gated", changed((0, 0), lambda x: np.nan), "gated[0, 0] is nan"),
    ],
)
def test_a_fault_is_located_and_condemns_no_later_layer(dtype, name, fault, told):
    verdict = npulab.check_dump(BLOCK, device(dtype, **{name: fault}))
    assert (verdict.status, verdict.location.node, verdict.suspects) == ("different", name, (name,))
    assert not_ok(verdict) == {name: "different"} and told in verdict.reason
    assert np.array_equal(verdict.counterexample["x"], X)


def test_two_faults_are_both_found():
    verdict = npulab.check_dump(BLOCK, device(up=lambda x: x * 1.001, mean=lambda x: x * 64 / 63))
    assert not_ok(verdict) == {"up": "different", "mean": "different"} and verdict.location.node == "up"


def test_in_a_sparse_dump_the_nodes_behind_the_wrong_tensor_are_suspects():
    verdict = npulab.check_dump(BLOCK, only(device(scaled=lambda x: x * 1.001), "biased", "active", "total", "y"))
    assert not_ok(verdict) == {"active": "different"}
    assert verdict.suspects == ("scaled", "erf", "gate", "gated", "active")


def test_a_fault_that_two_dumped_tensors_share_counts_once():
    verdict = npulab.check_dump(BLOCK, only(device(down=lambda x: x * 1.01), "active", "mean", "centred", "y"))
    assert not_ok(verdict) == {"mean": "different", "centred": "follows"}


def root_mean_square():
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", (24, 64))
    mean = b.op("ReduceMean", b.op("Mul", x, x, name="square"), [1], name="mean")
    return b.build(b.op("Div", x, b.op("Sqrt", mean, name="root"), name="y"))


@pytest.mark.parametrize("end", [np.inf, 65504], ids=["to infinity", "saturating"])
def test_an_overflow_is_located_whether_or_not_it_was_dumped(end):
    x = changed((3, 3), lambda x: 1000)(X).astype("float16")
    square = np.minimum(x.astype("f") ** 2, end)
    square = np.where(square > 65504, np.inf, square).astype("float16")
    mean = square.mean(1, keepdims=True)
    tensors = {"x": x, "square": square, "mean": mean, "root": np.sqrt(mean), "y": x / np.sqrt(mean)}
    full, sparse = (npulab.check_dump(root_mean_square(), each) for each in (tensors, only(tensors, "y")))
    assert not_ok(full) == {"square": "overflow"} and not_ok(sparse) == {"y": "overflow"}
    assert full.location.node == sparse.location.node == "square"
    assert full.layers[0].overflow + full.layers[0].saturated == 1 / x.size


def test_a_kernel_may_be_wider_inside_than_its_dump():
    x = (X * 1000).astype("float16")
    y = x / np.sqrt((x.astype("f") ** 2).mean(1, keepdims=True))
    assert npulab.check_dump(root_mean_square(), {"x": x, "y": y.astype("float16")})


@pytest.mark.parametrize("stand_in", [-np.inf, -65504, -1e4])
def test_any_narrow_form_of_a_mask_is_right_but_a_leak_is_not(stand_in):
    b = npulab.GraphBuilder()
    x, keep = b.input("x", "float32", (24, 64)), b.input("keep", "float32", (64,))
    mask = b.op("Mul", b.op("Sub", 1.0, keep), np.finfo("f").min, name="mask")
    graph = b.build(b.op("Softmax", b.op("Add", x, mask, name="scores"), name="y"))

    def check(length, *left_out):
        mask = np.where(np.arange(64) < length, 0, stand_in).astype("f")
        tensors = {"x": X, "keep": np.float32(np.arange(64) < 40), "mask": mask, "scores": X + mask}
        tensors["y"] = np.exp(X + mask) / np.exp(X + mask).sum(1, keepdims=True)
        return npulab.check_dump(graph, {k: v for k, v in narrowed(tensors).items() if k not in left_out})

    assert not not_ok(check(40)) and not not_ok(check(40, "mask", "scores"))
    assert not_ok(check(41)) == {"mask": "different"} and not_ok(check(41, "mask", "scores")) == {"y": "different"}


def test_a_flip_on_a_rounding_is_no_fault_but_another_rounding_is():
    b = npulab.GraphBuilder()
    h = b.op("MatMul", b.input("x", "float32", (24, 64)), W, name="h")
    steps = b.op("QuantizeLinear", h, np.float32(0.03), np.int8(0), name="steps")
    graph = b.build(steps, b.op("Greater", h, 0.3, name="above"), b.op("ArgMax", h, axis=1, name="top"))
    h = (X.astype("e").astype("f") @ W.astype("e").astype("f")).astype("e")

    def dump(rounded):
        steps = rounded(h.astype("f") / 0.03).clip(-128, 127).astype("int8")
        return {"x": X.astype("e"), "steps": steps, "above": h > 0.3, "top": h.argmax(1)[:, None].astype("int32")}

    right = npulab.check_dump(graph, dump(np.rint))
    assert right and right.layers[0].added > 0
    assert not_ok(npulab.check_dump(graph, dump(np.trunc))) == {"steps": "different"}


def test_integers_must_match_to_the_last_digit():
    b = npulab.GraphBuilder()
    graph, x = b.build(b.op("Add", b.input("x", "int64", (3,)), 1, name="y")), np.int64([1, 2, 2**60])
    assert npulab.check_dump(graph, {"x": x, "y": x + 1})
    assert npulab.check_dump(graph, {"x": x, "y": x + np.int64([1, 1, 0])}).difference.index == (2,)


def test_a_loop_rounds_in_every_round():
    model = parse(
        18,
        """g (float[24,64] x) => (float[24,64] y) { n = Constant<value = int64 {100}>()
        y = Loop(n, , x) <body = b (int64 i, bool go, float[24,64] s) => (bool on, float[24,64] t)
        { on = Identity(go) t = Add(s, x) }> }""",
    )
    graph, x = npulab.load(model), X.astype("e")
    sums = np.cumsum([x] * 101, 0, dtype="e")
    assert npulab.check_dump(graph, {"x": x, "y": sums[-1]}).status != "different"
    assert npulab.check_dump(graph, {"x": X, "y": X * 101})
    assert npulab.check_dump(graph, {"x": X, "y": X * 100}).status == "different"


@pytest.mark.parametrize("family", [*FAMILIES, "data-sized"])
def test_no_op_of_onnxruntime_raises_an_alarm(family):
    cases = FAMILIES.get(family, DATA_SIZED)
    graph, feeds = graph_of(*cases)
    results = [array for each in cases for array in expected_results(each)]
    verdict = npulab.check_dump(graph, feeds | {value.name: array for value, array in zip(graph.outputs, results)})
    assert len(verdict.layers) == len(results) and set(not_ok(verdict).values()) <= {"drowned"}, verdict


@pytest.mark.parametrize("length", [6, 12, 100, 400])
def test_a_fourier_transform_rounds_with_its_whole_signal(length):
    transform = case("DFT", np.random.default_rng(length).standard_normal((8, length, 1), np.float32))
    (graph, feeds), (result,) = graph_of(transform), expected_results(transform)
    right, wrong = (npulab.check_dump(graph, feeds | {graph.outputs[0].name: result * gain}) for gain in (1, 1.01))
    assert (right.status, wrong.status) == ("equivalent", "different")


def test_a_transformer_from_onnxruntime_is_equivalent(tmp_path):
    npulab.save(graph := npulab.load("demo:transformer"), tmp_path / "m.onnx")
    feeds = {"x": rng.standard_normal((2, 32, 64), np.float32)}
    tensors = from_onnxruntime(onnx.load(tmp_path / "m.onnx"), feeds)
    for dump in tensors, narrowed(tensors), thinned(narrowed(tensors), feeds, 5):
        assert npulab.check_dump(graph, dump)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_numbers_stored_as_float32_count_as_narrow(dtype):
    verdict = npulab.check_dump(BLOCK, {name: array.astype("f") for name, array in device(dtype).items()})
    assert verdict and {row.dtype for row in verdict.layers} == {dtype} and dtype in verdict.notes[0]


def test_what_cannot_be_judged_is_never_equivalent():
    tensors = device()
    for dump in {}, only(tensors), {"other": X}, {"y": tensors["y"]}:
        assert npulab.check_dump(BLOCK, dump).status == "inconclusive"
    del tensors["x"]
    verdict = npulab.check_dump(BLOCK, tensors | {"other": X})
    assert verdict.status == "inconclusive" and "the input 'x' is not in the dump" in verdict.reason
    assert not_ok(verdict) == {"up": "unjudged", "total": "unjudged"} and verdict.unmatched == ("other",)
    assert npulab.check_dump(BLOCK, tensors, {"x": X})
    assert npulab.check_dump(BLOCK, tensors | {"erf": -tensors["erf"]}).location.node == "erf"


def test_an_output_that_noise_drowns_is_inconclusive():
    b = npulab.GraphBuilder()
    graph = b.build(b.op("Sub", b.op("Add", b.input("x", "float32", (24, 64)), 3000.5), 3000.5, name="y"))
    verdict = npulab.check_dump(graph, {"x": X, "y": np.zeros_like(X, "float16")})
    assert verdict.status == "inconclusive" and not_ok(verdict) == {"y": "drowned"}


def test_an_unknown_ops_result_serves_as_an_operand():
    model = parse(18, "g (float[24,64] x) => (float[24,64] y) <float[24,64] t> { t = local.Odd(x) y = Neg(t) }")
    verdict = npulab.check_dump(npulab.load(model), {"x": X, "t": X * 2, "y": X * -2})
    assert verdict.status == "inconclusive" and not_ok(verdict) == {"t": "unjudged"}


def test_shapes():
    tensors = device()
    assert npulab.check_dump(BLOCK, tensors | {"up": tensors["up"].ravel(), "mean": tensors["mean"][:, 0]})
    assert not_ok(npulab.check_dump(BLOCK, tensors | {"up": tensors["up"].T})) == {"up": "different"}
    assert not_ok(npulab.check_dump(BLOCK, tensors | {"up": np.zeros((6, 2, 16, 16), "e")}))["up"] == "unjudged"


@pytest.mark.parametrize(
    ("dump", "cause"),
    [
        ([X], "not a list"),
        ({0: X}, "names of values"),
        ({"x": X, "up": "text"}, "not numbers"),
        ({"x": X, "up": [[1], [1, 2]]}, "is no array"),
        ({"x": X[:, :5]}, "the input 'x' is float32"),
    ],
)
def test_a_bad_dump_is_refused(dump, cause):
    with pytest.raises(npulab.InputError, match=cause):
        npulab.check_dump(BLOCK, dump)


def test_memory_follows_the_live_values_and_not_the_dump():
    x = rng.standard_normal(2**14, np.float32)

    class Computed(Mapping):
        def __init__(self, depth):
            self.names = ["x", *(f"v{number}" for number in range(1, depth))]

        def __getitem__(self, name):
            return x + np.float32(self.names.index(name) * 0.1)

        def __iter__(self):
            return iter(self.names)

        def __len__(self):
            return len(self.names)

    def peak(depth):
        b = npulab.GraphBuilder()
        value = b.input("x", "float32", x.shape)
        for number in range(1, depth):
            value = b.op("Sub", b.op("Add", value, 7.1), 7.0, name=f"v{number}")
        tracemalloc.start()
        assert npulab.check_dump(b.build(value), Computed(depth))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(10) + 0.2 * 100 * x.nbytes > peak(110)


def test_the_table_has_the_familiar_columns_in_every_form(tmp_path):
    tensors, right = device("float16", down=lambda x: x * 1.02), device()
    verdict = npulab.check_dump(BLOCK, tensors)
    row, a, b = verdict.layers[-1], right["y"].ravel().astype("d"), tensors["y"].ravel().astype("d")
    errors, norm = np.abs(a - b), np.linalg.norm
    expected = norm(errors) / norm(a), errors.max(), errors.mean(), np.sqrt((errors**2).mean())
    assert (row.error, row.max_abs_error, row.mean_abs_error, row.rmse) == pytest.approx(expected, 1e-3)
    assert 1 - row.cosine == pytest.approx(1 - a @ b / norm(a) / norm(b), 1e-2) and row.added < row.error / 10
    assert not verdict and all(row.passes_cosine_rule for row in verdict.layers)

    verdict.layers.to_csv(tmp_path / "t.csv")
    saved = list(csv.DictReader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    verdicts = [row.verdict for row in verdict.layers]
    for rows in saved, json.loads(json.dumps(verdict.to_dict()))["layers"]:
        assert [each["verdict"] for each in rows] == verdicts and float(rows[-1]["cosine"]) == row.cosine
    assert list(pandas.DataFrame(verdict.layers)["verdict"]) == verdicts
    assert max(map(len, str(verdict).splitlines())) <= 80 and "rmse" in verdict._repr_html_()


@pytest.mark.parametrize("name", [*ODD_NAMES, "/encoder/layer.3/" + "long/" * 30])
def test_names_stay_text(name):
    graph, x = oddly_named(name), rng.standard_normal((64, 64), np.float32)
    verdict = npulab.check_dump(graph, {f"{name}0": x, name: x, f"{name}?": x})
    assert verdict.status == "different" and str(verdict).replace("\n", "").isprintable()
    assert max(map(len, repr(verdict.layers).splitlines())) <= 80
    Page(verdict._repr_html_()).assert_self_contained()


def test_flips_that_spread_through_quantized_layers_raise_no_alarm():
    rng, b, scale = np.random.default_rng(0), npulab.GraphBuilder(), np.float32(1 / 127)
    x = y = rng.uniform(-1, 1, (512, 64)).astype("f")
    h = b.input("x", "float32", x.shape)
    for w in rng.standard_normal((16, 64, 64), np.float32) / 7:
        h = b.op("DequantizeLinear", b.op("QuantizeLinear", h, scale, np.int8(0)), scale, np.int8(0))
        h = b.op("Reshape", b.op("Transpose", b.op("Tanh", b.op("MatMul", h, w))), x.shape)
        y = np.rint(y / scale) * scale
        y = np.tanh(y[:, :32] @ w[:32] + y[:, 32:] @ w[32:]).T.reshape(x.shape)
    model = b.build(y=h)
    assert np.abs(y - npulab.run(model, {"x": x})["y"]).max() > 1e-3
    assert npulab.check_dump(model, {"x": x, "y": y}).status != "different"


@pytest.mark.parametrize("x", [X[:0], np.full_like(X, np.nan)], ids=["empty", "nan"])
def test_a_dump_without_a_number_is_never_equivalent(x):
    assert npulab.check_dump(BLOCK, {"x": x, "up": x @ W}).status == "inconclusive"


def test_only_subnormal_numbers_may_be_flushed():
    b = npulab.GraphBuilder()
    graph, x = b.build(b.op("Softmax", b.input("x", "float32", (8000,)), name="y")), X.ravel().repeat(6)[:8000] / 8
    y = (np.exp(x) / np.exp(x).sum()).astype("float16")
    assert npulab.check_dump(graph, {"x": x, "y": y})
    assert npulab.check_dump(graph, {"x": x, "y": np.zeros_like(y)}).status == "different"


def test_an_image_with_its_channels_last_is_unjudged():
    b = npulab.GraphBuilder()
    graph, x = b.build(b.op("Tanh", b.input("x", "float32", (1, 4, 24, 16)), name="y")), X.reshape(1, 4, 24, 16)
    verdict = npulab.check_dump(graph, {"x": x, "y": np.tanh(x).transpose(0, 2, 3, 1)})
    assert verdict.status == "inconclusive" and "the device's layout" in verdict.reason


def test_only_the_masked_elements_of_a_tensor_are_excused():
    b, x, lowest = npulab.GraphBuilder(), -np.abs(X) * 1e5, np.finfo("f").min
    value = b.input("x", "float32", X.shape)
    graph = b.build(b.op("Clip", value, lowest, 0, name="held"), b.op("Where", X > 0, value, lowest, name="masked"))
    right = {"x": x, "held": x, "masked": np.where(X > 0, x, lowest)}
    assert npulab.check_dump(graph, right)
    wrong = {name: np.where((X > 0) & (x < -1e3), 7 * x, right[name]) for name in ("held", "masked")}
    assert not_ok(npulab.check_dump(graph, right | wrong)) == {"held": "different", "masked": "different"}


def test_numbers_that_are_short_by_construction_do_not_make_a_dump_narrow():
    b, step = npulab.GraphBuilder(), np.float32(1 / 32)
    codes = b.op("QuantizeLinear", b.input("x", "float32", X.shape), step, np.int8(0))
    graph, y = b.build(b.op("DequantizeLinear", codes, step, np.int8(0), name="y")), np.rint(X / step) * step
    assert npulab.check_dump(graph, {"x": X, "y": y})
    verdict = npulab.check_dump(graph, {"x": X, "y": np.where(np.abs(y) > 2, y - step, y)})
    assert verdict.status == "different" and verdict.layers[0].dtype == "float32"


def test_a_stated_precision_takes_the_place_of_the_guess():
    wide_results = {"x": X, "up": X.astype("e").astype("f") @ W.astype("e").astype("f")}
    assert not npulab.check_dump(BLOCK, wide_results) and npulab.check_dump(BLOCK, wide_results, precision="float16")
    widened = {name: array.astype("f") for name, array in device("float16").items()}
    assert npulab.check_dump(BLOCK, widened, precision="float32").status == "different"
    with pytest.raises(npulab.InputError, match="not 'int8'"):
        npulab.check_dump(BLOCK, widened, precision="int8")


@pytest.mark.parametrize(
    "encode", [lambda x: x.astype("bfloat16").view("uint16"), np.int8, lambda x: x.astype("float8_e4m3fn")]
)
def test_a_float_that_was_dumped_as_codes_is_unjudged_and_no_operand(encode):
    tensors = device()
    verdict = npulab.check_dump(BLOCK, tensors | {"biased": encode(tensors["biased"])})
    assert verdict.status == "inconclusive" and not_ok(verdict) == {"biased": "unjudged"}


def test_an_output_that_may_hide_under_another_name_is_inconclusive():
    tensors = only(device(), "up")
    assert npulab.check_dump(BLOCK, tensors)
    assert "no value goes by probs" in npulab.check_dump(BLOCK, tensors | {"probs": X}).reason
    assert npulab.check_dump(BLOCK, tensors | {"y:0": X}).location.node == "y"


def test_an_output_that_is_nan_throughout_is_inconclusive():
    b = npulab.GraphBuilder()
    graph = b.build(b.op("Log", b.op("Sub", b.input("x", "float32", X.shape), 9, name="low"), name="y"))
    assert npulab.check_dump(graph, {"x": X, "low": X - 9, "y": X * np.nan}).status == "inconclusive"


def test_given_inputs_must_be_those_of_the_dump():
    assert npulab.check_dump(BLOCK, device("float16") | {"x": X.astype("e")}, {"x": X})
    with pytest.raises(npulab.InputError, match="not the one in the dump"):
        npulab.check_dump(BLOCK, device(), {"x": -X})


def cancelling(rest):
    """Where `offset` is 3000, float16 leaves of x only steps of 2 in b."""
    model = parse(
        18,
        "g (float[24,64] x, float[24,1] offset) => (float[n,64] y) { a = Add(x, offset) b = Sub(a, offset)"
        + rest
        + "}",
    )
    return npulab.load(model)


@pytest.mark.parametrize("rows", [24, 1], ids=["all of it", "one row"])
def test_to_follow_from_an_operand_that_may_be_anything_proves_nothing(rows):
    graph = cancelling("first = Constant<value = int64[1] {0}>() y = Gather(b, first)")
    offset = np.where(np.arange(24)[:, None] < rows, 3000.5, 0).astype("f")
    b = np.where(offset, X * 1.08, X).astype("e")
    for inner in {}, {"b": b}:
        verdict = npulab.check_dump(graph, {"x": X, "offset": offset, "y": b[:1]} | inner)
        assert verdict.status == "inconclusive" and not_ok(verdict)["y"] == "drowned"
    assert ("b" in not_ok(verdict)) == (rows > 1)


def test_a_drowned_tensor_is_harmless_where_later_ones_do_not_hang_on_it():
    graph, offset = cancelling("y = Add(b, offset)"), np.full((24, 1), 3000.5, "f")
    a = (X + offset).astype("e")
    dump = {"x": X, "offset": offset, "b": a - offset.astype("e"), "y": a}
    verdict = npulab.check_dump(graph, dump)
    assert verdict and not_ok(verdict) == {"b": "drowned"}
    assert npulab.check_dump(graph, dump | {"y": a * np.float16(1.1)}).location.value == "y"
    del dump["y"]
    assert npulab.check_dump(graph, dump).status == "inconclusive"


def test_a_wide_band_is_shown_and_excuses_no_gross_error():
    tensors = only(device("bfloat16"), "y")
    verdict = npulab.check_dump(BLOCK, tensors)
    (row,) = verdict.layers
    assert verdict and row.added < row.band and f"{row.band:.1e} could hide in y" in str(verdict)
    for error in 0.04, 0.08, 1.5 * row.band:
        assert not npulab.check_dump(BLOCK, tensors | {"y": (device()["y"] * (1 + error)).astype("bfloat16")})


@pytest.mark.parametrize(
    "stored", [lambda y: y.transpose(0, 2, 3, 1), lambda y: np.pad(y, [(0, 0), (0, 10), (0, 0), (0, 0)])]
)
def test_a_layout_is_told_from_a_fault_by_its_numbers(stored):
    b, x = npulab.GraphBuilder(), X.ravel()[:216].reshape(1, 6, 6, 6)
    graph = b.build(b.op("Tanh", b.input("x", "float32", x.shape), name="y"))
    assert not_ok(npulab.check_dump(graph, {"x": x, "y": stored(np.tanh(x))})) == {"y": "unjudged"}
    assert not_ok(npulab.check_dump(graph, {"x": x, "y": stored(np.sin(x))})) == {"y": "different"}


def test_what_onnx_leaves_open_is_unjudged():
    model = parse(18, "g (float[3] x, int64[2] i, float[2] u) => (float[3] y) { y = ScatterElements(x, i, u) }")
    dump = {"x": np.float32([0, 0, 0]), "u": np.float32([1, 2]), "y": np.float32([1, 0, 0])}
    for indices, verdict in ([0, -3], "unjudged"), ([0, 1], "different"):
        assert not_ok(npulab.check_dump(npulab.load(model), dump | {"i": np.int64(indices)})) == {"y": verdict}


@pytest.mark.parametrize(("level", "status"), [(0, "different"), (4, "equivalent")])
def test_a_product_may_quantize_its_operand_where_its_accuracy_level_says_so(level, status):
    b, codes = npulab.GraphBuilder(), np.random.default_rng(0).integers(0, 256, (96, 2, 32), np.uint8)
    attrs = {"K": 64, "N": 96, "block_size": 32, "bits": 8, "accuracy_level": level}
    x = b.input("x", "float32", X.shape)
    graph = b.build(b.op("com.microsoft.MatMulNBits", x, codes, np.full(192, 0.01, "f"), name="y", **attrs))
    blocks = changed(np.s_[:, 3], lambda x: 8 * x)(X).reshape(24, 2, 32)
    steps = np.abs(blocks).max(2, keepdims=True) / 127
    y = (np.rint(blocks / steps) * steps).reshape(24, 64) @ (codes.reshape(96, 64).T.astype("f") - 128) / 100
    assert npulab.check_dump(graph, {"x": blocks.reshape(24, 64), "y": y}).status == status
    assert not npulab.check_dump(graph, {"x": blocks.reshape(24, 64), "y": y * 1.1})
