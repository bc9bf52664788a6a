"""Each mask form, past state and optional input of the attention ops, against onnxruntime."""

import numpy as np
import pytest
from contrib_oracle import Fed, assert_as_onnxruntime, assert_close, case, fed, model_of, weight
from onnx_oracle import session

import npulab


def mask(shape, values):
    return fed(shape, "int32", values)


def masks(keys):
    """Every form of mask over 3 or 5 keys."""
    t, rng = {3: "s", 5: "t"}[keys], np.random.default_rng(keys)
    return {
        "ends": mask("b", [keys, 2]),
        "ends and starts": mask("m", [keys, 2, 1, 0]),
        "ends and offsets": mask("m", [keys, 2, 0, 3, 6, 0, 3, 6]),
        "keys": mask(f"b {t}", [[0, 2, 1, 1, 0][:keys], [1, -1, 0, 1, 1][:keys]]),
        "pairs": mask(f"b s {t}", rng.integers(0, 2, (2, 3, keys)) | (np.arange(keys) == 0)),
    }


X, W, BIAS, PAST = fed("b s 8"), weight("8 24") / 3, weight("24"), fed("2 b 2 p 4")
HALVES = fed("b s 8", "float16"), np.float16(W), np.float16(BIAS)
BYTES = fed("b s 8", "uint8"), weight("8 24", "int8") // 2, BIAS, np.float32(0.01)
ATTENTION = [
    case("Attention", X, W, BIAS, num_heads=2),
    case("Attention", X, W, BIAS, num_heads=2, unidirectional=1, scale=0.3, outputs="yp"),
    case("Attention", X, weight("8 20"), weight("20"), num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    *(case("Attention", X, W, BIAS, each, num_heads=2, label=form) for form, each in masks(3).items()),
    *(
        case("Attention", X, W, BIAS, each, PAST, num_heads=2, unidirectional=1, outputs="yp", label=form)
        for form, each in masks(5).items()
    ),
    case("Attention", X, W, BIAS, mask("b 1", [[1], [1]]), num_heads=2, label="one for all keys"),
    case("Attention", X, W, BIAS, masks(3)["keys"], num_heads=2, mask_filter_value=-1.5),
    case("Attention", X, W, BIAS, masks(3)["keys"], num_heads=2, mask_filter_value=-1.5, unidirectional=1),
    case("Attention", X, W, BIAS, mask("b", [0, 9]), num_heads=2, mask_filter_value=-1.5, label="beyond the keys"),
    case("Attention", X, W, BIAS, None, PAST, num_heads=2, outputs="yp"),
    case("Attention", X, W, BIAS, None, fed("2 b 2 0 4"), num_heads=2, unidirectional=1, outputs="yp", label="empty"),
    *(
        case("Attention", X, W, BIAS, masks(3)["keys"], None, fed(shape), num_heads=2, label=shape)
        for shape in ("b 2 s s", "1 2 s s", "b 1 s s")
    ),
    case("Attention", *HALVES, masks(5)["keys"], fed("2 b 2 p 4", "float16"), num_heads=2, outputs="yp", label="half"),
    case("QAttention", *BYTES, np.float32(0.01), num_heads=2),
    case(
        "QAttention",
        *(*BYTES, np.abs(weight("24")) / 100, masks(5)["ends"], np.uint8(128), weight("24", "int8") // 16, PAST),
        num_heads=2,
        unidirectional=1,
        outputs="yp",
    ),
]

Q, K, V, CACHE = fed("b s 8"), fed("b s 8"), fed("b s 8"), (fed("b 2 p 4"), fed("b 2 p 4"))
LONGER, HEADS = (fed("b t 8"), fed("b t 8")), (fed("b 2 t 4"), fed("b 2 t 4"))
MHA = "MultiHeadAttention"
MULTI_HEAD = [
    case(MHA, Q, K, V, num_heads=2, scale=0.3),
    case(MHA, Q, K, fed("b s 4"), weight("20"), num_heads=2),
    case(MHA, Q, K, V, BIAS, num_heads=2, unidirectional=1, outputs="ykv"),
    case(MHA, Q, *LONGER, BIAS, num_heads=2, unidirectional=1, outputs="ykv", label="cross"),
    case(MHA, fed("b 1 8"), *LONGER, num_heads=2, unidirectional=1, label="one query"),
    case(MHA, Q, *HEADS, num_heads=2, outputs="ykvq", label="heads"),
    case(MHA, Q, *HEADS, BIAS, masks(5)["keys"], num_heads=2, label="heads"),
    *(
        case(MHA, Q, *LONGER, BIAS, each, num_heads=2, mask_filter_value=-2.0, label=form)
        for form, each in masks(5).items()
        if form != "ends and starts"
    ),
    case(MHA, Q, K, V, BIAS, None, None, *CACHE, num_heads=2, outputs="ykv"),
    case(MHA, Q, K, V, None, masks(5)["keys"], fed("1 2 s t"), *CACHE, num_heads=2, unidirectional=1, outputs="ykv"),
    case(MHA, Q, K, V, None, masks(5)["keys"], fed("b 1 s t"), *CACHE, num_heads=2, outputs="ykvq"),
    case(MHA, *(fed("b s 8", "float16") for _ in "qkv"), np.float16(BIAS), num_heads=2, outputs="ykv", label="half"),
]

ONE, TWO, CACHED = [fed("b 1 8") for _ in "qkv"], [fed("b p 8") for _ in "qkv"], mask("1", [2])
BUFFERS = [Fed(np.where(np.arange(5)[:, None] < 2, x.array, np.float32("nan")), x.shape) for x in HEADS]
BEAMS, SEEN = mask("1 b t", [[[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]]]), mask("b s", [[0, 1, 1], [1, 0, 1]])
STEP, SHARED = "DecoderMaskedMultiHeadAttention", {"num_heads": 2, "past_present_share_buffer": 1, "outputs": "ykv"}
IN_BUFFERS = [
    case(MHA, *ONE, BIAS, None, None, *BUFFERS, CACHED, num_heads=2, outputs="ykvq"),
    case(MHA, *TWO, None, None, None, *BUFFERS, CACHED, BEAMS, num_heads=2, unidirectional=1, outputs="ykv"),
    case(MHA, *ONE, None, SEEN, fed("b 2 1 s"), *HEADS, CACHED, num_heads=2, outputs="ykv"),
    case(MHA, *ONE, None, mask("b", [3, 1]), None, *HEADS, CACHED, num_heads=2, outputs="ykv", label="ends"),
    case(MHA, *ONE, BIAS, None, None, *BUFFERS, CACHED, BEAMS, num_heads=2, outputs="ykv"),
    case(MHA, *ONE, None, SEEN, fed("1 2 1 s"), *HEADS, CACHED, BEAMS, num_heads=2, outputs="ykv"),
    case(STEP, *ONE, SEEN, fed("1 2 1 s"), *BUFFERS, CACHED, None, None, BIAS, scale=0.3, **SHARED),
    case(STEP, *ONE, None, None, *BUFFERS, CACHED, mask("1", [2]), BEAMS, **SHARED),
    case(STEP, *ONE, SEEN, fed("1 2 1 s"), *BUFFERS, CACHED, mask("1", [2]), BEAMS, BIAS, **SHARED),
    case(STEP, ONE[0], *HEADS, masks(5)["keys"], *[None] * 6, BIAS, num_heads=2, output_qk=1, outputs="y--q"),
]


def grouped(*rest, last=(2, 2), total=3, tokens="b s", past=None, dtype="float32", packed=False, **attrs):
    attrs = {"num_heads": 2, "kv_num_heads": 1, "outputs": "ykvq" if "qk_output" in attrs else "ykv"} | attrs
    new = [fed(f"{tokens} 64", dtype), None, None] if packed else [fed(f"{tokens} {n}", dtype) for n in (32, 16, 16)]
    cache = [
        fed(f"{tokens[0]} 1 {past} 16", "int8" if "k_quant_type" in attrs else dtype) if past else None for _ in "kv"
    ]
    label = f"{tokens} past={past} last={last} {dtype}"
    operands = *new, *cache, mask(tokens[0], last), mask("", total), *rest
    return case("GroupQueryAttention", *operands, label=label, **attrs)


TABLES = weight("12 8"), weight("12 8")
DECODING = {"tokens": "b 1", "past": "t", "last": (5, 3), "total": 6}
STEPS = {"PER_TENSOR": np.float32([[0.02], [0.01]]), "PER_CHANNEL": 0.01 + np.abs(weight("2 1 1 1 16")) / 100}
GROUPED = [
    grouped(),
    grouped(packed=True, scale=0.3, softcap=1.5),
    grouped(last=(2, 1)),
    grouped(past="t"),
    grouped(causal=0, last=(2, 1)),
    grouped(local_window_size=2),
    grouped(local_window_size=2, last=(2, 0)),
    grouped(smooth_softmax=1),
    grouped(*TABLES, do_rotary=1),
    grouped(*TABLES, do_rotary=1, last=(2, 1)),
    grouped(*TABLES, fed("b s", "int64", [[4, 1, 7], [2, 3, 0]]), do_rotary=1),
    grouped(None, None, None, fed("b 1 s s"), weight("2")),
    grouped(**DECODING),
    grouped(**DECODING | {"last": (3, 1), "total": 4}),
    grouped(None, None, None, fed("1 2 1 4"), **DECODING | {"last": (3, 1), "total": 4}, softcap=2.0),
    grouped(*TABLES, **DECODING, do_rotary=1, rotary_interleaved=1, local_window_size=3, packed=True),
    grouped(*TABLES, fed("b 1", "int64", [[7], [2]]), **DECODING, do_rotary=1),
    grouped(*TABLES, tokens="1 s", past="p", last=(4,), total=5, do_rotary=1),
    grouped(*map(np.float16, TABLES), **DECODING, do_rotary=1, dtype="float16"),
    grouped(None, None, None, fed("b 1 s s"), past="t", last=(2, 1), qk_output=1, softcap=2.0),
    grouped(**DECODING, qk_output=2, local_window_size=2),
    *(
        grouped(*[None] * 5, *steps, **call, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=8)
        for kind, steps in STEPS.items()
        for call in ({"past": "t"}, DECODING)
    ),
    case(
        "GroupQueryAttention",
        *(fed("b s 32"), fed("b s 16"), fed("b s 16"), None, None, mask("b", [2, 2]), mask("", 3)),
        num_heads=4,
        kv_num_heads=2,
        outputs="ykv",
    ),
]

PLACES, HALF_TABLES = fed("b s", "int64", [[4, 1, 7], [2, 3, 0]]), (weight("12 2"), weight("12 2"))
ROTARY = [
    case("RotaryEmbedding", X, PLACES, *HALF_TABLES),
    case("RotaryEmbedding", X, fed("1", "int64", [5]), *HALF_TABLES, interleaved=1),
    case("RotaryEmbedding", fed("b 2 s 4"), PLACES, *HALF_TABLES, label="heads"),
    case("RotaryEmbedding", fed("b s 16"), PLACES, *HALF_TABLES, num_heads=2, rotary_embedding_dim=4),
    case("RotaryEmbedding", fed("b 2 s 8"), PLACES, *HALF_TABLES, num_heads=2, rotary_embedding_dim=4, interleaved=1),
    case("RotaryEmbedding", X, PLACES, weight("12 4"), weight("12 4"), num_heads=1, rotary_embedding_dim=4),
    case("RotaryEmbedding", HALVES[0], PLACES, *map(np.float16, HALF_TABLES), label="half"),
]


@pytest.mark.parametrize("subject", [*ATTENTION, *MULTI_HEAD, *IN_BUFFERS, *GROUPED, *ROTARY])
def test_it_is_what_onnxruntime_computes(subject):
    assert_as_onnxruntime(*subject)


@pytest.mark.parametrize("counts", [(2, 3), (1, 0)])
def test_a_padded_chunk_agrees_in_the_rows_that_are_specified(counts):
    chunk = grouped(*TABLES, *[None] * 7, mask("b", counts), past="8", last=(3, 2), total=8, do_rotary=1)
    model, feeds = chunk.values[0]
    ours, theirs = list(npulab.run(npulab.load(model), feeds).values()), session(model).run(None, feeds)
    is_token = np.arange(3) < np.array(counts)[:, None]
    assert_close([ours[0][is_token], *ours[1:]], [theirs[0][is_token], *theirs[1:]])


@pytest.mark.parametrize(
    "subject, rule",
    [
        (grouped(last=(2, 3)).values[0], "seqlens_k is below the total"),
        (grouped(last=(2, -1)).values[0], "seqlens_k is below the total"),
        (grouped(last=(1, 1), total=2).values[0], "the past holds|counts the new tokens"),
        (grouped(tokens="1 s", past="t", last=(1,), total=5).values[0], "the past holds all earlier tokens"),
        (grouped(tokens="1 s", past="p", last=(4,), total=6).values[0], "grows by"),
        (grouped(tokens="1 s", past="p", last=(3,), total=4).values[0], "all new tokens or none"),
        (grouped(past="p", last=(4, 4), total=5).values[0], "has a batch of 1"),
        (
            case(MHA, *ONE, None, None, None, *HEADS, mask("1", [5]), num_heads=2, outputs="ykv").values[0],
            "buffer has room",
        ),
        (case("Attention", X, W, BIAS, mask("b", [2, -1]), num_heads=2).values[0], "no text ends before 0"),
        (case("RotaryEmbedding", X, fed("1", "int64", [-1]), *HALF_TABLES).values[0], "no position is negative"),
        (
            case("RotaryEmbedding", X, fed("1", "int64", [10]), *TABLES, num_heads=2, rotary_embedding_dim=4).values[0],
            "the tables hold every position",
        ),
        (
            case(
                "EmbedLayerNormalization",
                mask("1 s", [[0, 1, -1]]),
                None,
                *TABLES,
                None,
                *[weight("8")] * 2,
                outputs="ym",
            ).values[0],
            "no id is negative",
        ),
    ],
)
def test_lengths_that_onnxruntime_rejects_are_rejected(subject, rule):
    model, feeds = subject
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT|index out of range"):
        session(model).run(None, feeds)
    with pytest.raises(npulab.ExecutionError, match=rule):
        npulab.run(npulab.load(model), feeds)


def packed(*tensors):
    return Fed(np.stack([x.array.reshape(2, 3, 2, 4) for x in tensors], 3), ["b", "s", 2, len(tensors), 4])


@pytest.mark.parametrize("operands, bias", [([packed(Q, K, V), None, None], BIAS), ([Q, packed(K, V), None], None)])
def test_packed_operands_which_its_cpu_kernel_lacks_give_what_the_plain_ones_do(operands, bias):
    plain, feeds = model_of(MHA, [Q, K, V, bias], attrs={"num_heads": 2})
    assert_as_onnxruntime(*model_of(MHA, [*operands, bias], attrs={"num_heads": 2}), session(plain).run(None, feeds))


def test_half_precision_scores_do_not_overflow_before_they_are_scaled():
    large = Fed(np.float16(200 + weight("b s 8")), ["b", "s", 8])
    assert_as_onnxruntime(*model_of(MHA, [large, large, HALVES[0]], attrs={"num_heads": 2, "scale": 1e-3}))


@pytest.mark.parametrize("subject", [ATTENTION[11], MULTI_HEAD[-3], GROUPED[15]])
def test_it_runs_as_one_program_too(subject):
    model, feeds = subject
    for got, want in zip(npulab.run(npulab.load(model), feeds, "jit").values(), session(model).run(None, feeds)):
        np.testing.assert_allclose(got, want, atol=1e-4)
