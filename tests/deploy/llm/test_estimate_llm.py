import json
import subprocess
import sys

import numpy as np
import pytest
from language_models import EXPERTS, QWEN3_8B

import npulab
from npulab.passes.parallel import TensorParallel

SMALL = QWEN3_8B | {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096}
MIXED = SMALL | EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 6, "decoder_sparse_step": 2}
ANGLES = 512  # the bytes of one token's rotary cosines and sines, which the compiler folds into constants


def forward(graph, batch, length, past):
    shapes = {"batch_size": batch, "sequence_length": length, "past_sequence_length": past}
    return npulab.estimate(graph, "a3", shapes, compiled=True)


@pytest.mark.parametrize(("config", "dtype"), [(SMALL, "w8a8"), (SMALL, "w4a16"), (MIXED, "bfloat16")])
def test_it_is_the_price_of_the_graph_with_all_its_layers(config, dtype):
    cost = npulab.estimate_llm(config, "a3", dtype, batch=2, prompt=300, generate=2, host_us=100)
    graph = npulab.from_config(config, dtype, cache=True, last_token=True)
    prefill, step = forward(graph, 2, 300, 0), forward(graph, 2, 1, 300)
    assert sum(kernel.runs for kernel in cost.decode.kernels) == len(step.kernels)
    assert (cost.prefill_us - 100, cost.decode_us - 100) == pytest.approx((prefill.latency_us, step.latency_us), 0.01)
    weights = sum(value.type.nbytes for value in graph.constants.values() if value.identity)
    assert cost.weight_bytes == weights + 2 * ANGLES
    assert (cost.total_us, cost.host_us) == (cost.prefill_us + cost.decode_us, 200)


def test_a_decode_step_is_the_mean_over_the_growing_cache():
    cost = npulab.estimate_llm(config := SMALL | {"num_hidden_layers": 1}, "a3", batch=32, prompt=8, generate=8001)
    graph = npulab.from_config(config, "bfloat16", cache=True, last_token=True)
    steps = [forward(graph, 32, 1, past).latency_us for past in range(508, 8008, 1000)]
    assert cost.decode.device_us == pytest.approx(sum(steps) / len(steps), 0.03)


def test_memory_follows_the_published_sizes():
    cost = npulab.estimate_llm(QWEN3_8B, "a3", batch=8, prompt=1000, generate=24)
    assert cost.weight_bytes == 2 * 8_190_735_360 + 8 * ANGLES
    assert cost.cache_bytes == 36 * 2 * 8 * 128 * 2 * 8 * 1024
    widest = 8 * 1000 * 12288 * 2
    assert 2 * widest < cost.activation_bytes < 4 * widest
    sweep = npulab.sweep_llm(QWEN3_8B, chip="a3", batch=[cost.max_batch, cost.max_batch + 1], prompt=1000, generate=24)
    assert [row["fits"] for row in sweep] == [True, False]


def test_the_rows_that_experts_work_on_count_as_activations():
    many = MIXED | {"num_experts": 16, "num_experts_per_tok": 16}
    rows = 16 * 1000 * 1024 * 2
    assert rows < npulab.estimate_llm(many, "a3", prompt=1000).activation_bytes < 2 * rows


def test_the_parts_add_up_and_lie_in_their_intervals():
    cost = npulab.estimate_llm(QWEN3_8B, "a3", prompt=64)
    for phase in cost.prefill, cost.decode:
        assert sum(row["latency_us"] for row in phase.parts) == pytest.approx(phase.latency_us)
        assert all(row["low_us"] < row["latency_us"] < row["high_us"] for row in phase.parts)
    parts = {row["part"]: row for row in cost.decode.parts}
    assert parts.keys() == {"linear layers", "logits", "attention", "vector ops", "host"}
    assert parts["host"]["trust"] == "assumed"
    # No step is faster than reading the weights of its matmuls.
    assert parts["linear layers"]["latency_us"] > 2 * 6_945_767_424 / cost.chip.gm_gb_per_s / 1e3
    assert cost.interval_us[0] < cost.total_us < cost.interval_us[1]


def test_devices_share_the_weights_and_the_cache_and_pay_for_collectives():
    one, two = (npulab.estimate_llm(QWEN3_8B, "a3", devices=count) for count in (1, 2))
    assert (2 * two.weight_bytes, 2 * two.cache_bytes) == pytest.approx((one.weight_bytes, one.cache_bytes), 1e-3)
    assert sum(row["runs"] for row in two.decode.table if row["op"] == "AllReduce") == 2 * 36 + 1
    assert npulab.estimate_llm(MIXED, "a3", devices=2).notes == ()
    assert one.decode.device_us / 2 < two.decode.device_us < one.decode.device_us


def test_a_users_pass_shows_in_every_layer():
    @npulab.define_op("my.llm.Gate")
    def gate(b, x):
        return b.op("Swish", x)

    gate.cost(lambda node, chip: 500.0)

    class OwnGate(npulab.RewritePass):
        def rewrite(self, node, rw):
            if node.op == "Swish":
                return rw.op("my.llm.Gate", *node.inputs)

    cost = npulab.estimate_llm(SMALL, "a3", passes=[OwnGate()])
    assert sum(row["latency_us"] for row in cost.decode.table if row["op"] == "my.llm.Gate") == pytest.approx(2000)


def test_a_sweep_gives_the_estimates_of_its_cases_and_a_plot():
    sweep = npulab.sweep_llm(QWEN3_8B, chip="a3", prompt=64, devices=[1, 0x10000], gm_gb_per_s=[1600, 3200])
    assert sweep.settings == ["devices", "gm_gb_per_s"]
    assert sweep[1]["decode_us"] == npulab.estimate_llm(QWEN3_8B, "a3,gm_gb_per_s=3200", prompt=64).decode_us
    assert sweep[1]["decode_us"] < 0.8 * sweep[0]["decode_us"]
    line = npulab.viz.plot_sweep(sweep, "gm_gb_per_s").axes[1].lines[0]
    assert list(line.get_ydata()) == [row["decode_us"] / 1e3 for row in sweep[:2]]


def test_a_sweep_prints_each_cause_once_under_its_table():
    sweep = npulab.sweep_llm(QWEN3_8B, devices=[3, 1], batch=[1, 2])
    lines = str(sweep).splitlines()
    assert max(map(len, lines)) <= 80 and lines[1].split() == ["3", "1", "[1]"]
    assert lines[5].startswith("[1] cannot shard") and str(sweep).count("cannot shard") == 1
    assert sweep._repr_html_().count("cannot shard") == 1


def test_a_sweep_keeps_the_notes_of_its_estimates():
    sweep = npulab.sweep_llm(SMALL, batch=[1, 2], passes=["gelu"])
    assert str(sweep).splitlines()[3:] == ["these passes changed nothing: gelu"]


def test_parts_keep_their_names_where_weights_are_quantized():
    plain, packed = (npulab.estimate_llm(MIXED, "a3", dtype).decode.parts for dtype in ("bfloat16", "w4a16"))
    assert {row["part"] for row in packed} == {row["part"] for row in plain}


def test_a_chip_without_bfloat16_gets_float16_unless_the_type_is_asked_for():
    assert npulab.estimate_llm(SMALL, "310p").dtype == "float16"
    with pytest.raises(npulab.NpulabError, match="bfloat16"):
        npulab.estimate_llm(SMALL, "310p", "bfloat16")


def test_the_command(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    sizes = "--batch", 8, "--prompt", 512, "--generate", 16
    status, text, _ = command("cost", "config.json", *sizes, "--devices", 2, "--dtype", "w8a8", "--top", 5)
    assert status == 0 and max(map(len, text.splitlines())) <= 80 and "collectives" in text
    found = json.loads(command("cost", ".", *sizes, "--json")[1])
    assert found["total_us"] == npulab.estimate_llm(QWEN3_8B, batch=8, prompt=512, generate=16).total_us
    status, text, _ = command("cost", "config.json", "--vary", "batch=1,4096", "--csv", "sweep.csv")
    assert [line.split()[-2] for line in text.splitlines()] == ["fits", "True", "False"]
    rows = json.loads(command("cost", ".", "--generate", 1, "--vary", "chip=a3,a3,gm_gb_per_s=800", "--json")[1])
    assert [row["chip"] for row in rows] == ["a3", "a3,gm_gb_per_s=800"]
    for call, cause in [
        (("config.json", "--batch", 0), "batch must be a whole number"),
        (("config.json", "--dtype", "int3"), "w4a16"),
        (("config.json", "--shape", "input_ids=1x8"), "--shape"),
        (("config.json", "--vary", "gm_gb_per_sec=1,2"), "gm_gb_per_s"),
        (("config.json", "--vary", "host-us=0,2ms"), "host_us must be a time"),
        (("config.json", "--vary", "passes=norms,gelu"), "cannot sweep over passes"),
        (("config.json", "--batch", 4, "--vary", "batch=1,2"), "--batch and --vary"),
        (("demo:mlp", "--batch", 8), "--batch"),
    ]:
        status, _, error = command("cost", *call)
        assert status == 2 and cause in error


def test_a_query_starts_neither_jax_nor_onnx():
    query = f"npulab.estimate_llm({MIXED}, 'a3', 'w8a8', devices=2).text()"
    program = f"import sys, npulab; {query}; assert not {{'jax', 'onnx', 'scipy', 'matplotlib'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_weights_that_a_pass_quantizes_take_less_room():
    class Quantize(npulab.RewritePass):
        repeats = False

        def rewrite(self, node, rw):
            if node.op == "MatMul":
                scale, zero = rw.constant(np.float16(0.01)), rw.constant(np.int8(0))
                codes = rw.op("QuantizeLinear", node.inputs[1], scale, zero)
                return rw.op("MatMul", node.inputs[0], rw.op("DequantizeLinear", codes, scale, zero))

    embedded = 151936 * 4096
    cost = npulab.estimate_llm(QWEN3_8B, "a3", "float16", passes=[Quantize])
    assert cost.weight_bytes == pytest.approx(8_190_735_360 + embedded, 1e-3)


def test_a_pass_that_joins_the_layers_is_refused():
    with pytest.raises(npulab.NpulabError, match=r"one node of several layers.*give devices"):
        npulab.estimate_llm(SMALL, "a3", passes=[TensorParallel(2)])


def test_the_plan_of_the_whole_graph_has_room_for_the_experts_rows():
    many = MIXED | {"num_experts": 16, "num_experts_per_tok": 16}
    whole = forward(npulab.from_config(many, "bfloat16", cache=True, last_token=True), 1, 1000, 0)
    cost = npulab.estimate_llm(many, "a3", prompt=1000, generate=1)
    assert whole.memory.lower_bound > 16 * 1000 * 1024 * 2
    assert whole.peak_bytes["gm"] == pytest.approx(cost.peak_bytes, 0.03)
