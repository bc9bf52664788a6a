import numpy as np
import pytest
from language_models import QWEN3_8B

import npulab
from npulab.passes.parallel import shard


def cost(op, devices, nbytes, chip="a3"):
    b = npulab.GraphBuilder()
    (kernel,) = npulab.estimate(
        b.build(b.op(op, b.input("x", "bfloat16", (nbytes // 2,)), devices=devices)), chip
    ).kernels
    return kernel.cost


@pytest.mark.parametrize(("op", "sent"), [("AllReduce", 1.5), ("ReduceScatter", 0.75), ("AllGather", 3)])
def test_a_large_collective_takes_what_its_bytes_need_on_the_links(op, sent):
    found = cost(op, 4, 2**30)
    assert found.path_bytes == {"gm->link": sent * 2**30} and found.bound == "link"
    assert 1 < found.latency_us / (sent * 2**30 / 218e3) < 1.25
    assert cost(op, 4, 2**30, "a3,link_gb_per_s=109").latency_us == pytest.approx(2 * found.latency_us, rel=0.02)


@pytest.mark.parametrize("chip", ["a3", "910b2"])
def test_more_bytes_never_take_less_time_and_few_take_microseconds(chip):
    for op in "AllReduce", "AllGather":
        times = [cost(op, 8, 2**power, chip).latency_us for power in range(7, 30)]
        assert times[0] < 10 and (np.diff(times) > 0).all()


def test_devices_that_no_link_joins_are_refused():
    for chip in "310p", "950pr":
        with pytest.raises(npulab.InputError, match=f"{chip}.* has no figures for its links"):
            cost("AllReduce", 2, 4096, "310p,missing_dtypes=" if chip == "310p" else chip)
    with pytest.raises(npulab.InputError, match="join 8 devices, not 16"):
        cost("AllReduce", 16, 4096, "910b2")
    assert cost("AllReduce", 16, 2**30, "910b2,remote_gb_per_s=25").latency_us > 2**30 / 25e3


def test_a_sharded_graph_costs_what_one_device_does():
    graph = npulab.from_config(QWEN3_8B | {"num_hidden_layers": 1}, "bfloat16", cache=True)
    sizes = {"input_ids": (1, 1), "past_key_values.0.key": (1, 8, 64, 128)}
    whole, sharded = (npulab.estimate(each, "a3", sizes) for each in (graph, shard(graph, 2).graph()))
    assert [kernel.op for kernel in sharded.kernels if kernel.kind == "collective"] == ["AllReduce"] * 3 + ["AllGather"]
    assert 0.5 < sharded.latency_us / whole.latency_us < 0.65


def test_collectives_were_measured_on_the_a3_alone_and_its_other_kernels_on_its_base():
    b = npulab.GraphBuilder()
    x = b.input("x", "bfloat16", (2048, 2048))
    graph = b.build(b.op("AllReduce", b.op("MatMul", x, b.input("w", "bfloat16", (2048, 2048))), devices=2))
    levels = {
        chip: [kernel.trust.level == "measured" for kernel in npulab.estimate(graph, chip).kernels]
        for chip in ("a3", "910b2", "a3,pair_gb_per_s=60")
    }
    assert list(levels.values()) == [[False, True], [True, False], [False, False]]
    assert "fitted on 910b2" in npulab.estimate(graph, "a3").kernels[0].trust.reason
