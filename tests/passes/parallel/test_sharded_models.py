"""Language models from a config, sharded."""

import subprocess
import sys
from dataclasses import replace

import pytest
from language_models import CONFIGS, IDS, QWEN3_8B, decoded, error, logits_of, saved

import npulab
from npulab.hw_model import plan_memory
from npulab.passes.parallel import Sharding, TensorParallel, shard


def reductions(sharding):
    found = [node for node in sharding.program.nodes if node.op in ("AllReduce", "AllGather")]
    return [(node.attrs.get("reduction", "gather"), node.output.dtype.name) for node in found]


@pytest.mark.parametrize(("kind", "devices"), [("llama", 2), ("qwen2", 4), ("qwen3_moe", 2)])
def test_the_shards_decode_as_numpy_does(kind, devices, tmp_path):
    """On 4 devices each of the 2 heads of the cache is held twice, and the 50 words do not divide."""
    graph = npulab.from_config(saved(tmp_path, kind), cache=True)
    sharding = shard(graph, devices, vocabulary=devices == 2)
    assert len(reductions(sharding)) == (6 if devices == 2 else 4)
    assert [value.shape[1] for value in sharding.device().inputs[1:]] == [1] * 4
    assert error(decoded(npulab.run, sharding.graph(), IDS, 5), logits_of(kind)) < 1e-5


def test_the_pass_is_checked_and_a_missing_all_reduce_is_caught(tmp_path):
    graph = npulab.from_config(saved(tmp_path, "llama"))
    result = npulab.optimize(graph, [TensorParallel(2)], strict=True)
    assert result.steps[0].changed and result.verdict.status == "equivalent"

    def forgetful(graph):
        sharding = shard(graph, 2)
        lost = [node for node in sharding.program.nodes if node.op == "AllReduce"][2]
        nodes = [replace(node, op="Identity", attrs={}) if node is lost else node for node in sharding.program.nodes]
        return replace(sharding, program=replace(sharding.program, nodes=nodes)).graph()

    with pytest.raises(npulab.EquivalenceError):
        npulab.optimize(graph, [forgetful])


def test_w8a8_agrees_on_the_scale_of_each_row_and_is_wrong_without_that(tmp_path):
    graph = npulab.from_config(saved(tmp_path, "qwen3_moe"), "w8a8", activations="float32")
    sharding = shard(graph, 2)
    assert [kind for kind, _ in reductions(sharding)] == ["sum", *["max", "sum"] * 3, "sum", "gather"]
    nodes = [
        replace(n, op="Identity", attrs={}) if n.attrs.get("reduction") == "max" else n for n in sharding.program.nodes
    ]
    local = replace(sharding, program=replace(sharding.program, nodes=nodes))
    whole, exact, rough = (
        npulab.run(each, {"input_ids": IDS}, wide=True)["logits"] for each in (graph, sharding.graph(), local.graph())
    )
    assert error(exact, whole) < 1e-12 and error(rough, whole) > 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "w8a8", "w4a16"])
def test_a_device_holds_its_share_of_a_model_without_weights(dtype):
    graph = npulab.from_config(QWEN3_8B | {"num_hidden_layers": 2}, dtype, cache=True)
    sharding = shard(graph, 16)
    assert {dtype for kind, dtype in reductions(sharding) if kind != "max"} == {"bfloat16"}
    sizes = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 64}
    whole, one = (plan_memory(each, sizes).weight_bytes for each in (graph, sharding.graph()))
    assert 1 / 16 < one / whole < 1.02 / 16
    assert Sharding.of(sharding.graph()).device().outputs[1].shape[1] == 1


@pytest.mark.parametrize(
    ("changes", "devices", "message"),
    [
        ({"num_attention_heads": 6}, 4, "has 6 heads, which do not divide"),
        ({"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "has 3 heads of keys and values"),
        ({"intermediate_size": 45}, 2, "size of 45 does not divide"),
        ({}, 4, "size of 50 does not divide; TensorParallel"),
    ],
)
def test_sizes_that_do_not_divide_are_named(changes, devices, message):
    with pytest.raises(npulab.InputError, match=message):
        shard(npulab.from_config(CONFIGS["qwen2"] | changes), devices)


def test_sharding_and_pricing_never_start_jax():
    program = f"""
import sys, npulab
from npulab.passes.parallel import shard
graph = npulab.from_config({CONFIGS["qwen3_moe"]!r}, "w8a8")
npulab.estimate(shard(graph, 2).graph(), "a3", {{"input_ids": (1, 8)}}, compiled=True)
assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
