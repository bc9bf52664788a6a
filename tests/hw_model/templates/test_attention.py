import numpy as np
import pytest

from npulab.hw_model import Attention, AttentionTiling, estimate_op, load_chip, price
from npulab.hw_model.target.chip_file import BUILT_IN
from npulab.support.errors import InputError


def draw(seed):
    rng = np.random.default_rng(seed)
    kv_heads, sharing = rng.choice([1, 2, 8]), rng.choice([1, 3, 8])
    queries, keys = rng.choice([1, 2, 17, 300, 1024], 2).tolist()
    diagonal = [None, 0, keys - queries, 5][seed % 4]
    sizes = rng.choice([32, 80, 128], 2).tolist()
    work = Attention(rng.choice([1, 5]), kv_heads * sharing, kv_heads, queries, keys, *sizes, diagonal=diagonal)
    return work, load_chip(str(rng.choice(BUILT_IN)))


@pytest.mark.parametrize("seed", range(40))
def test_it_counts_the_scores_that_a_mask_leaves_and_never_beats_the_roofline(seed):
    work, chip = draw(seed)
    mask = np.ones((work.queries, work.keys))
    seen = (mask if work.diagonal is None else np.tril(mask, work.diagonal)).sum()
    assert work.flops == 2 * work.batch * work.heads * seen * (work.head_size + work.value_size)
    cost = price(work, chip)
    assert cost.latency_us > max(cost.roofline_us, work.flops / chip.peak_flops(work.dtype) * 1e6)
    assert all(cost.peak_bytes[name] <= size for name, size in chip.buffers.items())
    assert set(cost.path_bytes) <= set(chip.paths)
    assert price(work, chip, cost.tiling) == cost
    for name in ("gm_gb_per_s", "l2_read_rate", "ub_bytes", "l0c_bytes", "clock_mhz", "vector_cores"):
        larger = load_chip(chip, **{name: 2 * getattr(chip, name)})
        assert price(work, larger).latency_us <= cost.latency_us * (1 + 1e-12), name


def attention(batch, heads, kv_heads, queries, keys, **options):
    shared = batch, kv_heads, keys, 128
    return estimate_op("Attention", (batch, heads, queries, 128), shared, shared, **options)


def test_the_scores_stay_on_the_chip_and_a_causal_mask_saves_most_of_half():
    full, causal = attention(1, 32, 8, 8192, 8192), attention(1, 32, 8, 8192, 8192, is_causal=1)
    (kernel,) = causal.kernels
    assert kernel.cost.memory_bytes < 0.1 * 32 * 8192**2 * 2
    assert 0.5 < causal.latency_us / full.latency_us < 0.7


def test_decoding_reads_shared_keys_once_at_the_speed_of_memory():
    cache_bytes = 2 * 64 * 8 * 8192 * 128 * 2
    grouped = attention(64, 32, 8, 1, 8192)
    assert 1 < grouped.latency_us / (cache_bytes / 1600e3) < 2
    assert attention(64, 32, 8, 1, 8192, chip="910b2,gm_gb_per_s=800").latency_us > 1.7 * grouped.latency_us


def test_one_long_cache_is_spread_over_the_cores():
    assert attention(1, 8, 1, 1, 2**17).kernels[0].tiling.cores > 8


@pytest.mark.parametrize("tiling", [AttentionTiling(3, 1, 128), AttentionTiling(1, 1, 100), AttentionTiling(1, 2, 128)])
def test_a_tiling_that_does_not_suit_the_kernel_is_refused(tiling):
    with pytest.raises(InputError, match="til"):
        attention(1, 8, 2, 1, 512, tiling=tiling)
