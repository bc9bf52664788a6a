"""Diffs and dumps on MiniLM, held against onnxruntime: python benchmarks/layers.py diff|dumps|memory

diff    the error of the int8 model beside onnxruntime's, and whether each doubled weight scale is blamed on its layer
dumps   right and wrong dumps, beside the rule that a cosine over 0.99 is right
memory  the peak memory of judging a large dump
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import npulab

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import real_models
from dumps import doubled_scales, from_onnxruntime, narrowed, thinned, with_scaled_constant
from onnx_oracle import session

GELU = "/encoder/layer.3/intermediate/intermediate_act_fn/Div"


def diff() -> None:
    model, quantized = (onnx.load(real_models.path(name)) for name in ("minilm", "minilm_quantized"))
    graph = npulab.load(model)
    for seed in range(3):
        feeds = real_models.feeds("minilm", batch=2, seed=seed)
        expected, found = (session(each).run(None, feeds)[0] for each in (model, quantized))
        start, ours = time.process_time(), npulab.diff(graph, npulab.load(quantized), feeds).error
        theirs = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        print(f"error {ours:.4f}, onnxruntime {theirs:.4f}, {time.process_time() - start:.1f} s of CPU", flush=True)
    hits = []
    for module, make in doubled_scales(quantized):
        result = npulab.diff(graph, npulab.load(make()), real_models.feeds("minilm"))
        hits.append(result.location.before_node.rpartition("/")[0] == module)
        second, first = sorted(row.added for row in result.layers)[-2:]
        print(f"{module}: {'blamed' if hits[-1] else 'MISSED'}, adds {first:.2f}, the next {second:.2f}", flush=True)
    print(f"{sum(hits)} of {len(hits)} blamed on their layers")


def dumps() -> None:
    model, feeds = onnx.load(real_models.path("minilm")), real_models.feeds("minilm", batch=2)
    graph = npulab.load(model)
    right, slight, gross = (from_onnxruntime(with_scaled_constant(model, GELU, k), feeds) for k in (1, 1.001, 1.1))
    cases = {
        "right, float32": right,
        "right, float16": narrowed(right),
        "0.1% off, float32": slight,
        "0.1% off, float32, every ninth": thinned(slight, feeds, 9),
        "10% off, float16": narrowed(gross),
        **{f"10% off, float16, every ninth from {at}": thinned(narrowed(gross), feeds, 9, at) for at in range(9)},
    }
    for name, tensors in cases.items():
        verdict = npulab.check_dump(graph, tensors)
        cosine, ruled = min(row.cosine for row in verdict.layers), [row.passes_cosine_rule for row in verdict.layers]
        place = f" at {verdict.location.node}" if verdict.location else ""
        print(f"{name}: {verdict.status}{place}; least cosine {cosine:.7f}; with distance, {sum(ruled)}/{len(ruled)}")


def memory() -> None:
    def peak(*arguments: object) -> float:
        command = subprocess.Popen([Path(sys.executable).with_name("npulab"), *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(command.pid, 0)
        assert status == 0
        return usage.ru_maxrss * 1024 / 1e9

    model = real_models.path("minilm")
    with tempfile.TemporaryDirectory() as folder:
        inputs, dump = Path(folder, "in.npz"), Path(folder, "dump.npz")
        for batch in (1, 16):
            np.savez(inputs, **real_models.feeds("minilm", batch, 128))
            writing = peak("run", model, "--inputs", inputs, "--keep-all", "-o", dump)
            judging, size = peak("check", model, "--dump", dump), dump.stat().st_size / 1e9
            print(f"a dump of {size:.2f} GB: {writing:.2f} GB to write, {judging:.2f} GB to judge", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["diff", "dumps", "memory"])
    globals()[parser.parse_args().part]()
