"""Time and memory at the size of a language model, without weights: python benchmarks/weightless.py [--dtype bfloat16]

It optimizes Qwen3-8B with every pass checked, gives it a pass that turns one residual Add into a Sub, and prices
Qwen2.5-14B. Each is a fresh process, so that the peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import npulab

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from language_models import QWEN3_8B

QWEN25_14B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}


def optimized(dtype):
    result = npulab.optimize(npulab.from_config(QWEN3_8B, dtype, cache=True))
    changed, rolled_back = sum(s.changed for s in result.steps), [s.name for s in result.steps if s.rejected]
    return f"{result.verdict.status}; {changed} passes changed it; rolled back: {', '.join(rolled_back) or 'nothing'}"


def stopped(dtype):
    class Subtract(npulab.RewritePass):
        def rewrite(self, node, rw):
            if node.op == "Add" and node.name == "layers.17.mlp.residual":
                return rw.op("Sub", *node.inputs)

    try:
        npulab.optimize(npulab.from_config(QWEN3_8B, dtype, cache=True), [Subtract])
    except npulab.EquivalenceError as error:
        return f"{error.verdict.status} at {error.verdict.location.node}"
    return "NOT stopped"


def priced(dtype):
    cost = npulab.estimate_llm(QWEN25_14B, dtype=dtype, batch=8, prompt=1024, generate=128)
    return f"{cost.total_us / 1e3:,.0f} ms in all; JAX was {'started' if 'jax' in sys.modules else 'not started'}"


def measure(job, dtype):
    start = time.perf_counter()
    outcome = job(dtype)
    seconds, megabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{job.__name__:10} {seconds:6.1f} s {megabytes:6.0f} MiB  {outcome}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()
    for job in optimized, stopped, priced:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(measure, (job, args.dtype))
