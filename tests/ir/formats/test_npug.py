import json
import random
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from replay import graph as from_text

import npulab
from npulab.ir.formats.npug import checksum

SAMPLES = Path(__file__).parents[2] / "samples"
X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def runnable():
    branches = (
        "<then_branch = a () => (float[N,3] p) {p = Mul(x, $2.5)}, else_branch = b () => (float[N,3] q) {q = Abs(x)}>"
    )
    body = f"m = ReduceMax<keepdims=0>(x) c = Greater(m, $0.0) i = If(c) {branches} y = Reshape(i, $[-1])"
    return from_text("(float[N,3] x) => (float[M] y)", body)


def awkward():
    b = npulab.GraphBuilder("naïve \n name")
    x = b.input("x", "bfloat16", ("n", None, 3), "NHWC")
    cut = b.op("Slice", x, [1], [7], [0], marks={"note": {"limits": (float("inf"), float("nan"), None, b"\0")}})
    pieces = b.op("Split", cut, axis=2, num_outputs=3, after=["slice"])
    nibbles = b.constant(np.array([-8, 7, 1], ml_dtypes.int4))
    opaque = b.add_node("opaque", "Mystery", 2, 2, dtype="int4", shape=[-2], table=np.eye(2), word="é")
    b.add_data_edge(nibbles, 0, opaque, 1)
    return b.build(*pieces, b.op("Shape", cut), b.output_of(opaque, 1), b.constant(np.zeros((0, 2), bool)))


def broken():
    return replace(graph := runnable(), nodes=graph.nodes[::-1])


@pytest.mark.parametrize("make", [runnable, awkward, broken])
def test_any_graph_survives_a_round_trip(make, tmp_path):
    graph = make()
    npulab.save(graph, tmp_path / "g.npug")
    again = npulab.load(tmp_path / "g.npug")
    assert (str(again), again.digest) == (str(graph), graph.digest)
    assert [value.elements for value in again.values.values()] == [value.elements for value in graph.values.values()]


def test_version_1_still_opens():
    result = npulab.run(npulab.load(SAMPLES / "graph-v1.npug"), {"x": X})
    np.testing.assert_array_equal(result["y"], 2.5 * X.ravel())


def test_a_version_1_tile_graph_still_runs_in_its_planned_memory():
    x = np.linspace(-1, 1, 5 * 20, dtype=np.float32).reshape(5, 20)
    (result,) = npulab.run(npulab.load(SAMPLES / "tile-v1.npug"), {"x": x}, "memory").values()
    np.testing.assert_allclose(result, np.tanh(x @ np.tri(20, 7, dtype=np.float32)) * 2, atol=1e-5)


def test_a_version_2_file_has_its_bodies_origins_defaults_and_weights_without_data():
    graph = npulab.load(SAMPLES / "graph-v2.npug")
    assert [(node.op, node.origin) for node in graph.nodes] == [
        *(("local.Twice", None), ("Add", ("b", "local.Twice", "w")), ("MatMul", None))
    ]
    assert graph.defaults["bias"].tolist() == [1, 2] and graph.constants["weights"].data is None
    found = npulab.run(replace(graph, nodes=graph.nodes[:2], outputs=graph.nodes[1].outputs), {})
    assert found["b"].tolist() == [4, 8]


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "g.npug").write_bytes(b"old")
    with pytest.raises(npulab.GraphError, match="cannot hold a set"):
        npulab.save(replace(runnable(), marks={"odd": {1}}), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def rewritten(path, change, version="1"):
    """The sample with its JSON changed, under a checksum that fits."""
    blobs = safetensors.numpy.load_file(SAMPLES / "graph-v1.npug")
    change(entry := json.loads(blobs["graph"].tobytes()))
    blobs["graph"] = np.frombuffer(json.dumps(entry).encode(), np.uint8)
    safetensors.numpy.save_file(blobs, path, {"format": "npug", "version": version, "crc32": checksum(blobs)})
    return path


def test_a_newer_version_is_named(tmp_path):
    with pytest.raises(npulab.InputError, match="version 3; it needs a newer npulab"):
        npulab.load(rewritten(tmp_path / "g.npug", lambda entry: None, "3"))


def test_damaged_bytes_are_refused_or_change_nothing(tmp_path):
    rng, whole, path = random.Random(0), (SAMPLES / "graph-v1.npug").read_bytes(), tmp_path / "g.npug"
    digest, refusals = npulab.load(SAMPLES / "graph-v1.npug").digest, 0
    for _ in range(300):
        at = rng.randrange(len(whole))
        path.write_bytes(rng.choice([whole[:at], whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :]]))
        try:
            assert npulab.load(path).digest == digest
        except npulab.InputError:
            refusals += 1
    assert refusals > 270


def test_a_fuzzed_structure_raises_only_our_own_errors(tmp_path):
    rng = random.Random(0)
    junk = [
        None,
        -1,
        0,
        3,
        10**12,
        1.5,
        "",
        "x",
        "Add",
        [],
        [[]],
        [None],
        {},
        {"dim": []},
        {"array": ["0", "int8", [9]]},
    ]

    def scramble(entry):
        places, pending = [], [entry]
        while pending:
            holder = pending.pop()
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            places += [(holder, key) for key in keys]
            pending += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
        holder, key = rng.choice(places)
        holder[key] = rng.choice(junk)

    survivors = 0
    for _ in range(600):
        with suppress(npulab.NpulabError):
            graph = npulab.load(rewritten(tmp_path / "g.npug", scramble))
            str(graph)
            npulab.run(graph, {"x": X})
            survivors += 1
    assert 0 < survivors < 300
